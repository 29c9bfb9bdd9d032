# The server on models/, with Prometheus and Grafana: docker compose up
name: opweave

x-hardened: &hardened
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  opweave:
    <<: *hardened
    build: .
    command: [serve, /models, --model-control=poll]
    read_only: true
    stop_grace_period: 35s
    # /tmp holds a copy of each loaded model, which a tmpfs would keep in memory.
    volumes: ["./models:/models:ro", "scratch:/tmp"]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001", "127.0.0.1:8002:8002"]

  prometheus:
    <<: *hardened
    image: docker.io/prom/prometheus:v3.5.0
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *hardened
    image: docker.io/grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/opweave.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/opweave.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/opweave.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/opweave.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  prometheus:
  scratch:
