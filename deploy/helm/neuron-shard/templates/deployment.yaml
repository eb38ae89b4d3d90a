{{- include "neuron-shard.checks" . -}}
{{- $resources := deepCopy .Values.resources -}}
{{- with int .Values.neuron.count -}}
{{- $_ := set $resources "limits" (set ($resources.limits | default dict) $.Values.neuron.resource .) -}}
{{- end -}}
{{- $patience := add (.Values.settings.NEURON_SHARD_DEVICE_TIMEOUT | default 120 | float64 | int) 60 -}}
{{/* TGI's router is stopped, and the port with it, while a replica loads again. */}}
{{- if and (ne (include "neuron-shard.router" .) "builtin") (ne (include "neuron-shard.replicas" .) "1") -}}
{{- $patience = add $patience .Values.startupSeconds -}}
{{- end -}}
{{- $affinity := deepCopy .Values.affinity -}}
{{- with .Values.beside -}}
{{- $labels := dict "app.kubernetes.io/name" $.Chart.Name "app.kubernetes.io/instance" . "app.kubernetes.io/component" "server" -}}
{{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $labels) -}}
{{- $near := $affinity.podAffinity | default dict -}}
{{- $_ := set $near "requiredDuringSchedulingIgnoredDuringExecution" (append ($near.requiredDuringSchedulingIgnoredDuringExecution | default list) $term) -}}
{{- $_ := set $affinity "podAffinity" $near -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "neuron-shard.name" . }}
  labels: {{- include "neuron-shard.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.pods }}
  {{- end }}
  # The start, as long again for the export job, and ten minutes to pull the image.
  progressDeadlineSeconds: {{ add (mul .Values.startupSeconds (ternary 2 1 .Values.export.enabled)) 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels: {{- include "neuron-shard.serverSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "neuron-shard.serverSelector" . | nindent 8 }}
      annotations: {{ merge (deepCopy .Values.podAnnotations) (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8080") | toJson }}
    spec:
      {{- include "neuron-shard.pod" . | nindent 6 }}
      # After the drain, the launcher needs some seconds to stop its shards.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.drainSeconds 15 }}
      {{- with .Values.schedulerName }}
      schedulerName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson $affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if .Values.export.enabled }}
      initContainers:
        - name: wait-for-export
          {{- include "neuron-shard.container" . | nindent 10 }}
          command:
            - sh
            - -c
            - |
              trap 'exit 1' TERM
              echo "Waiting for the export job to write $1"
              until grep -qsx {{ include "neuron-shard.rollout" . }} {{ include "neuron-shard.rolloutFile" . }}; do sleep 5; done
              ls "${1%/*}" > /dev/null  # so that NFS forgets where the link used to lead
            - wait-for-export
            - {{ include "neuron-shard.artifact" . }}
          resources: {{ toJson .Values.resources }}
      {{- end }}
      containers:
        # It has no arguments, since the image takes a bare `serve` to mean SageMaker.
        - name: server
          {{- include "neuron-shard.container" . | nindent 10 }}
          env:
            {{- include "neuron-shard.env" (dict "context" . "settings" (include "neuron-shard.serverSettings" .)) | trim | nindent 12 }}
            {{- include "neuron-shard.secret" (dict "variable" "API_KEY" "secret" .Values.apiKey) | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
          resources: {{ toJson $resources }}
          # The port opens only once the model is loaded, and the other probes wait for this one.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ div (add .Values.startupSeconds 9) 10 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Slower than the launcher, which ends by itself after its device timeout and gives the cause.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ div $patience 10 }}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int .Values.shutdown.delaySeconds | quote }}]
