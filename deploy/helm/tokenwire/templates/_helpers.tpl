{{/* At most 40 characters: a LeaderWorkerSet adds its indices and a hash to the names of its pods. */}}
{{- define "tokenwire.name" -}}
{{- $name := contains "tokenwire" .Release.Name | ternary .Release.Name (printf "%s-tokenwire" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 40 }}{{ $name = printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end }}

{{/* These take (list $ COMPONENT). */}}
{{- define "tokenwire.selector" -}}
app.kubernetes.io/name: tokenwire
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tokenwire.metadata" -}}
{{- $ := first . -}}
name: {{ include "tokenwire.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "tokenwire.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/* Takes (list $ IMAGE). */}}
{{- define "tokenwire.container" -}}
{{- $ := first . -}}
image: {{ with $.Values.image.registry }}{{ trimSuffix "/" . }}/{{ end }}tokenwire-{{ last . }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes (list $ VALUES_OF_A_SIDE). */}}
{{- define "tokenwire.pod" -}}
{{- $ := first . -}}
# A Service named tokenwire would set TOKENWIRE_PORT=tcp://... in every pod.
enableServiceLinks: false
automountServiceAccountToken: false
{{- with $.Values.podSecurityContext }}
securityContext: {{ toJson . }}
{{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ VARIABLE VALUES_OF_A_SECRET). */}}
{{- define "tokenwire.secretVariable" -}}
{{- $secret := last . -}}
{{- if or $secret.value $secret.existingSecret -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ $secret.existingSecret | default (printf "%s-secrets" (include "tokenwire.name" (first .))) | quote }}
      key: {{ $secret.key | quote }}
{{- end }}
{{- end }}

{{- define "tokenwire.sharedFlags" -}}
- --host=0.0.0.0
- --shutdown-grace={{ .Values.shutdownGrace }}
- --log-format={{ .Values.logFormat }}
{{- if .Values.tls.linkSecretName }}
- --link-certfile=/etc/tokenwire/link/tls.crt
- --link-keyfile=/etc/tokenwire/link/tls.key
- --link-ca-certs=/etc/tokenwire/link/ca.crt
{{- end }}
{{- end }}
