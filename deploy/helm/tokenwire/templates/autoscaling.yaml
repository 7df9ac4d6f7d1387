{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if not $.Values.monitoring.serviceMonitors }}
{{- fail "autoscaling reads the backends' metrics: set monitoring.serviceMonitors=true" }}
{{- end }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- $name := include "tokenwire.name" $ }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "tokenwire.metadata" (list $ "backend") | nindent 2 }}
spec:
  scaleTargetRef:
    {{- if gt (int $.Values.backend.nodes) 1 }}
    {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: {{ $name }}-group}
    {{- else }}
    {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-backend}
    {{- end }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ .scaleDownDelay }}
  triggers:
    {{- range $state, $target := dict "waiting" .waitingRequests "running" .runningRequests }}
    - type: prometheus
      name: {{ $state }}
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.autoscaling.prometheusAddress }}
        query: sum(tokenwire_num_requests_{{ $state }}{namespace="{{ $.Release.Namespace }}", job="{{ $name }}-backend"})
        threshold: {{ quote $target }}
    {{- end }}
{{- end }}
{{- end }}
