{{/* The sets of backends as JSON: the values of each, by its component's name. */}}
{{- define "tokenwire.pools" -}}
{{- $pools := dict "backend" .Values.backend -}}
{{- if .Values.prefill.enabled -}}
{{- $prefill := mergeOverwrite (deepCopy .Values.backend) (deepCopy .Values.prefill) -}}
{{- with dig "kvCache" "volume" dict .Values.prefill }}{{ $_ := set $prefill.kvCache "volume" . }}{{ end -}}
{{- $_ := set $pools "prefill" $prefill -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}

{{/*
A backend's pod template. Takes (list $ COMPONENT): "backend" or "prefill" for a pod that serves, and the
same with "-worker" for the other pods of a replica that spans nodes, which listen on no port.
*/}}
{{- define "tokenwire.backendPod" -}}
{{- $ := first . -}}
{{- $pool := trimSuffix "-worker" (last .) -}}
{{- $side := get (include "tokenwire.pools" $ | fromJson) $pool -}}
{{- $ranks := mul $side.ranks $side.nodes -}}
{{- if mod $ranks $side.pipelineStages -}}
{{- fail (printf "backend.pipelineStages is %v, which does not divide the %d ranks of ranks x nodes" $side.pipelineStages $ranks) -}}
{{- end -}}
{{- if and $side.kvCache.volume (not $side.kvCache.diskGiB) (eq $pool "backend") -}}
{{- fail "backend.kvCache.volume needs backend.kvCache.diskGiB, the most that is kept on it" -}}
{{- end -}}
{{- /* The block store is on rank 0. */ -}}
{{- $hasDisk := and $side.kvCache.diskGiB (eq (last .) $pool) -}}
{{- $resources := deepCopy $side.resources -}}
{{- if eq $side.device "cuda" }}{{ $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $side.ranks)) }}{{ end -}}
{{- $claim := $side.cache.existingClaim | default ($side.cache.createClaim | ternary (printf "%s-cache" (include "tokenwire.name" $)) "") -}}
metadata:
  labels:
    {{- include "tokenwire.selector" . | nindent 4 }}
  annotations: {{ toJson $side.podAnnotations }}
spec:
  {{- include "tokenwire.pod" (list $ $side) | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $.Values.shutdownGrace 10 }}
  containers:
    - name: backend
      {{- include "tokenwire.container" (list $ (printf "backend-%s" $side.device)) | nindent 6 }}
      {{- if gt (int $side.nodes) 1 }}
      command:
        - torchrun
        - --nnodes={{ $side.nodes }}
        - --nproc-per-node={{ $side.ranks }}
        - --node-rank=$(WORKER_INDEX)
        - --master-addr=$(LWS_LEADER_ADDRESS)
        - --master-port=29500
        - --rdzv-conf=timeout={{ $side.startupSeconds }}
        - --shutdown-timeout={{ add $.Values.shutdownGrace 5 }}
        - --module
        - tokenwire
        - backend
      {{- else }}
      command: [tokenwire, backend]
      {{- end }}
      args:
        - {{ quote $.Values.model.name }}
        {{- with $.Values.model.revision }}
        - {{ printf "--revision=%s" . | quote }}
        {{- end }}
        - --device={{ $side.device }}
        - --tensor-parallel-size={{ div $ranks $side.pipelineStages }}
        {{- if gt (int $side.pipelineStages) 1 }}
        - --pipeline-parallel-size={{ $side.pipelineStages }}
        {{- end }}
        {{- if $side.expertParallel }}
        - --enable-expert-parallel
        {{- end }}
        {{- if $.Values.prefill.enabled }}
        - --role={{ eq $pool "prefill" | ternary "prefill" "decode" }}
        {{- end }}
        {{- with $side.kvCache.hostMemoryGiB }}
        - --kv-offloading-size={{ . }}
        {{- end }}
        {{- with $side.kvCache.diskGiB }}
        - --kv-cache-dir=/kv-cache
        - --kv-cache-dir-size={{ . }}
        {{- end }}
        - --port=8001
        - --grpc-port=50052
        {{- include "tokenwire.sharedFlags" $ | nindent 8 }}
        {{- range $side.args }}
        - {{ quote . }}
        {{- end }}
      env:
        {{- include "tokenwire.secretVariable" (list $ "HF_TOKEN" $.Values.secrets.hfToken) | nindent 8 }}
        {{- if gt (int $side.nodes) 1 }}
        - name: WORKER_INDEX
          valueFrom:
            fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']"}
        {{- end }}
        {{- range $side.env }}
        - {{ toJson . }}
        {{- end }}
      {{- if eq (last .) $pool }}
      ports:
        - {name: http, containerPort: 8001}
        - {name: grpc, containerPort: 50052}
      startupProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 5
        failureThreshold: {{ div (add $side.startupSeconds 4) 5 }}
      readinessProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 5
        timeoutSeconds: 3
      livenessProbe:
        httpGet: {path: /live, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
      {{- end }}
      resources: {{ toJson $resources }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: cache, mountPath: /cache}
        - {name: shm, mountPath: /dev/shm}
        {{- if $hasDisk }}
        - {name: kv-cache, mountPath: /kv-cache}
        {{- end }}
        {{- if $.Values.tls.linkSecretName }}
        - {name: link, mountPath: /etc/tokenwire/link, readOnly: true}
        {{- end }}
        {{- range $side.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- if $claim }}
    - {name: cache, persistentVolumeClaim: {claimName: {{ quote $claim }}}}
    {{- else }}
    - {name: cache, emptyDir: {}}
    {{- end }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $side.sharedMemory }}}}
    {{- if $hasDisk }}
    - {{ merge (dict "name" "kv-cache") ($side.kvCache.volume | default (dict "emptyDir" dict)) | toJson }}
    {{- end }}
    {{- with $.Values.tls.linkSecretName }}
    - {name: link, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- range $side.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
