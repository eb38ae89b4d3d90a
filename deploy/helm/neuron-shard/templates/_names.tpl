{{/* Short enough for the export job's suffix to fit in a label. */}}
{{- define "neuron-shard.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- if gt (len $name) 44 -}}
{{- $name = printf "%s-%s" (trunc 37 $name | trimSuffix "-" | trimSuffix ".") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- replace "." "-" $name -}}
{{- end -}}

{{- define "neuron-shard.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "neuron-shard.serverSelector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end -}}

{{- define "neuron-shard.image" -}}
{{ required "Set image.repository to where you pushed the image that deploy/Dockerfile builds" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* Named after all that decides its content, so that other values never serve an old artifact. */}}
{{- define "neuron-shard.artifact" -}}
/cache/artifacts/{{ printf "%s %s" (include "neuron-shard.image" .) (include "neuron-shard.exportSettings" .) | sha256sum | trunc 16 }}
{{- end -}}

{{/* A shell condition on the folder in $1. */}}
{{- define "neuron-shard.isExported" -}}
[ -f "$1/neuron-shard.json" ] && [ ! -e "$1/EXPORT-UNFINISHED" ]
{{- end -}}
