global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: moriio-proxy
    # Tenants' series need the API key or the admin key here, or else scrape --prometheus-port.
    # authorization: {credentials_file: /run/secrets/api-key}
    static_configs:
      - targets: ["127.0.0.1:10001"]
