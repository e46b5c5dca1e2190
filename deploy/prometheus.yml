# A Prometheus configuration. Put a viewer's token in ./pinpitch-token, and copy http-certificate.pem
# from the station's data directory. The target must be a name or an address that it lists.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: pinpitch
    scrape_interval: 5s
    scheme: https
    authorization: { credentials_file: pinpitch-token }
    tls_config: { ca_file: http-certificate.pem }
    static_configs:
      - targets: ["localhost:8000"]
