# A frontend and a backend in one container. An InferenceService with the model format huggingface
# only has to name this runtime. Change the kind to ClusterServingRuntime to offer it in every namespace.
#
# It keeps to what Knative allows: one port, no lifecycle hook and no volume at /tmp. In Standard mode
# an InferenceService may add the port 8081, named grpc, and a preStop pause.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tokenwire
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  labels:
    app.kubernetes.io/name: tokenwire
    app.kubernetes.io/component: serve
  supportedModelFormats:
    - name: huggingface
      version: "1"
      autoSelect: false  # other InferenceServices keep the runtime that they have
  protocolVersions: [v2, v1]  # KServe assumes v1 where an InferenceService names none
  containers:
    - name: kserve-container
      image: tokenwire-backend-cuda:0.1.0
      command: [tokenwire, serve]
      # KServe appends the InferenceService's arguments. Its --model_name replaces this one, and
      # its --model_id beats --model_dir, which is where a storageUri is downloaded to.
      args:
        - --model_name={{.Name}}
        - --model_dir=/mnt/models
        - --http_port=8080
        - --grpc_port=8081
        - --shutdown-grace=25  # inside a pod's default grace period of 30 s
      env:
        - {name: TMPDIR, value: /cache}
        - {name: HOME, value: /cache}
      ports:
        - {name: http1, containerPort: 8080, protocol: TCP}
      # KServe's own probe is only TCP, which passes while the weights still load.
      startupProbe:
        httpGet: {path: /health, port: 8080}
        periodSeconds: 5
        failureThreshold: 360
      readinessProbe:
        httpGet: {path: /health, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 3
      livenessProbe:
        httpGet: {path: /live, port: 8080}
        periodSeconds: 10
        timeoutSeconds: 5
      # KServe's default limit, 2Gi, is too small for any model.
      resources:
        requests: {cpu: "2", memory: 8Gi}
        limits: {cpu: "4", memory: 24Gi}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - {name: cache, emptyDir: {}}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
