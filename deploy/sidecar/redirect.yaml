# An application that keeps its brokers' names and its own login, with its connections redirected to weir.
# An init container needs NET_ADMIN, so its namespace cannot enforce restricted or baseline pod security.
# See docs/how-to/deploy-sidecar.md, and create the Secret orders-weir-tls first.
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-weir
data:
  weir.yaml: |
    workers: 1
    upstream:
      # Must equal the application's bootstrap servers.
      bootstrap: [b-1.demo.abc123.c2.kafka.us-east-1.amazonaws.com:9098]
      tls: {}
    listen:
      transparent: true
      tls:
        cert_file: /etc/weir-tls/tls.crt
        key_file: /etc/weir-tls/tls.key
    # Exposed for probes and scrapes. The Kafka listener stays on loopback.
    admin:
      listen: 0.0.0.0:19090
    quota:
      - user: <default>
        producer_byte_rate: 5MiB/s
  redirect.nft: |
    # Create and delete the table first, so that the script is idempotent.
    table inet weir
    delete table inet weir

    table inet weir {
      chain output {
        type nat hook output priority -100
        # Exempt weir's connections to the brokers.
        meta skuid 19092 return
        # Redirect every MSK port, so that none bypasses weir. Add "ip daddr" with the brokers' subnets if the
        # application uses these ports elsewhere.
        tcp dport { 9092, 9094, 9096, 9098, 9194, 9196, 9198, 14001-14100, 20092, 20094, 20096, 20098 } redirect to :19092
      }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  selector:
    matchLabels:
      app: orders
  template:
    metadata:
      labels:
        app: orders
    spec:
      terminationGracePeriodSeconds: 60
      securityContext:
        fsGroup: 19092
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: redirect
          image: weir-redirect:0.1.0
          args: [--file, /etc/weir/redirect.nft]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
          volumeMounts:
            - {name: weir-config, mountPath: /etc/weir, readOnly: true}
        - name: weir
          image: weir:0.1.0
          restartPolicy: Always
          args: [run, --config, /etc/weir/weir.yaml, --log-format, json]
          ports:
            - {name: weir-admin, containerPort: 19090}
          startupProbe:
            httpGet: {path: /readyz, port: weir-admin}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: weir-admin}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 20m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext:
            # Every process with this user id bypasses weir, so avoid 65532, which many images use.
            runAsUser: 19092
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: weir-config, mountPath: /etc/weir, readOnly: true}
            - {name: weir-tls, mountPath: /etc/weir-tls, readOnly: true}
            - {name: weir-state, mountPath: /var/lib/weir}
      containers:
        - name: app
          image: orders:latest
          securityContext:
            allowPrivilegeEscalation: false
            # Without SETUID and NET_ADMIN, it can neither become weir's user nor change the rules.
            capabilities:
              drop: [ALL]
      volumes:
        - name: weir-config
          configMap: {name: orders-weir}
        - name: weir-tls
          secret: {secretName: orders-weir-tls}
        - name: weir-state
          emptyDir: {}
