# IAM roles for service accounts. The role trusts this account through the cluster's OIDC provider.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: orders
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/Orders-Write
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
    session_name = "orders"

    # Exposed for probes and scrapes. The Kafka listeners stay on loopback.
    [admin]
    listen = "0.0.0.0:19090"

    [[quota]]
    user = "arn:aws:sts::111122223333:assumed-role/Orders-Write/orders"
    producer_byte_rate = "5MiB/s"
