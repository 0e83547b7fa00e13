# Goes in /etc/grafana/provisioning/datasources. Leave it out if Grafana has a Prometheus already.
apiVersion: 1

datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL  # from Grafana's environment
    isDefault: true
    jsonData:
      timeInterval: 15s  # the scrape interval, from which Grafana sizes the windows of rate()
