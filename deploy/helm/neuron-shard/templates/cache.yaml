{{- if and .Values.cache.persistent (not .Values.cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "neuron-shard.name" . }}
  labels: {{- include "neuron-shard.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # it may hold hours of compiling
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.cache.size }}
{{- end }}
