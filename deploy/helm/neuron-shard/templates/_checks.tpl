{{/* Mistakes that span several values, which the schema could not explain. */}}
{{- define "neuron-shard.checks" -}}
{{- $elsewhere := dict
  "model.id" (list "MODEL_ID" "HF_MODEL_ID")
  "model.revision" (list "REVISION" "HF_MODEL_REVISION")
  "hubToken.secretName" (list "HF_TOKEN" "HF_API_TOKEN" "HUGGING_FACE_HUB_TOKEN")
  "apiKey.secretName" (list "API_KEY")
  "service.port" (list "PORT" "SAGEMAKER_BIND_TO_PORT")
  "shutdown.drainSeconds" (list "GRACEFUL_TERMINATION_TIMEOUT") -}}
{{- range $value, $names := $elsewhere -}}
{{- range $names -}}
{{- if hasKey $.Values.settings . }}{{ fail (printf "Remove settings.%s, and use %s" . $value) }}{{ end -}}
{{- end -}}
{{- end -}}

{{- $scaling := .Values.autoscaling -}}
{{- if and $scaling.enabled (gt (int $scaling.minPods) (int $scaling.maxPods)) -}}
{{- fail "autoscaling.minPods is more than autoscaling.maxPods" -}}
{{- end -}}
{{- if and (eq (int .Values.rollingUpdate.maxSurge) 0) (eq (int .Values.rollingUpdate.maxUnavailable) 0) -}}
{{- fail "rollingUpdate.maxSurge and rollingUpdate.maxUnavailable are both 0, so no pod could be replaced" -}}
{{- end -}}

{{- $most := int (ternary $scaling.maxPods .Values.pods $scaling.enabled) -}}
{{- $isShared := and .Values.cache.persistent (eq .Values.cache.accessMode "ReadWriteMany") -}}
{{- if and .Values.cache.persistent (not $isShared) (gt (add $most .Values.rollingUpdate.maxSurge) 1) -}}
{{- fail "Pods on several nodes cannot share a ReadWriteOnce cache. Set cache.accessMode=ReadWriteMany with a storage class that has it, or cache.persistent=false" -}}
{{- end -}}
{{- if and .Values.cache.existingClaim (not .Values.cache.persistent) -}}
{{- fail "cache.existingClaim needs cache.persistent=true" -}}
{{- end -}}

{{- if .Values.export.enabled -}}
{{- if not $isShared -}}
{{- fail "The export job hands its artifact over through the cache, so it needs cache.persistent=true and cache.accessMode=ReadWriteMany" -}}
{{- end -}}
{{- if not .Values.settings.HF_NUM_CORES -}}
{{- fail "The export job sees no device, so set settings.HF_NUM_CORES to the cores of one replica" -}}
{{- end -}}
{{- end -}}
{{- end -}}
