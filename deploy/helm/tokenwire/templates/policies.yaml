{{- $pools := include "tokenwire.pools" . | fromJson }}
{{- if .Values.disruptionBudget.enabled }}
{{- range prepend (keys $pools | sortAlpha) "frontend" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tokenwire.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tokenwire.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
{{- range $pool, $side := $pools }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tokenwire.metadata" (list $ $pool) | nindent 2 }}
spec:
  podSelector: &backends
    matchLabels:
      app.kubernetes.io/name: tokenwire
      app.kubernetes.io/instance: {{ quote $.Release.Name }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [{{ $pool }}, {{ $pool }}-worker]}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50052}]
      from:
        - podSelector:
            matchLabels:
              {{- include "tokenwire.selector" (list $ "frontend") | nindent 14 }}
        {{- if eq $pool "prefill" }}
        # They pull the blocks that it has computed.
        - podSelector:
            matchLabels:
              {{- include "tokenwire.selector" (list $ "backend") | nindent 14 }}
        {{- end }}
    - ports: [{port: 8001}]
      {{- with $.Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- if gt (int $side.nodes) 1 }}
    # Ranks reach each other on ports that they choose.
    - ports: [{port: 1024, endPort: 50051}, {port: 50053, endPort: 65535}]
      from:
        - podSelector: *backends
    {{- end }}
{{- end }}
{{- end }}
