# EKS Pod Identity. Associate this account with a role that may assume Orders-Write, with sts:AssumeRole and
# sts:TagSession. Pod Identity changes its session name at each refresh, which brokers reject on
# re-authentication. Assuming the second role gives a fixed session name.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: orders
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-weir
data:
  weir.toml: |
    workers = 1

    [upstream]
    bootstrap = ["b-1.demo.abc123.c2.kafka.us-east-1.amazonaws.com:9098"]

    [upstream.iam]
    region = "us-east-1"
    role_arn = "arn:aws:iam::111122223333:role/Orders-Write"
    session_name = "orders"

    # Exposed for probes and scrapes. The Kafka listeners stay on loopback.
    [admin]
    listen = "0.0.0.0:19090"

    [[quota]]
    user = "arn:aws:sts::111122223333:assumed-role/Orders-Write/orders"
    producer_byte_rate = "5MiB/s"
