# services/prometheus/prometheus.yml, with the names of compose.yaml's services as addresses.

global:
  scrape_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: finitewatch
    static_configs:
      - targets: ["finitewatch:19411"]
