model:
  # A hub name, or a folder on one of backend.volumes.
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  # A branch, tag or commit of a hub model. Pin it, so that every backend loads the same weights.
  revision: ""
  # What requests may give as `model`. Default: the name above.
  servedNames: []
  # The text of a chat template, in place of the model's: --set-file model.chatTemplate=FILE
  chatTemplate: ""

image:
  # Where you pushed the images. It goes before tokenwire-frontend and tokenwire-backend-DEVICE.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Give each as a value, which the chart puts in a Secret, or name a Secret of your own and its key.
secrets:
  # Clients must send it. Several keys are separated by spaces.
  apiKey: {value: "", existingSecret: "", key: api-key}
  # For gated and private hub models.
  hfToken: {value: "", existingSecret: "", key: hf-token}

tls:
  # A Secret with tls.crt and tls.key: serves the public HTTP and gRPC ports over TLS.
  secretName: ""
  # A Secret with tls.crt, tls.key and ca.crt: mutual TLS between frontends and backends. The
  # certificate must be good for both servers and clients, and hold the backend Service's name,
  # and with prefill.enabled the prefill Service's too.
  linkSecretName: ""

# Seconds that replies may go on after a pod is told to stop. Grace periods follow from it.
shutdownGrace: 60
logFormat: json

frontend:
  replicas: 2
  # Processes in each pod. Give each a core.
  workers: 1
  # Seconds that a stopping pod still takes new requests, while load balancers learn that it is leaving.
  drainDelay: 5
  # More flags of `tokenwire frontend`.
  args: []
  env: []
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}
  service: {type: ClusterIP, httpPort: 80, grpcPort: 50051, annotations: {}}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  volumes: []
  volumeMounts: []

backend:
  replicas: 1
  # cuda or cpu.
  device: cuda
  # Ranks in each pod. With cuda, each takes one GPU. The model is split over ranks x nodes.
  ranks: 1
  # Pods that together hold one replica. Above 1 the backend is a LeaderWorkerSet.
  nodes: 1
  # Stages that the layers are split into. Each gets an equal part of ranks x nodes, for tensor
  # parallelism. Where the network between nodes is slow, make it equal to nodes.
  pipelineStages: 1
  # Give each rank of a stage whole experts.
  expertParallel: false
  # The block store, which keeps prefixes beyond the device's cache. 0 turns a tier off.
  kvCache:
    # Add it to the memory in resources.
    hostMemoryGiB: 0
    diskGiB: 0
    # The source of the disk's volume, such as {persistentVolumeClaim: {claimName: NAME}}. The default,
    # an empty folder, outlives a restarted container but not its pod. Backends may share one volume.
    volume: {}
  # More flags of `tokenwire backend`, such as --max-model-len=8192.
  args: []
  env: []
  # GPUs are added to these.
  resources:
    requests: {cpu: "2", memory: 8Gi}
  # How long downloading and loading may take before the pod is restarted.
  startupSeconds: 1800
  # The size of /dev/shm, which ranks talk through.
  sharedMemory: 2Gi
  # A rollout starts this many new pods first. With no spare GPU, use maxSurge 0 and maxUnavailable 1.
  rollout: {maxSurge: 1, maxUnavailable: 0}
  # Downloaded weights and compiled kernels. By default each pod has an empty folder of its own.
  cache:
    existingClaim: ""
    createClaim: false
    size: 100Gi
    storageClass: ""
    # Backends on several nodes need ReadWriteMany.
    accessMode: ReadWriteMany
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  volumes: []
  volumeMounts: []

# A second set of backends, which computes long prompts. Those above then decode. It has the values of
# `backend`, and most may be given here again, such as resources or kvCache. The device, the split over
# ranks and `cache` may not: blocks pass only between backends that compute alike.
prefill:
  enabled: false
  replicas: 1

# Set it to null where the cluster assigns user ids, as OpenShift does.
podSecurityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}

disruptionBudget:
  enabled: true
  # For the frontends, and for each set of backends.
  maxUnavailable: 1

networkPolicy:
  # A backend checks no API key, so only this release's frontends may reach its gRPC port.
  # Backends that decode may also reach that of a prefill backend.
  enabled: true
  # Peers that may scrape backends. Default: all.
  metricsFrom: []

monitoring:
  # These two need the Prometheus operator.
  serviceMonitors: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  interval: 15s
  # For the operator's selectors.
  labels: {}

# Scales backends, but not those of `prefill`. It needs KEDA and monitoring.serviceMonitors.
autoscaling:
  enabled: false
  prometheusAddress: http://prometheus-operated.monitoring:9090
  minReplicas: 1
  maxReplicas: 4
  # Targets for each replica. The second keeps replicas that are busy while nothing waits.
  waitingRequests: 8
  runningRequests: 64
  # Seconds of lower demand before a replica goes. Loading one again takes minutes.
  scaleDownDelay: 600
