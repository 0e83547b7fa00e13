# Scrapes one finitewatch on this machine. Copy the scrape_configs entry into your own Prometheus.

global:
  scrape_interval: 15s

scrape_configs:
  - job_name: finitewatch
    static_configs:
      - targets: ["127.0.0.1:19411"]
