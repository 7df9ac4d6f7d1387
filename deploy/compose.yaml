# A frontend, a CPU backend, Prometheus and Grafana, published on this machine only.
#   docker compose -f deploy/compose.yaml up --build
# For a GPU, add: -f deploy/compose/gpu.yaml
name: tokenwire

x-hardened: &hardened
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  backend:
    <<: *hardened
    image: tokenwire-backend-cpu
    build:
      context: ..
      dockerfile: deploy/docker/Dockerfile
      target: backend-cpu
      args: [TORCH_INDEX_URL]
    command: [backend, "${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}", --grpc-port=50052, --port=8001]
    environment: [HF_TOKEN]
    volumes: ["models:/cache"]
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8001/health')"]
      interval: 10s
      start_period: 30m

  frontend:
    <<: *hardened
    image: tokenwire-frontend
    build:
      context: ..
      dockerfile: deploy/docker/Dockerfile
      target: frontend
    command: [frontend, "--backend=backend:50052", --grpc-port=50051, --port=8000]
    environment: [TOKENWIRE_API_KEY]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    depends_on: [backend]
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30m

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/tokenwire/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *hardened
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tokenwire.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    volumes:
      - ./compose/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/tokenwire.yaml:ro
      - ./helm/tokenwire/monitoring/dashboard.json:/etc/grafana/dashboards/tokenwire.json:ro
      - grafana:/var/lib/grafana

volumes:
  models:
  prometheus:
  grafana:
