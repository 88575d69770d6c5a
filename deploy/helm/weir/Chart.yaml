apiVersion: v2
name: weir
description: A throttling proxy for Apache Kafka and Amazon MSK
type: application
version: 0.1.0
appVersion: 0.1.0
# Required for the preStop sleep action. The image has no shell.
kubeVersion: ">=1.30.0-0"
