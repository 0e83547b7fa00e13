# The daemon, Prometheus, Alertmanager and Grafana, for jobs on this machine:
#
#   GRAFANA_PASSWORD=... docker compose -f deploy/compose/compose.yaml up --build --detach
#
# Only Grafana asks for a password, so every port is published on loopback alone.

name: finitewatch

x-confined: &confined
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  finitewatch:
    <<: *confined
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: [serve, --config, /etc/finitewatch/config.yaml]
    ports:
      - 127.0.0.1:19410:19410
      - 127.0.0.1:19411:19411
    volumes:
      - ./finitewatch.yaml:/etc/finitewatch/config.yaml:ro
      - finitewatch:/var/lib/finitewatch
    # The daemon takes up to 25 seconds to stop.
    stop_grace_period: 35s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client as h; c = h.HTTPConnection("127.0.0.1:19411");
          c.request("GET", "/-/ready"); raise SystemExit(c.getresponse().status != 200)
      interval: 15s
      start_period: 1m

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.external-url=http://127.0.0.1:9090
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../services/prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus

  alertmanager:
    <<: *confined
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.external-url=http://127.0.0.1:9093
      - --cluster.listen-address=
    ports:
      - 127.0.0.1:9093:9093
    volumes:
      # The shipped config's webhooks lead nowhere. Name a copy that has your receivers.
      - ${ALERTMANAGER_CONFIG:-../../services/alertmanager/alertmanager.yml}:/etc/alertmanager/alertmanager.yml:ro
      - ../../services/alertmanager/finitewatch.tmpl:/etc/alertmanager/finitewatch.tmpl:ro
      - alertmanager:/alertmanager

  grafana:
    <<: *confined
    image: grafana/grafana:12.3.1
    environment:
      # Grafana reads the password at its first start only.
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the admin of Grafana}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      PROMETHEUS_URL: http://prometheus:9090
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ../../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../../grafana/dashboards:/var/lib/grafana/dashboards/finitewatch:ro
      - grafana:/var/lib/grafana

volumes:
  finitewatch:
  prometheus:
  alertmanager:
  grafana:
