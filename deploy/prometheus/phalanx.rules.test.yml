# promtool test rules deploy/prometheus/phalanx.rules.test.yml
rule_files: [phalanx.rules.yml]
group_eval_order: [phalanx-readings, phalanx-scheduler, phalanx-nodes, phalanx-facility, phalanx-jobs]

tests:
  - name: a large cluster with its usual few faults raises nothing
    interval: 1m
    input_series:
      - {series: 'phalanx_leader{instance="a"}', values: 1x60}
      - {series: 'phalanx_leader{instance="b"}', values: 0x60}
      - {series: 'up{job="phalanx-scheduler", instance="a"}', values: 1x60}
      - {series: 'process_cpu_seconds_total{job="phalanx-scheduler"}', values: 0+30x60}
      - {series: 'phalanx_store_failed', values: 0x60}
      - {series: 'phalanx_store_commit_seconds_bucket{le="0.01"}', values: 0+100x60}
      - {series: 'phalanx_store_commit_seconds_bucket{le="+Inf"}', values: 0+100x60}
      - {series: 'phalanx_certificate_expiry_timestamp_seconds{of="server"}', values: 31536000x60}
      - {series: 'phalanx_mqtt_connected', values: 1x60}
      - {series: 'phalanx_brake_on', values: 0x60}
      - {series: 'phalanx_nodes{state="ready"}', values: 15800x60}
      - {series: 'phalanx_nodes{state="lost"}', values: 20x60}
      - {series: 'phalanx_holds{owner="health"}', values: 80x60}
      - {series: 'phalanx_holds{owner="maintenance"}', values: 4000x60}
      - {series: 'phalanx_holds{owner="leak"}', values: 0x60}
      - {series: 'phalanx_nodes_not_held', values: 0x60}
      - {series: 'phalanx_pool_trouble{pool="spot"}', values: 0x60}
      - {series: 'phalanx_coolant_celsius{instance="a", switch="rack r1"}', values: 45x60}
      - {series: 'phalanx_coolant_limit_celsius{instance="a"}', values: 45x60}
      - {series: 'phalanx_power_booked_watts{switch="rack r1"}', values: 30000.005x60}
      - {series: 'phalanx_power_limit_watts{switch="rack r1"}', values: 30000x60}
      - {series: 'phalanx_ledger_gpu_seconds{phase="useful"}', values: 0+9000x60}
      - {series: 'phalanx_ledger_gpu_seconds{phase="redone"}', values: 0+1000x60}
      - {series: 'phalanx_ledger_gpu_seconds{phase="unreported"}', values: 0+90000x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1h, exp_samples: []}

  - name: a takeover is no alarm, but a dead standby and then no leader are
    interval: 1m
    input_series:
      - {series: 'phalanx_leader{instance="a"}', values: 1 1 stale}
      - {series: 'phalanx_leader{instance="b"}', values: 0 0 0 1x10 0x10}
      - {series: 'up{job="phalanx-scheduler", instance="a"}', values: 1 1 0x25}
    alert_rule_test:
      - {alertname: PhalanxNoLeader, eval_time: 2m}
      - {alertname: PhalanxNoLeader, eval_time: 3m}
      - alertname: PhalanxSchedulerDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: phalanx-scheduler, instance: a}
            exp_annotations: {summary: "The scheduler at a does not answer, so it could not take over."}
      - alertname: PhalanxNoLeader
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No scheduler is serving. Jobs go on, but none starts or recovers."}
      - {alertname: PhalanxSchedulerDown, eval_time: 16m}

  - name: a certificate warns at 30 days, and is critical from 7
    interval: 1m
    input_series:
      - {series: 'phalanx_certificate_expiry_timestamp_seconds{of="server"}', values: 605100x10}
      - {series: 'phalanx_certificate_expiry_timestamp_seconds{of="authority"}', values: 2592300x10}
    alert_rule_test:
      - alertname: PhalanxCertificateExpiring
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, of: server}
            exp_annotations: {summary: "The server's certificate expires within 30 days. See `phalanx renew`."}
      - alertname: PhalanxCertificateExpiring
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, of: server}
            exp_annotations: {summary: "The server's certificate has under 7 days left. See `phalanx renew`."}
          - exp_labels: {severity: warning, of: authority}
            exp_annotations: {summary: "The authority's certificate expires within 30 days. See `phalanx renew`."}

  - name: a scheduler in trouble
    interval: 1m
    input_series:
      - {series: 'phalanx_store_failed', values: 0 1 0 1x30}
      - {series: 'phalanx_store_commit_seconds_bucket{le="0.25"}', values: 0+90x30}
      - {series: 'phalanx_store_commit_seconds_bucket{le="1"}', values: 0+100x30}
      - {series: 'phalanx_store_commit_seconds_bucket{le="+Inf"}', values: 0+100x30}
      - {series: 'process_cpu_seconds_total{job="phalanx-scheduler"}', values: 0+58x30}
      - {series: 'process_cpu_seconds_total{job="another"}', values: 0+580x30}
      - {series: 'phalanx_mqtt_connected', values: 0x30}
      - {series: 'phalanx_brake_on', values: 1x30}
    alert_rule_test:
      - {alertname: PhalanxStoreFailed, eval_time: 1m}
      - alertname: PhalanxStoreFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: The scheduler cannot write its state. Check its disk or its database.}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing", alertname!~".*(Leader|Failed)"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="PhalanxStoreSlow"}', value: 1}
          - {labels: '{alertname="PhalanxSchedulerBusy"}', value: 1}
          - {labels: '{alertname="PhalanxBrokerDown"}', value: 1}
          - {labels: '{alertname="PhalanxFleetSilent"}', value: 1}

  - name: nodes are lost and held, and those that are off do not dilute the share
    interval: 1m
    input_series:
      - {series: 'phalanx_nodes{state="ready"}', values: 88x40}
      - {series: 'phalanx_nodes{state="held"}', values: 10x40}
      - {series: 'phalanx_nodes{state="lost"}', values: 2x40}
      - {series: 'phalanx_nodes{state="off"}', values: 900x40}
      - {series: 'phalanx_holds{owner="health"}', values: 10x40}
      - {series: 'phalanx_nodes_not_held', values: 3x40}
      - {series: 'phalanx_pool_trouble{pool="spot"}', values: 1x40}
    alert_rule_test:
      - {alertname: PhalanxNodesLost, eval_time: 4m}
      - alertname: PhalanxNodesLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 2% of the nodes are lost.}
      - alertname: PhalanxNodesHeld
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Holds for faults come to 10% of the nodes.}
      - alertname: PhalanxSickNodesInService
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Automation may not hold 3 of the sick nodes, by its cap or by observe_only."}
      - alertname: PhalanxPoolInTrouble
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, pool: spot}
            exp_annotations: {summary: The pool spot fails to grow or shrink. See `phalanx pools`.}

  - name: an agent that cannot be scraped matters only if the scheduler hears it
    interval: 1m
    input_series:
      - {series: 'up{job="phalanx-agent", node="a"}', values: 1x40}
      - {series: 'up{job="phalanx-agent", node="b"}', values: 0x40}
      - {series: 'phalanx_nodes{state="lost"}', values: 1x20 0x20}
    alert_rule_test:
      - {alertname: PhalanxAgentsNotScraped, eval_time: 20m}
      - alertname: PhalanxAgentsNotScraped
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Prometheus cannot reach agents that the scheduler hears. Check their firewalls.}

  - name: a leak is raised at once, and its holds keep it raised after the scheduler restarts
    interval: 1m
    input_series:
      - {series: 'phalanx_leak{switch="rack r1"}', values: 1 1 stale}
      - {series: 'phalanx_holds{owner="leak"}', values: 4x5 0}
    alert_rule_test:
      - alertname: PhalanxLeak
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, switch: rack r1}
            exp_annotations: {summary: There is a leak at rack r1.}
      - alertname: PhalanxLeak
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: There is a leak at a place that `phalanx nodes` names.}
      - {alertname: PhalanxLeak, eval_time: 6m}

  - name: warm coolant, and a budget that shedding does not meet
    interval: 1m
    input_series:
      - {series: 'phalanx_coolant_celsius{instance="a", switch="rack r1"}', values: 47x10}
      - {series: 'phalanx_coolant_celsius{instance="a", switch="rack r2"}', values: 30x10}
      - {series: 'phalanx_coolant_limit_celsius{instance="a"}', values: 45x10}
      - {series: 'phalanx_power_booked_watts{switch="rack r1", simulated="true"}', values: 25000x10}
      - {series: 'phalanx_power_limit_watts{switch="rack r1", simulated="true"}', values: 20000x10}
    alert_rule_test:
      - alertname: PhalanxCoolantWarm
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, switch: rack r1}
            exp_annotations: {summary: The coolant of rack r1 is at 47 C.}
      - {alertname: PhalanxPowerOverBudget, eval_time: 4m}
      - alertname: PhalanxPowerOverBudget
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, switch: rack r1, simulated: "true"}
            exp_annotations: {summary: rack r1 is booked over its power limit (simulated). See `phalanx power`.}

  - name: low goodput, with real and simulated time apart
    interval: 1m
    input_series:
      - {series: 'phalanx_ledger_gpu_seconds{phase="useful", simulated="false"}', values: 0+600x60}
      - {series: 'phalanx_ledger_gpu_seconds{phase="redone", simulated="false"}', values: 0+400x60}
      - {series: 'phalanx_ledger_gpu_seconds{phase="useful", simulated="true"}', values: 0+90000x60}
    alert_rule_test:
      - alertname: PhalanxGoodputLow
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, simulated: "false"}
            exp_annotations: {summary: Goodput over 6 hours is 60%. See `phalanx report --by cause --since 6h`.}
