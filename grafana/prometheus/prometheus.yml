global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: rekap
    authorization: { credentials_file: /run/secrets/token }
    static_configs:
      - targets: ["rekap:7420"]
