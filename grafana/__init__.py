"""The source of the Grafana dashboards. `python -m grafana` writes their JSON."""
