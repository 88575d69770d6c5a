# One Kafka broker behind weir. See docs/how-to/deploy-compose.md.
#
#   docker compose up                                       Kafka and weir
#   docker compose --profile demo --profile monitoring up   with traffic, Prometheus and Grafana
#
# Clients bootstrap at 127.0.0.1:19092 on the host, and at weir:19092 in other containers.
name: weir

services:
  # The broker is on an internal network and publishes no port, so clients cannot bypass the proxy.
  kafka:
    image: &kafka ${KAFKA_IMAGE:-apache/kafka:4.4.0}
    networks: [brokers]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      # Bounds the disk usage of the demo traffic.
      KAFKA_LOG_RETENTION_BYTES: 268435456
      KAFKA_LOG_SEGMENT_BYTES: 67108864
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:9092"]
      interval: 10s
      timeout: 20s
      start_period: 30s

  weir:
    image: ${WEIR_IMAGE:-weir:local}
    pull_policy: never
    build:
      context: .
      dockerfile: deploy/Dockerfile
    networks: [brokers, default]
    depends_on:
      kafka:
        condition: service_healthy
    environment:
      # The console requires this token. The admin port is published only on the host's loopback interface.
      WEIR_ADMIN_TOKEN: ${WEIR_ADMIN_TOKEN:-local-demo}
      # Valid only for /metrics.
      WEIR_METRICS_TOKEN: &metrics-token ${WEIR_METRICS_TOKEN:-local-metrics}
    ports:
      - 127.0.0.1:19090:19090
      # These map to the listen.mapped ports, which advertise 127.0.0.1.
      - 127.0.0.1:19092:29092
      - 127.0.0.1:19100-19106:29100-29106
    volumes:
      # Mount the directory: a file mount keeps the old inode after an editor replaces the file.
      - ./deploy/compose/weir:/etc/weir:ro
      - weir-state:/var/lib/weir
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    # weir drains in-flight requests for up to 25 s.
    stop_grace_period: 30s

  # Attempts to produce 3 MiB/s against a quota of 1 MiB/s.
  noisy:
    <<: &demo
      image: *kafka
      profiles: [demo]
      depends_on: [weir]
      restart: on-failure
    entrypoint: /opt/kafka/bin/kafka-producer-perf-test.sh
    command: >-
      --topic demo --record-size 1024 --throughput 3072 --num-records 1000000000
      --bootstrap-server weir:19092 --command-property client.id=noisy

  quiet:
    <<: *demo
    entrypoint: /opt/kafka/bin/kafka-producer-perf-test.sh
    command: >-
      --topic demo --record-size 1024 --throughput 200 --num-records 1000000000
      --bootstrap-server weir:19092 --command-property client.id=quiet

  reader:
    <<: *demo
    entrypoint: /opt/kafka/bin/kafka-consumer-perf-test.sh
    command: >-
      --topic demo --num-records 1000000000 --timeout 3600000
      --bootstrap-server weir:19092 --command-property client.id=reader

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.17.0}
    profiles: [monitoring]
    ports: [127.0.0.1:9090:9090]
    configs:
      - {source: metrics-token, target: /etc/prometheus/metrics-token}
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts:/etc/prometheus/rules:ro

  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:13.3.2}
    profiles: [monitoring]
    ports: [127.0.0.1:3000:3000]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/weir.json
    volumes:
      - ./deploy/compose/grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/grafana:/etc/dashboards:ro

configs:
  metrics-token:
    content: *metrics-token

networks:
  brokers:
    internal: true

volumes:
  weir-state:
