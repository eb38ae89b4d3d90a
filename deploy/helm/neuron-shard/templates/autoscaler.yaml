{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "neuron-shard.name" . }}
  labels: {{- include "neuron-shard.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "neuron-shard.name" . }}
  minReplicas: {{ int .Values.autoscaling.minPods }}
  maxReplicas: {{ int .Values.autoscaling.maxPods }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: tgi_queue_size
        target:
          type: AverageValue
          averageValue: {{ quote .Values.autoscaling.queuedPerPod }}
  behavior:
    # The queue stays long while a new pod loads, and is empty at any load that the pods can carry.
    # So they come and go one at a time.
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
    scaleDown:
      stabilizationWindowSeconds: {{ int .Values.autoscaling.scaleDownSeconds }}
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
