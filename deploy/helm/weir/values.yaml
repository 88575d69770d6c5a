# docs/how-to/deploy-kubernetes.md has examples. Helm rejects a key that is not in this file.
# After adding a key, run `cargo xtask schema`.

# weir's config file, as docs/reference/configuration.md describes it. Only upstream.bootstrap is required.
# Quotas, tenants, capacity, mode and window are reloaded in place. Any other change replaces the pods.
config:
  workers: 4
  upstream:
    bootstrap: []
  listen:
    bootstrap: 0.0.0.0:19092
    # advertised_host is the Service's name, unless it is set here. With sni or transparent, the Service has one port.
  admin:
    listen: 0.0.0.0:19090
    # With tls.cert_file and tls.key_file, from a Secret under secrets, the probes and the PodMonitor use HTTPS.

# More quotas and tenants, by file name, such as one file for each team. They are reloaded in place. A value is the
# text of a .toml, .yaml or .yml file, as from --set-file, or for YAML a map with the keys quota and tenant.
quotaFiles: {}

# Before each install and upgrade, a Job runs `weir check --offline` on the config and quotaFiles. If weir rejects
# them, Helm stops and changes nothing.
configCheck:
  enabled: true

# DaemonSet: each client connects to the proxy on its own node. Deployment: each client connects to any replica.
kind: DaemonSet

# The name of the Kafka cluster, which the PodMonitor adds to every series as a label. If empty, no label is added.
cluster: ""
# That label. Use kafka_cluster if Prometheus has an external label named cluster.
clusterLabel: cluster

image:
  # Build deploy/Dockerfile, and push the image to a registry that the cluster can pull from.
  repository: weir
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

service:
  # Or LoadBalancer, for clients outside the cluster. See config.listen.sni.
  type: ClusterIP
  annotations: {}
  loadBalancerSourceRanges: []
  # Local preserves client source addresses, because nodes do not forward connections.
  externalTrafficPolicy: Local
  # ClientIP or None. The default is ClientIP for a Deployment's ClusterIP Service, so that a client reconnects to the
  # same replica, and None otherwise.
  sessionAffinity: null

# The Service NAME-console, for the admin port: the console and the HTTP API.
consoleService:
  enabled: true
  annotations: {}

# Secrets to mount, each at /etc/weir-secrets/NAME: certificates, and passwords for password_file.
secrets: []

# A Secret with the keys admin-token, metrics-token (valid only for /metrics) and, for the bundled Valkey,
# valkey-password. If empty, the chart generates one and keeps it across upgrades. Set it if the chart is rendered
# without cluster access, as in Argo CD.
existingSecret: ""

# The fleet store: it shares each limit among all proxies, and stores live quotas and usage.
# It is a single server, and is not deployed if config.fleet.url is set. That URL may name a cluster, Sentinels (with
# config.fleet.sentinel_primary) or ElastiCache (with config.fleet.iam_cache_arn, for an IAM login).
valkey:
  enabled: true
  image: valkey/valkey:9.2
  storageSize: 2Gi
  # If empty, the cluster's default storage class is used.
  storageClassName: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Must be true to run without a fleet store. Each proxy then allows every limit in full, and rejects live changes.
limitsArePerNode: false

serviceAccount:
  # For example eks.amazonaws.com/role-arn, for config.upstream.login and config.fleet.iam_cache_arn.
  annotations: {}

podMonitor:
  enabled: false
  interval: 15s
  labels: {}
  # Required with config.admin.tls, as in {serverName: weir.example.com, ca: {secret: {name: weir-tls, key: ca.crt}}}.
  tlsConfig: {}

# weir's alerts, restricted to this release's series. It requires podMonitor.enabled.
prometheusRule:
  enabled: false
  # Labels of the object, for Prometheus's ruleSelector.
  labels: {}
  # Labels to add to every alert, for routing.
  alertLabels: {}
  # Names of alerts to omit, such as WeirLimitSaturated.
  disabledAlerts: []

# The kernel's socket buffers count towards the memory limit, so weir sizes them by it: see docs/reference/guarantees.md.
# There is no CPU limit, because CPU throttling would delay every client on the node.
resources:
  requests: {cpu: 100m, memory: 64Mi}
  limits: {memory: 1Gi}

# Pods on a node with no weir cannot reach Kafka, so the DaemonSet tolerates every taint.
# A Deployment omits this toleration, which would keep its pods on cordoned and failed nodes.
tolerations:
  - operator: Exists
nodeSelector: {}
affinity: {}
priorityClassName: ""

# The next three keys require kind: Deployment. The default is 2 replicas.
replicaCount: null
# By default, replicas prefer different zones and nodes. A constraint with no labelSelector selects this release.
topologySpreadConstraints: []
# By default, a Deployment has a budget with maxUnavailable: 1. Set at most one of the two counts or percentages.
podDisruptionBudget:
  enabled: null
  minAvailable: null
  maxUnavailable: null

# How many pods are replaced at once. Each new pod is ready before the old one is terminated.
maxSurge: 10%
# Time for routing to switch from an old pod to a new one. A cloud load balancer may need minutes.
routingDelaySeconds: 5

env: []
podAnnotations: {}
podLabels: {}
# The brokers' real addresses, if DNS resolves their names to weir.
hostAliases: []
clusterDomain: cluster.local
