# Unit tests of the alerts: promtool test rules deploy/alerts/weir.test.yml
rule_files: [weir.yml]
tests:
  - name: WeirClientMisbehaving fires after five minutes, and ends once the client is contained
    interval: 1m
    input_series:
      - series: weir_findings{instance="a", kind="metadata_storm", state="uncontained", user="alice", client_id="app"}
        values: 1x9 stale
      - series: weir_findings{instance="b", kind="metadata_storm", state="uncontained", user="alice", client_id="app"}
        values: 1x9 stale
      - series: weir_findings{instance="a", kind="metadata_storm", state="contained", user="alice", client_id="app"}
        values: _x10 1x20
      - series: weir_findings{instance="a", kind="tiny_batches", state="uncontained"}
        values: 0x30
    alert_rule_test:
      - {alertname: WeirClientMisbehaving, eval_time: 4m}
      - alertname: WeirClientMisbehaving
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, kind: metadata_storm, user: alice, client_id: app}
            exp_annotations:
              summary: "client.id app of user alice has the finding metadata_storm"
              runbook: docs/reference/runbook.md#weirclientmisbehaving
      - {alertname: WeirClientMisbehaving, eval_time: 20m}
  - interval: 1m
    input_series:
      - {series: 'weir_overload_state{job="weir", broker="2"}', values: 1x10}
      - {series: 'weir_overload_client_load_ratio{job="weir", broker="2", user="etl", client_id="job"}', values: 0.9x10}
      - {series: 'weir_overload_client_load_ratio{job="weir", broker="2", user="web", client_id="app"}', values: 0.1x10}
      - {series: 'weir_overload_client_slowed{job="weir", broker="2", user="etl", client_id="job"}', values: 1x10}
      - {series: 'weir_overload_client_slowed{job="weir", broker="2", user="web", client_id="app"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: WeirBrokerOverloaded, exp_alerts: []}
      - eval_time: 6m
        alertname: WeirBrokerOverloaded
        exp_alerts:
          - exp_labels: {job: weir, broker: "2", severity: warning}
            exp_annotations:
              summary: Broker 2 is overloaded
              description: >-
                User "etl" with client.id "job" causes 90% of its load.
                Clients that are slowed, or would be in enforce mode: 1.
              runbook: docs/reference/runbook.md#weirbrokeroverloaded
  - name: WeirConfigDrift fires once for a cluster after an hour, and never for a temporary quota
    interval: 1m
    input_series:
      - {series: 'weir_config_drift_values{cluster="a", instance="1", lifetime="permanent"}', values: 2x70 0x20}
      - {series: 'weir_config_drift_values{cluster="a", instance="2", lifetime="permanent"}', values: 2x70 0x20}
      - {series: 'weir_config_drift_values{cluster="b", instance="3", lifetime="permanent"}', values: 0x90}
      - {series: 'weir_config_drift_values{cluster="b", instance="3", lifetime="temporary"}', values: 1x90}
    alert_rule_test:
      - {alertname: WeirConfigDrift, eval_time: 59m}
      - alertname: WeirConfigDrift
        eval_time: 65m
        exp_alerts:
          - exp_labels: {cluster: a, severity: warning}
            exp_annotations:
              summary: Permanent live quotas hide 2 of the values in the config files
              runbook: docs/reference/runbook.md#weirconfigdrift
      - {alertname: WeirConfigDrift, eval_time: 80m}
  - name: Clusters with equal broker ids and rules alert separately
    interval: 1m
    input_series:
      - {series: 'weir_overload_state{cluster="orders", broker="2"}', values: 1x10}
      - {series: 'weir_overload_state{cluster="logs", broker="2"}', values: 0x10}
      - {series: 'weir_overload_client_load_ratio{cluster="orders", broker="2", user="etl", client_id="job"}', values: 0.6x10}
      - {series: 'weir_overload_client_load_ratio{cluster="logs", broker="2", user="web", client_id="app"}', values: 0.9x10}
      - {series: 'weir_overload_client_slowed{cluster="orders", broker="2", user="etl", client_id="job"}', values: 1x10}
      - {series: 'weir_overload_client_slowed{cluster="logs", broker="2", user="web", client_id="app"}', values: 1x10}
      # Each rate is 0.3, and the threshold is 0.5.
      - {series: 'weir_limit_throttled_seconds_total{kafka_cluster="orders", rule="r", mode="enforce"}', values: 0+18x90}
      - {series: 'weir_limit_throttled_seconds_total{kafka_cluster="logs", rule="r", mode="enforce"}', values: 0+18x90}
    alert_rule_test:
      - {eval_time: 80m, alertname: WeirLimitSaturated, exp_alerts: []}
      - eval_time: 6m
        alertname: WeirBrokerOverloaded
        exp_alerts:
          - exp_labels: {cluster: orders, broker: "2", severity: warning}
            exp_annotations:
              summary: Broker 2 is overloaded
              description: >-
                User "etl" with client.id "job" causes 60% of its load.
                Clients that are slowed, or would be in enforce mode: 1.
              runbook: docs/reference/runbook.md#weirbrokeroverloaded
