{{- $name := include "tokenwire.name" . }}
{{- $monitoring := .Values.monitoring }}
{{- $components := prepend (include "tokenwire.pools" . | fromJson | keys | sortAlpha) "frontend" }}
{{- if $monitoring.serviceMonitors }}
{{- range $components }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tokenwire.metadata" (list $ .) | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "tokenwire.selector" (list $ .) | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ $monitoring.interval }}
      {{- if and (eq . "frontend") $.Values.tls.secretName }}
      # Pods are scraped by address, which the certificate does not name. The scrape sends no secret.
      scheme: https
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
{{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tokenwire.metadata" (list . "alerts") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $scope := printf "namespace=%q, job=~\"%s-(%s)\"" .Release.Namespace $name (join "|" $components) }}
  {{- .Files.Get "monitoring/alerts.yaml" | replace "job=~\".+\"" $scope | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tokenwire.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  tokenwire.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
