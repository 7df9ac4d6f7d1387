{{- range $pool, $side := include "tokenwire.pools" . | fromJson }}
{{- $isScaled := and $.Values.autoscaling.enabled (eq $pool "backend") }}
---
{{- if gt (int $side.nodes) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  # Its controller makes a Service of this name, so it cannot be the name of ours.
  {{- include "tokenwire.metadata" (list $ (eq $pool "backend" | ternary "group" "pgroup")) | nindent 2 }}
spec:
  {{- if not $isScaled }}
  replicas: {{ $side.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $side.rollout }}
  leaderWorkerTemplate:
    size: {{ $side.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "tokenwire.backendPod" (list $ $pool) | nindent 6 }}
    workerTemplate:
      {{- include "tokenwire.backendPod" (list $ (printf "%s-worker" $pool)) | nindent 6 }}
{{- else }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokenwire.metadata" (list $ $pool) | nindent 2 }}
spec:
  {{- if not $isScaled }}
  replicas: {{ $side.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $side.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $side.rollout }}
  selector:
    matchLabels:
      {{- include "tokenwire.selector" (list $ $pool) | nindent 6 }}
  template:
    {{- include "tokenwire.backendPod" (list $ $pool) | nindent 4 }}
{{- end }}
---
# Headless: its name gives every ready backend's address, so frontends can balance each request.
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenwire.metadata" (list $ $pool) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "tokenwire.selector" (list $ $pool) | nindent 4 }}
  ports:
    - {name: grpc, port: 50052, targetPort: grpc}
    - {name: http, port: 8001, targetPort: http}
{{- end }}
{{- $side := .Values.backend }}
{{- if and $side.cache.createClaim (not $side.cache.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "tokenwire.metadata" (list . "cache") | nindent 2 }}
spec:
  accessModes: [{{ $side.cache.accessMode }}]
  {{- with $side.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $side.cache.size }}}
{{- end }}
