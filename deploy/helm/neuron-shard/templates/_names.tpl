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
{{ required "Set image.repository to where you pushed an image from deploy/" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* A node's copy of a tag may be older than the one that the export job ran. */}}
{{- define "neuron-shard.pullPolicy" -}}
{{ .Values.image.pullPolicy | default (ternary "Always" "IfNotPresent" .Values.export.enabled) }}
{{- end -}}

{{/* The link that the export job points at the right artifact. Pods with other values have another. */}}
{{- define "neuron-shard.artifact" -}}
{{- $values := list .Release.Namespace (include "neuron-shard.image" .) (include "neuron-shard.exportSettings" .) .Values.extraVolumes .Values.extraVolumeMounts -}}
/cache/artifacts/{{ include "neuron-shard.name" . }}-{{ toJson $values | sha256sum | trunc 16 }}
{{- end -}}

{{/*
The values cannot show that a folder, a branch or a tag has changed, so each rollout has the job look again.
Helm's revision would not do: it repeats after an uninstall, and is always 1 under `helm template`.
The draw is kept in .Release, which all templates share.
*/}}
{{- define "neuron-shard.rollout" -}}
{{- if not (hasKey .Release "Rollout") -}}
{{- $_ := set .Release "Rollout" (.Values.export.rollout | default (randAlphaNum 20)) -}}
{{- end -}}
{{- printf "%s %s" .Release.Rollout (include "neuron-shard.artifact" .) | sha256sum | trunc 16 -}}
{{- end -}}

{{/* For a shell with the link in $1: the file that names the last rollout whose job ended well. */}}
{{- define "neuron-shard.rolloutFile" -}}
"${1%/*}/{{ .Release.Namespace }}.{{ include "neuron-shard.name" . }}.rollout"
{{- end -}}
