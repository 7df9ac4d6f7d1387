# Needs runtime.yaml. The line `runtime:` is all that differs from KServe's own Hugging Face runtime.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: huggingface-llama3
spec:
  predictor:
    timeout: 600  # the route's default of 60 s would cut long replies off
    enableServiceLinks: false
    model:
      modelFormat: {name: huggingface}
      runtime: tokenwire
      args:
        - --model_name=llama3
        - --model_id=meta-llama/Meta-Llama-3-8B-Instruct
      env:
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: hf-secret, key: HF_TOKEN, optional: true}
      resources:
        requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
        limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
