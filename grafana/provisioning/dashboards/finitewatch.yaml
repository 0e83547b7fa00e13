# Goes in /etc/grafana/provisioning/dashboards, and the files of grafana/dashboards at `path`.
apiVersion: 1

providers:
  - name: finitewatch
    folder: finitewatch
    type: file
    allowUiUpdates: false
    updateIntervalSeconds: 60
    options:
      path: /var/lib/grafana/dashboards/finitewatch
