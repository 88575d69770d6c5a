global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [rules/weir.yml]

scrape_configs:
  - job_name: weir
    authorization:
      credentials_file: metrics-token
    static_configs:
      - targets: ["weir:19090"]
        labels: {cluster: compose}
