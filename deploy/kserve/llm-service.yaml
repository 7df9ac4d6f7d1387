# Needs llm-config.yaml. The line `baseRefs:` is all that differs from a service that runs vLLM.
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceService
metadata:
  name: qwen
spec:
  baseRefs: [{name: tokenwire}]
  model: {uri: "hf://Qwen/Qwen3-8B", name: Qwen/Qwen3-8B}
  replicas: 2
  router: {gateway: {}, route: {}, scheduler: {}}
  template:
    containers:
      - name: main
        args: [--max-model-len=4096]
        resources:
          requests: {cpu: "4", memory: 24Gi}
          limits: {memory: 24Gi, nvidia.com/gpu: "1"}
