# The same as llm-config.yaml, for an LLMInferenceService with `prefill`, such as llm-service-split.yaml.
# KServe's preset puts llm-d's sidecar on port 8000 of each decode pod. It calls a prefill pod first, and passes
# that reply's kv_transfer_params on to port 8001.
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceServiceConfig
metadata:
  name: tokenwire-split
spec:
  template:
    enableServiceLinks: false
    containers:
      - name: main
        image: tokenwire-backend-cuda:0.1.0
        # Blocks are pulled only from the pods of the headless Service NAME-prefill-peers. Each backend of a pod has a port.
        command:
          - /bin/bash
          - -c
          - |-
            eval "exec tokenwire serve /mnt/models \
              --served-model-name '{{ .Spec.Model.Name }}' 'publishers/{{ .ObjectMeta.Namespace }}/models/{{ .Spec.Model.Name }}' \
              --port 8001 --vllm-metrics --role decode --kv-peers={{ .ObjectMeta.Name }}-prefill-peers:50053-50116 \
              --shutdown-grace {{ shutdownTimeout .Spec.Template 15 }} {{ kvTransferConfig .Spec.KVCacheOffloading }} \
              {{ with .Spec.Parallelism }}--tensor-parallel-size {{ or .Tensor 1 }} --pipeline-parallel-size {{ or .Pipeline 1 }} --data-parallel-size {{ or .DataLocal 1 }}{{ if .Expert }} --enable-expert-parallel{{ end }}{{ end }} \
              {{ if .GlobalConfig.EnableTLS }}--enable-ssl-refresh --ssl-certfile /var/run/kserve/tls/tls.crt --ssl-keyfile /var/run/kserve/tls/tls.key{{ end }} \
              $VLLM_ADDITIONAL_ARGS $*"
          - --
        livenessProbe:
          httpGet: {path: /live, port: 8001}
          timeoutSeconds: 5
        volumeMounts:
          - {name: cache, mountPath: /cache}
    volumes:
      - {name: cache, emptyDir: {}}
  prefill:
    template:
      enableServiceLinks: false
      containers:
        - name: main
          image: tokenwire-backend-cuda:0.1.0
          command:
            - /bin/bash
            - -c
            - |-
              eval "exec tokenwire serve /mnt/models \
                --served-model-name '{{ .Spec.Model.Name }}' 'publishers/{{ .ObjectMeta.Namespace }}/models/{{ .Spec.Model.Name }}' \
                --port 8000 --vllm-metrics --role prefill --kv-transfer-port 50053 \
                {{ with .Spec.Prefill }}--shutdown-grace {{ shutdownTimeout .Template 15 }} {{ kvTransferConfig .KVCacheOffloading }}{{ end }} \
                {{ with .Spec.Prefill }}{{ with .Parallelism }}--tensor-parallel-size {{ or .Tensor 1 }} --pipeline-parallel-size {{ or .Pipeline 1 }} --data-parallel-size {{ or .DataLocal 1 }}{{ if .Expert }} --enable-expert-parallel{{ end }}{{ end }}{{ end }} \
                {{ if .GlobalConfig.EnableTLS }}--enable-ssl-refresh --ssl-certfile /var/run/kserve/tls/tls.crt --ssl-keyfile /var/run/kserve/tls/tls.key{{ end }} \
                $VLLM_ADDITIONAL_ARGS $*"
            - --
          livenessProbe:
            httpGet: {path: /live, port: 8000}
            timeoutSeconds: 5
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
