# Frontends as the transformer and backends as the predictor, so that each side scales alone
# and a stream outlives its backend. It needs no ServingRuntime.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: llama3
  annotations:
    # Frontends keep a connection to every backend pod, which Knative's proxies would not allow.
    serving.kserve.io/deploymentMode: Standard
spec:
  transformer:
    minReplicas: 2
    timeout: 600  # the route's default of 60 s would cut long replies off
    enableServiceLinks: false
    automountServiceAccountToken: false
    terminationGracePeriodSeconds: 70
    labels:
      app.kubernetes.io/name: tokenwire
      app.kubernetes.io/instance: llama3
      app.kubernetes.io/component: frontend
    containers:
      - name: kserve-container
        image: tokenwire-frontend:0.1.0
        command: [tokenwire, frontend]
        # KServe adds --model_name and --http_port=8080. It would also add a --predictor_host
        # with one cluster address, which hides the replicas; the headless Service shows each.
        args:
          - --predictor_host=llama3-backends:50052
          - --grpc_port=8081
          - --shutdown-grace=60
          - --workers=1  # or KServe would set it to containerConcurrency
        ports:
          - {name: http, containerPort: 8080, protocol: TCP}
          - {name: grpc, containerPort: 8081, protocol: TCP}
        startupProbe:
          httpGet: {path: /live, port: 8080}
          periodSeconds: 2
          failureThreshold: 30
        readinessProbe:
          httpGet: {path: /health, port: 8080}
          periodSeconds: 5
          timeoutSeconds: 3
        livenessProbe:
          httpGet: {path: /live, port: 8080}
          periodSeconds: 10
          timeoutSeconds: 5
        lifecycle:
          preStop:
            exec: {command: [sleep, "5"]}  # until routers have stopped sending requests here
        resources:
          requests: {cpu: "1", memory: 512Mi}
          limits: {cpu: "2", memory: 2Gi}
        securityContext: &hardened
          runAsNonRoot: true
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        volumeMounts:
          - {name: tmp, mountPath: /tmp}
    volumes:
      - {name: tmp, emptyDir: {}}
  predictor:
    minReplicas: 2
    maxReplicas: 2
    enableServiceLinks: false
    automountServiceAccountToken: false
    terminationGracePeriodSeconds: 65
    labels:
      app.kubernetes.io/name: tokenwire
      app.kubernetes.io/instance: llama3
      app.kubernetes.io/component: backend
    containers:
      - name: kserve-container
        image: tokenwire-backend-cuda:0.1.0
        command: [tokenwire, backend]
        # For weights from storage: set the variable STORAGE_URI, and use --model_dir=/mnt/models.
        args:
          - --model_id=meta-llama/Meta-Llama-3-8B-Instruct
          - --grpc-port=50052
          - --port=8001
          - --shutdown-grace=60
        env:
          - name: HF_TOKEN
            valueFrom:
              secretKeyRef: {name: hf-secret, key: HF_TOKEN, optional: true}
        ports:
          - {name: grpc, containerPort: 50052, protocol: TCP}  # the first becomes port 80 of KServe's Service
          - {name: http, containerPort: 8001, protocol: TCP}
        startupProbe:
          httpGet: {path: /health, port: 8001}
          periodSeconds: 5
          failureThreshold: 360
        readinessProbe:
          httpGet: {path: /health, port: 8001}
          periodSeconds: 5
          timeoutSeconds: 3
        livenessProbe:
          httpGet: {path: /live, port: 8001}
          periodSeconds: 10
          timeoutSeconds: 5
        resources:
          requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
          limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
        securityContext: *hardened
        volumeMounts:
          - {name: tmp, mountPath: /tmp}
          - {name: cache, mountPath: /cache}
          - {name: shm, mountPath: /dev/shm}
    volumes:
      - {name: tmp, emptyDir: {}}
      - {name: cache, emptyDir: {}}
      - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: llama3-backends
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/instance: llama3
    app.kubernetes.io/component: backend
  ports:
    - {name: grpc, port: 50052, appProtocol: kubernetes.io/h2c}
---
# A backend checks no API key, so only frontends may reach its gRPC port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llama3-backends
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/instance: llama3
      app.kubernetes.io/component: backend
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/instance: llama3
              app.kubernetes.io/component: frontend
      ports: [{port: 50052}]
    - ports: [{port: 8001}]
