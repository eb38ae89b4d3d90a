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

{{- range $name, $usual := dict "apiKey" "key" "hubToken" "token" -}}
{{- $secret := get $.Values $name -}}
{{- if and (not $secret.secretName) (ne $secret.key $usual) -}}
{{- fail (printf "%s.key is set and %s.secretName is not, so the pods would get nothing. Put the value in a Secret, and give that Secret's name; %s.key only names the entry in it" $name $name $name) -}}
{{- end -}}
{{- end -}}

{{- if eq (include "neuron-shard.router" .) "none" -}}
{{- fail "With settings.NEURON_SHARD_ROUTER=none, nothing would answer the probes or the Service. Remove it" -}}
{{- end -}}

{{- range $kind := list "requests" "limits" -}}
{{- range $name, $_ := get $.Values.resources $kind | default dict -}}
{{- if hasPrefix "aws.amazon.com/neuron" $name -}}
{{- fail (printf "Remove %s from resources.%s, and use neuron.resource and neuron.count" $name $kind) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $replicas := include "neuron-shard.replicas" . | atoi -}}
{{- $cores := mul .Values.neuron.count (eq .Values.neuron.resource "aws.amazon.com/neuron" | ternary 2 1) -}}
{{- $needed := mul (max 1 $replicas) (max 1 (.Values.settings.HF_NUM_CORES | toString | trim | atoi)) -}}
{{- if and $cores (gt $needed $cores) -}}
{{- fail (printf "settings.NEURON_SHARD_REPLICAS and settings.HF_NUM_CORES need %d NeuronCores, and neuron.count gives a pod %d. Raise it, or lower them" $needed $cores) -}}
{{- end -}}

{{- if eq .Values.beside .Release.Name -}}
{{- fail "beside names this release itself. Name the one whose nodes it is to share, or remove it" -}}
{{- end -}}

{{- $scaling := .Values.autoscaling -}}
{{- $batch := coalesce .Values.settings.MAX_BATCH_SIZE .Values.settings.HF_BATCH_SIZE | toString | trim | atoi -}}
{{- $slots := mul (max 1 $replicas) $batch -}}
{{- $admitted := .Values.settings.MAX_CONCURRENT_REQUESTS | toString | trim | atoi | default (max 128 (mul 2 $slots)) -}}
{{/* Any other task queues texts, of which one request may bring thousands. */}}
{{- $generates := regexMatch "^(|auto|none|null|generate|text.generation)$" (.Values.settings.HF_TASK | default "" | toString | trim | lower) -}}
{{- if and $scaling.enabled $generates (le (sub $admitted $slots | float64) (float64 $scaling.queuedPerPod)) -}}
{{- fail "The queue could never pass autoscaling.queuedPerPod, so no pod would be added. Raise settings.MAX_CONCURRENT_REQUESTS above the slots plus that value, or set settings.HF_TASK if the model generates no text" -}}
{{- end -}}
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
{{- if eq (.Values.settings.NEURON_SHARD_BACKEND | toString | trim | lower) "cpu" -}}
{{- fail "The export job compiles for Neuron, and settings.NEURON_SHARD_BACKEND is cpu. Set export.enabled=false" -}}
{{- end -}}
{{- if not .Values.settings.HF_NUM_CORES -}}
{{- fail "The export job sees no device, so set settings.HF_NUM_CORES to the cores of one replica" -}}
{{- end -}}
{{- end -}}
{{- end -}}
