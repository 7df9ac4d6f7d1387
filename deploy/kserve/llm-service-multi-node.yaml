# Needs llm-config-multi-node.yaml. Each replica is two pods of eight GPUs.
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceService
metadata:
  name: qwen-large
spec:
  model: {uri: "pvc://models/Qwen3-235B-A22B", name: Qwen/Qwen3-235B-A22B}
  replicas: 1
  parallelism: {pipeline: 2, tensor: 8, expert: true}
  router: {gateway: {}, route: {}, scheduler: {}}
  # Every pod needs the same flags.
  template: &pod
    containers:
      - name: main
        args: [--max-model-len=4096]
        resources:
          requests: {cpu: "16", memory: 128Gi}
          limits: {memory: 128Gi, nvidia.com/gpu: "8"}
  worker: *pod
