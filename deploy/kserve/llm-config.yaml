# For KServe's LLMInferenceService, with each replica in one pod: name it in baseRefs, as llm-service.yaml does.
# It is merged over KServe's own preset, which brings the ports, the other probes, the preStop pause and the TLS files.
#
# KServe quotes the arguments that it adds for a shell, so the command needs `eval`.
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceServiceConfig
metadata:
  name: tokenwire
spec:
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
              --port 8000 --vllm-metrics \
              --shutdown-grace {{ shutdownTimeout .Spec.Template 15 }} {{ kvTransferConfig .Spec.KVCacheOffloading }} \
              {{ with .Spec.Parallelism }}--tensor-parallel-size {{ or .Tensor 1 }} --pipeline-parallel-size {{ or .Pipeline 1 }} --data-parallel-size {{ or .DataLocal 1 }}{{ if .Expert }} --enable-expert-parallel{{ end }}{{ end }} \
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
