{{/* The settings templates give JSON objects of variables, and "neuron-shard.env" lists one for a container. */}}

{{- define "neuron-shard.modelSettings" -}}
{{- $model := dict "MODEL_ID" (required "Set model.id to a hub id, an s3:// prefix or a folder" .Values.model.id) -}}
{{- with .Values.model.revision }}{{ $_ := set $model "REVISION" . }}{{ end -}}
{{- toJson $model -}}
{{- end -}}

{{/* Only those that shape the artifact. The others are the server's alone. */}}
{{- define "neuron-shard.exportSettings" -}}
{{- $chosen := include "neuron-shard.modelSettings" . | fromJson -}}
{{- $shaping := "^(HF_|MAX_(BATCH|INPUT|TOTAL)_|NEURON_CC_FLAGS$|NEURON_SHARD_(ADAPTER_ROOT$|BACKEND|BLOCK_|CHECK_|CONFIRM_|EMULATE|FEW_|MAX_|NEURON_|SHORTLIST)|(DTYPE|QUANTIZE|SPECULATE|ENABLE_PREFILL_LOGPROBS|REQUEST_LOGPROBS|TRUST_REMOTE_CODE|TOKENIZER_CONFIG_PATH)$)" -}}
{{- $hasRoom := and .Values.settings.NEURON_SHARD_MAX_LORAS .Values.settings.NEURON_SHARD_MAX_LORA_RANK -}}
{{- range $name, $value := .Values.settings -}}
{{- if or (regexMatch $shaping $name) (and (eq $name "LORA_ADAPTERS") (not $hasRoom)) -}}
{{- $_ := set $chosen $name $value -}}
{{- end -}}
{{- end -}}
{{/* These make `auto` take the native engine, and the job must choose as the server would. */}}
{{- if not (hasKey $chosen "NEURON_SHARD_NEURON_ENGINE") -}}
{{- range $name := list "NEURON_SHARD_PREFILL_CHUNK_TOKENS" "NEURON_SHARD_PREFIX_CACHING" -}}
{{- if get $.Values.settings $name -}}
{{- fail (printf "With export.enabled and settings.%s, also set settings.NEURON_SHARD_NEURON_ENGINE, as only the native engine honours it" $name) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toJson $chosen -}}
{{- end -}}

{{/* The job also needs those that say how to reach the hub or S3, where to keep files and how to log. */}}
{{- define "neuron-shard.jobSettings" -}}
{{- $chosen := include "neuron-shard.exportSettings" . | fromJson -}}
{{- $surroundings := "(?i:_PROXY$)|_CA_BUNDLE$|^(SSL_CERT|AWS)_|^(HUGGINGFACE_HUB_CACHE|NEURON_SHARD_CACHE|HOME|TEMP|TMPDIR|LOG_LEVEL|JSON_OUTPUT)$" -}}
{{- range $name, $value := .Values.settings -}}
{{- if regexMatch $surroundings $name }}{{ $_ := set $chosen $name $value }}{{ end -}}
{{- end -}}
{{- toJson $chosen -}}
{{- end -}}

{{- define "neuron-shard.router" -}}
{{- $router := .Values.settings.NEURON_SHARD_ROUTER | default "builtin" | toString | trim | lower -}}
{{- eq $router "auto" | ternary "builtin" $router -}}
{{- end -}}

{{/* A number, or auto. */}}
{{- define "neuron-shard.replicas" -}}
{{- .Values.settings.NEURON_SHARD_REPLICAS | default 1 | toString | trim | lower -}}
{{- end -}}

{{- define "neuron-shard.serverSettings" -}}
{{- $own := dict "PORT" 8080 "GRACEFUL_TERMINATION_TIMEOUT" .Values.shutdown.drainSeconds -}}
{{- $model := include "neuron-shard.modelSettings" . | fromJson -}}
{{- if .Values.export.enabled -}}
{{- $model = dict "MODEL_ID" (include "neuron-shard.artifact" .) -}}
{{/* Clients should not see the artifact's folder as the name. Only the built-in front can show another. */}}
{{- if eq (include "neuron-shard.router" .) "builtin" -}}
{{- $_ := set $model "NEURON_SHARD_SERVED_MODEL_NAME" .Values.model.id -}}
{{- end -}}
{{- end -}}
{{- mergeOverwrite $model .Values.settings $own | toJson -}}
{{- end -}}

{{/* Takes the chart's context and the settings. The user has no entry in /etc/passwd, hence USER and HOME. */}}
{{- define "neuron-shard.env" -}}
{{- $all := dict "HOME" "/tmp" "USER" "neuron-shard" "NEURON_SHARD_CACHE" "/cache/neuron-shard" "HUGGINGFACE_HUB_CACHE" "/cache/hub" -}}
{{- range $name, $value := fromJson .settings }}{{ $_ := set $all $name $value }}{{ end -}}
{{- range $name, $value := $all }}
- name: {{ $name }}
  {{- /* As text, Helm would write 2000000 as 2e+06. Kubernetes would expand $(NAME), and reads $$ as $. */}}
  value: {{ kindIs "string" $value | ternary (toString $value) (toJson $value) | replace "$" "$$" | quote }}
{{- end }}
{{- include "neuron-shard.secret" (dict "variable" "HF_TOKEN" "secret" .context.Values.hubToken) }}
{{- end -}}

{{- define "neuron-shard.secret" -}}
{{- if .secret.secretName }}
- name: {{ .variable }}
  valueFrom:
    secretKeyRef:
      name: {{ .secret.secretName | quote }}
      key: {{ .secret.key | quote }}
{{- end }}
{{- end -}}
