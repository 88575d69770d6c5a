# Generated from deploy/alerts/weir.yml by `cargo xtask schema`.
# Prometheus alert rules. docs/reference/runbook.md has a section for each alert name.
# Every aggregation keeps the target labels cluster and kafka_cluster, so that no alert combines two Kafka clusters.
groups:
  - name: weir
    rules:
      - alert: WeirDown
        expr: up{job="weir"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not responding to scrapes"
          runbook: docs/reference/runbook.md#weirdown
      - alert: WeirMetricsRestricted
        expr: max by (cluster, kafka_cluster, job) (weir_metrics_restricted) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Scrapes have no token, so the alerts and panels for limits and clients have no data"
          runbook: docs/reference/runbook.md#weirmetricsrestricted
      - alert: WeirBrokerUnreachable
        expr: sum by (cluster, kafka_cluster, instance) (rate(weir_connections_closed_total{reason=~"unreachable|own_login"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot connect or authenticate to a broker"
          runbook: docs/reference/runbook.md#weirbrokerunreachable
      - alert: WeirBrokerSlow
        expr: histogram_quantile(0.9, sum by (cluster, kafka_cluster, le, broker) (rate(weir_broker_latency_seconds_bucket{direction="produce"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Broker {{ $labels.broker }} has a p90 Produce latency above 1 s"
          runbook: docs/reference/runbook.md#weirbrokerslow
      - alert: WeirBrokerOverloaded
        expr: max by (cluster, kafka_cluster, job, broker) (weir_overload_state) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Broker {{ $labels.broker }} is overloaded"
          description: >-
            {{ $broker := printf "cluster=%q, kafka_cluster=%q, job=%q, broker=%q" $labels.cluster $labels.kafka_cluster $labels.job $labels.broker -}}
            {{ with printf "topk(1, sum by (user, client_id) (weir_overload_client_load_ratio{%s}))" $broker | query }}
            {{- with first . }}User {{ printf "%q" .Labels.user }} with client.id {{ printf "%q" .Labels.client_id }} causes {{ humanizePercentage .Value }} of its load.{{ end }}{{ end }}
            {{ with printf "count(max by (user, client_id) (weir_overload_client_slowed{%s}) == 1)" $broker | query }}
            {{- with first . }}Clients that are slowed, or would be in enforce mode: {{ .Value }}.{{ end }}{{ end }}
          runbook: docs/reference/runbook.md#weirbrokeroverloaded
      - alert: WeirDiskFilling
        expr: max by (cluster, kafka_cluster, job, broker, path) (weir_disk_filling) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.path }} on broker {{ $labels.broker }} has less free space than it used in the last hour"
          runbook: docs/reference/runbook.md#weirdiskfilling
      - alert: WeirShortOfCpu
        expr: rate(weir_worker_lag_seconds_sum[5m]) / rate(weir_worker_lag_seconds_count[5m]) > 0.025
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is CPU-saturated: mean worker lag is above 25 ms"
          runbook: docs/reference/runbook.md#weirshortofcpu
      - alert: WeirNearConnectionLimit
        expr: weir_connections / weir_connection_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is above 80% of its connection limit"
          runbook: docs/reference/runbook.md#weirnearconnectionlimit
      - alert: WeirBrokerConnectionLimit
        expr: increase(weir_connections_closed_total{reason="broker_connection_limit"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "a broker is refusing further connections from {{ $labels.instance }}"
          runbook: docs/reference/runbook.md#weirbrokerconnectionlimit
      - alert: WeirDroppedWrites
        expr: increase(weir_connections_closed_total{reason="dropped_writes"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} dropped acks=0 writes"
          runbook: docs/reference/runbook.md#weirdroppedwrites
      - alert: WeirRefusingWrites
        expr: sum by (cluster, kafka_cluster, rule, key) (rate(weir_limit_refused_requests_total{key="producer_byte_rate"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Produce requests are timing out under the limit for {{ $labels.rule }}"
          runbook: docs/reference/runbook.md#weirrefusingwrites
      - alert: WeirLimitSaturated
        expr: sum by (cluster, kafka_cluster, rule, key) (rate(weir_limit_throttled_seconds_total{mode="enforce"}[10m])) > 0.5
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The limit for {{ $labels.rule }} has been throttling for an hour"
          runbook: docs/reference/runbook.md#weirlimitsaturated
      - alert: WeirClientMisbehaving
        expr: max by (cluster, kafka_cluster, kind, user, client_id) (weir_findings{state="uncontained"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "client.id {{ $labels.client_id }} of user {{ $labels.user }} has the finding {{ $labels.kind }}"
          runbook: docs/reference/runbook.md#weirclientmisbehaving
      - alert: WeirUnresolvedLogins
        expr: increase(weir_logins_total{outcome=~"unresolved|refused"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot resolve the principal of some logins"
          runbook: docs/reference/runbook.md#weirunresolvedlogins
      - alert: WeirQuotasSuspended
        expr: max by (cluster, kafka_cluster) (weir_quotas_suspended) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Quota enforcement has been suspended for an hour"
          runbook: docs/reference/runbook.md#weirquotassuspended
      - alert: WeirConfigRefused
        expr: weir_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected its last config file reload"
          runbook: docs/reference/runbook.md#weirconfigrefused
      - alert: WeirConfigDrift
        expr: max by (cluster, kafka_cluster, job) (weir_config_drift_values{lifetime="permanent"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Permanent live quotas hide {{ $value }} of the values in the config files"
          runbook: docs/reference/runbook.md#weirconfigdrift
      - alert: WeirCertificateExpiring
        expr: weir_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The certificate in {{ $labels.setting }} expires within a week"
          runbook: docs/reference/runbook.md#weircertificateexpiring
      - alert: WeirStoreUnreachable
        expr: min by (cluster, kafka_cluster, instance) (weir_fleet_store_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot access the fleet store"
          runbook: docs/reference/runbook.md#weirstoreunreachable
      - alert: WeirFleetConfigDiffers
        expr: max by (cluster, kafka_cluster, job) (weir_fleet_difference_age_seconds{attribute="config"}) > 900
        labels: {severity: warning}
        annotations:
          summary: "The fleet's proxies have different quotas or tenants, and no rollout has progressed for 15 minutes"
          runbook: docs/reference/runbook.md#weirfleetconfigdiffers
      - alert: WeirFleetVersionsDiffer
        expr: max by (cluster, kafka_cluster, job) (weir_fleet_difference_age_seconds{attribute="version"}) > 86400
        labels: {severity: info}
        annotations:
          summary: "The fleet's proxies have different versions, and no upgrade has progressed for a day"
          runbook: docs/reference/runbook.md#weirfleetversionsdiffer
      - alert: WeirUsageNotSaved
        expr: weir_usage_last_save_successful == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot save usage"
          runbook: docs/reference/runbook.md#weirusagenotsaved
