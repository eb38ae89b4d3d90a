{{/* What the server's pods and the export job have in common. */}}

{{- define "neuron-shard.pod" -}}
{{- $security := deepCopy .Values.podSecurityContext -}}
{{- if not (kindIs "invalid" .Values.neuron.deviceGroup) -}}
{{- $_ := set $security "supplementalGroups" (append ($security.supplementalGroups | default list) (int .Values.neuron.deviceGroup)) -}}
{{- end -}}
# A service named after one of our settings would otherwise set its variable.
enableServiceLinks: false
automountServiceAccountToken: false
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
securityContext: {{ toJson $security }}
volumes:
  - name: cache
    {{- if .Values.cache.persistent }}
    persistentVolumeClaim:
      claimName: {{ .Values.cache.existingClaim | default (include "neuron-shard.name" .) | quote }}
    {{- else }}
    emptyDir: {}
    {{- end }}
  - name: tmp
    emptyDir: {}
  - name: var-tmp
    emptyDir: {}
  {{- range .Values.extraVolumes }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{- define "neuron-shard.container" -}}
image: {{ include "neuron-shard.image" . | quote }}
imagePullPolicy: {{ include "neuron-shard.pullPolicy" . }}
# The image's own folder belongs to root, and the SDK writes logs where it runs.
workingDir: /tmp
securityContext: {{ toJson .Values.securityContext }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: cache, mountPath: /cache}
  - {name: tmp, mountPath: /tmp}
  - {name: var-tmp, mountPath: /var/tmp}
  {{- range .Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}
