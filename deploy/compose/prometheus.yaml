global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: tokenwire-frontend
    static_configs: [{targets: ["frontend:8000"]}]
  # By DNS, so that `--scale backend=N` is scraped whole.
  - job_name: tokenwire-backend
    dns_sd_configs: [{names: [backend], type: A, port: 8001, refresh_interval: 10s}]
