# Scrapes one finitewatch on this machine, and sends its alerts to an Alertmanager on it.
# Copy the scrape_configs entry and rules.yml into your own Prometheus.

global:
  scrape_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: finitewatch
    static_configs:
      - targets: ["127.0.0.1:19411"]
