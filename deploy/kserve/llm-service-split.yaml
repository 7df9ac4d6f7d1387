# Needs llm-config-split.yaml. Give both halves the same tensor, pipeline and expert parallelism and the same kind of
# GPU: blocks pass only between backends that compute alike.
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceService
metadata:
  name: qwen-split
spec:
  baseRefs: [{name: tokenwire-split}]
  model: {uri: "hf://Qwen/Qwen3-8B", name: Qwen/Qwen3-8B}
  replicas: 2
  router: {gateway: {}, route: {}, scheduler: {}}
  template: &pod
    containers:
      - name: main
        resources:
          requests: {cpu: "4", memory: 24Gi}
          limits: {memory: 24Gi, nvidia.com/gpu: "1"}
  prefill:
    replicas: 1
    template: *pod
---
# Its addresses are the only ones that a request's kv_transfer_params may name.
apiVersion: v1
kind: Service
metadata:
  name: qwen-split-prefill-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a pod that drains still has blocks to give
  selector:
    app.kubernetes.io/part-of: llminferenceservice
    app.kubernetes.io/name: qwen-split
    llm-d.ai/role: prefill
  ports:
    - {name: blocks, port: 50053}
---
# Only this service's decode pods may pull blocks.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: qwen-split-prefill
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: llminferenceservice
      app.kubernetes.io/name: qwen-split
      llm-d.ai/role: prefill
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
    - ports: [{port: 50053, endPort: 50116}]  # one port for each backend of a pod
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: llminferenceservice
              app.kubernetes.io/name: qwen-split
              llm-d.ai/role: decode
