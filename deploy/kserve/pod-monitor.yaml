# For the Prometheus operator: scrapes the pods of both examples, with each InferenceService as a job.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tokenwire-kserve
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenwire
    matchExpressions:
      - {key: serving.kserve.io/inferenceservice, operator: Exists}
  jobLabel: serving.kserve.io/inferenceservice
  podMetricsEndpoints:
    - {port: http, interval: 15s}
    - {port: http1, interval: 15s}
