global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - phalanx.rules.yml

# The rules and the dashboards go by these two job names. List a standby under both.
scrape_configs:
  - job_name: phalanx-scheduler
    static_configs:
      - targets: ["scheduler:7072"]

  - job_name: phalanx-agent
    http_sd_configs:
      - url: http://scheduler:7072/targets
        refresh_interval: 30s
    # An agent names its node, and so does discovery, for the sake of `up`. Discovery's word stands.
    metric_relabel_configs:
      - action: labeldrop
        regex: exported_node
