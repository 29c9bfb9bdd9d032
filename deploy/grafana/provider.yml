apiVersion: 1
providers:
  - name: opweave
    type: file
    options: {path: /etc/grafana/dashboards}
