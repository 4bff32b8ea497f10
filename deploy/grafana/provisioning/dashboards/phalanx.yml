apiVersion: 1
providers:
  - name: Phalanx
    folder: Phalanx
    type: file
    options:
      path: /etc/grafana/dashboards/phalanx
