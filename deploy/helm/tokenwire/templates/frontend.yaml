{{- $name := include "tokenwire.name" . }}
{{- $side := .Values.frontend }}
{{- $scheme := .Values.tls.secretName | empty | ternary "HTTP" "HTTPS" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokenwire.metadata" (list . "frontend") | nindent 2 }}
spec:
  replicas: {{ $side.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "tokenwire.selector" (list . "frontend") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tokenwire.selector" (list . "frontend") | nindent 8 }}
      annotations:
        # Both are read once, at start.
        checksum/settings: {{ list .Values.secrets.apiKey.value .Values.model.chatTemplate | toJson | sha256sum | quote }}
        {{- range $key, $value := $side.podAnnotations }}
        {{ quote $key }}: {{ quote $value }}
        {{- end }}
    spec:
      {{- include "tokenwire.pod" (list . $side) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $side.drainDelay .Values.shutdownGrace 5 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tokenwire.selector" (list . "frontend") | nindent 14 }}
      containers:
        - name: frontend
          {{- include "tokenwire.container" (list . "frontend") | nindent 10 }}
          command: [tokenwire, frontend]
          args:
            {{- range $pool, $_ := include "tokenwire.pools" . | fromJson }}
            - --backend={{ $name }}-{{ $pool }}:50052
            {{- end }}
            - --port=8000
            - --grpc-port=50051
            - --workers={{ $side.workers }}
            {{- include "tokenwire.sharedFlags" . | nindent 12 }}
            {{- range .Values.model.servedNames }}
            - {{ printf "--served-model-name=%s" . | quote }}
            {{- end }}
            {{- if .Values.model.chatTemplate }}
            - --chat-template=/etc/tokenwire/template/chat.jinja
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --ssl-certfile=/etc/tokenwire/tls/tls.crt
            - --ssl-keyfile=/etc/tokenwire/tls/tls.key
            {{- end }}
            {{- range $side.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "tokenwire.secretVariable" (list . "TOKENWIRE_API_KEY" .Values.secrets.apiKey) | nindent 12 }}
            {{- range $side.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # With no backend a frontend is unready but alive: restarting it would not help.
          startupProbe:
            httpGet: {path: /live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "{{ $side.drainDelay }}"]}
          resources: {{ toJson $side.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.model.chatTemplate }}
            - {name: template, mountPath: /etc/tokenwire/template, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/tokenwire/tls, readOnly: true}
            {{- end }}
            {{- if .Values.tls.linkSecretName }}
            - {name: link, mountPath: /etc/tokenwire/link, readOnly: true}
            {{- end }}
            {{- range $side.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if .Values.model.chatTemplate }}
        - {name: template, configMap: {name: {{ $name }}-template}}
        {{- end }}
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.tls.linkSecretName }}
        - {name: link, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- range $side.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenwire.metadata" (list . "frontend") | nindent 2 }}
  annotations: {{ toJson $side.service.annotations }}
spec:
  type: {{ $side.service.type }}
  selector:
    {{- include "tokenwire.selector" (list . "frontend") | nindent 4 }}
  ports:
    - name: http
      port: {{ $side.service.httpPort }}
      targetPort: http
      appProtocol: {{ lower $scheme }}
    - name: grpc
      port: {{ $side.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ eq $scheme "HTTP" | ternary "kubernetes.io/h2c" "https" }}
{{- with .Values.model.chatTemplate }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tokenwire.metadata" (list $ "template") | nindent 2 }}
data:
  chat.jinja: {{ toJson . }}
{{- end }}
