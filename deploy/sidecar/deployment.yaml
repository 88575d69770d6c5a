# An application with weir as a native sidecar that logs in to MSK for it. See docs/how-to/deploy-sidecar.md.
# Apply it with irsa.yaml or pod-identity.yaml.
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
      annotations:
        # Only weir is given the role, so the application has no credentials with which to bypass it.
        eks.amazonaws.com/skip-containers: app
    spec:
      serviceAccountName: orders
      automountServiceAccountToken: false
      # Covers the application's shutdown and then weir's. Without open connections, weir exits immediately.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: weir
          image: weir:0.1.0
          # This makes it a sidecar: it starts before the application, and is stopped after it.
          restartPolicy: Always
          args: [run, --config, /etc/weir/weir.toml, --log-format, json]
          ports:
            - {name: weir-admin, containerPort: 19090}
          # The application is not started until this probe succeeds.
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
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: weir-config, mountPath: /etc/weir, readOnly: true}
            - {name: weir-state, mountPath: /var/lib/weir}
      containers:
        - name: app
          image: orders:latest
          env:
            - {name: KAFKA_BOOTSTRAP_SERVERS, value: "127.0.0.1:19092"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
      volumes:
        - name: weir-config
          configMap: {name: orders-weir}
        - name: weir-state
          emptyDir: {}
