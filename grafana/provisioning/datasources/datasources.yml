apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData: { timeInterval: 10s }
  - name: Rekap
    type: grafana-postgresql-datasource
    url: rekap:5432
    user: grafana
    jsonData: { database: rekap, sslmode: disable, postgresVersion: 1500 }
    secureJsonData:
      password: $__file{/run/secrets/token}
