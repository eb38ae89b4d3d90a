apiVersion: v1
kind: Service
metadata:
  name: {{ include "neuron-shard.name" . }}
  labels: {{- include "neuron-shard.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "neuron-shard.serverSelector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
