{{- $data := dict }}
{{- range $name, $secret := .Values.secrets }}
{{- if and $secret.value $secret.existingSecret }}
{{- fail (printf "secrets.%s has both a value and an existingSecret: keep one" $name) }}
{{- else if $secret.value }}
{{- $_ := set $data $secret.key (b64enc $secret.value) }}
{{- end }}
{{- end }}
{{- if $data }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tokenwire.metadata" (list . "secrets") | nindent 2 }}
data: {{ toJson $data }}
{{- end }}
