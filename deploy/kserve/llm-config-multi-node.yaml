# For an LLMInferenceService with `worker` and `parallelism.pipeline`, such as llm-service-multi-node.yaml. KServe
# looks for a preset of this name and brings none, so this one is complete and needs no baseRefs. Apply it in the
# service's namespace. If your KServe's presets have a prefix other than `kserve-`, give it the same.
#
# Each pod holds one stage, on `parallelism.tensor` GPUs. Only the leader serves.
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceServiceConfig
metadata:
  name: kserve-config-llm-worker-pipeline-parallel
spec:
  annotations:
    serving.kserve.io/model-based-routing-enabled: "true"
  worker:
    enableServiceLinks: false
    terminationGracePeriodSeconds: 60
    containers:
      - &main
        name: main
        image: tokenwire-backend-cuda:0.1.0
        # KServe quotes the arguments that it adds for a shell, so the command needs `eval`.
        command:
          - /bin/bash
          - -c
          - |-
            eval "exec torchrun \
              {{ with .Spec.Parallelism }}--nnodes={{ or .Pipeline 1 }} --nproc-per-node={{ or .Tensor 1 }}{{ end }} \
              --node-rank=$LWS_WORKER_INDEX --master-addr=$LWS_LEADER_ADDRESS --master-port=29500 \
              --rdzv-conf=timeout=1800 --shutdown-timeout={{ shutdownTimeout .Spec.Template 10 }} \
              --module tokenwire serve /mnt/models \
              --served-model-name '{{ .Spec.Model.Name }}' 'publishers/{{ .ObjectMeta.Namespace }}/models/{{ .Spec.Model.Name }}' \
              --port 8000 --vllm-metrics \
              --shutdown-grace {{ shutdownTimeout .Spec.Template 15 }} {{ kvTransferConfig .Spec.KVCacheOffloading }} \
              {{ with .Spec.Parallelism }}--tensor-parallel-size {{ or .Tensor 1 }} --pipeline-parallel-size {{ or .Pipeline 1 }}{{ if .Expert }} --enable-expert-parallel{{ end }}{{ end }} \
              {{ if .GlobalConfig.EnableTLS }}--enable-ssl-refresh --ssl-certfile /var/run/kserve/tls/tls.crt --ssl-keyfile /var/run/kserve/tls/tls.key{{ end }} \
              $VLLM_ADDITIONAL_ARGS $*"
          - --
        # A worker that is told to stop makes its leader drain, so both wait for the gateway to drop the leader.
        lifecycle:
          preStop:
            exec: {command: [sleep, "15"]}
        securityContext:
          runAsNonRoot: true
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        volumeMounts:
          - {name: tmp, mountPath: /tmp}
          - {name: cache, mountPath: /cache}
          - {name: shm, mountPath: /dev/shm}
          - {name: tls-certs, mountPath: /var/run/kserve/tls, readOnly: true}
    volumes: &volumes
      - {name: tmp, emptyDir: {}}
      - {name: cache, emptyDir: {}}
      - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
      - name: tls-certs
        secret: {secretName: "{{ ChildName .ObjectMeta.Name `-kserve-self-signed-certs` }}"}
  template:
    enableServiceLinks: false
    terminationGracePeriodSeconds: 60
    containers:
      - <<: *main
        ports:
          - {containerPort: 8000, protocol: TCP}
        startupProbe:
          httpGet: &health {path: /health, port: 8000, scheme: &scheme "{{ if .GlobalConfig.EnableTLS }}HTTPS{{ else }}HTTP{{ end }}"}
          periodSeconds: 5
          failureThreshold: 360
        readinessProbe:
          httpGet: *health
          periodSeconds: 5
          timeoutSeconds: 3
        livenessProbe:
          httpGet: {path: /live, port: 8000, scheme: *scheme}
          periodSeconds: 10
          timeoutSeconds: 5
    volumes: *volumes
