apiVersion: 1
providers:
  - name: rekap
    folder: Rekap
    type: file
    options: { path: /etc/grafana/dashboards }
