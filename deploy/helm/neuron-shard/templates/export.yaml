{{- define "neuron-shard.exportPod" -}}
{{ include "neuron-shard.pod" . }}
restartPolicy: Never
nodeSelector: {{ toJson .Values.export.nodeSelector }}
tolerations: {{ toJson .Values.export.tolerations }}
containers:
  - name: export
    {{- include "neuron-shard.container" . | nindent 4 }}
    command:
      - sh
      - -c
      - |
        trap 'kill $!; wait $!; exit 1' TERM
        neuron-shard export --update --output "$1" &
        wait $! && echo {{ include "neuron-shard.rollout" . }} > {{ include "neuron-shard.rolloutFile" . }}
      - export
      - {{ include "neuron-shard.artifact" . }}
    env:
      {{- include "neuron-shard.env" (dict "context" . "settings" (include "neuron-shard.jobSettings" .)) | trim | nindent 6 }}
    resources: {{ toJson .Values.export.resources }}
{{- end -}}

{{- if .Values.export.enabled }}
{{- $pod := include "neuron-shard.exportPod" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A job's pod cannot be changed, so another pod makes another job.
  name: {{ include "neuron-shard.name" . }}-export-{{ sha256sum $pod | trunc 10 }}
  labels: {{- include "neuron-shard.labels" . | nindent 4 }}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        {{- include "neuron-shard.labels" . | nindent 8 }}
        app.kubernetes.io/component: export
    spec: {{- $pod | nindent 6 }}
{{- end }}
