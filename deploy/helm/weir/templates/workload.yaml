{{- $staticSettings := omit (include "weir.config" . | fromYaml) "include" "quota" "tenant" "capacity" "mode" "window" -}}
{{- $scheme := ternary "HTTPS" "HTTP" (not (empty .Values.config.admin.tls)) -}}
{{- $delay := .Values.routingDelaySeconds | default 5 | int -}}
{{- $isDeployment := not (empty (include "weir.isDeployment" .)) -}}
{{- $selector := include "weir.selector" (list . "proxy") | fromYaml -}}
{{- $hasReplicaCount := not (kindIs "invalid" .Values.replicaCount) -}}
{{- if and (not $isDeployment) (or $hasReplicaCount .Values.topologySpreadConstraints) -}}
  {{- fail "replicaCount and topologySpreadConstraints do not apply to a DaemonSet, which has one pod on each node; remove them, or set kind=Deployment" -}}
{{- end -}}
apiVersion: apps/v1
kind: {{ ternary "Deployment" "DaemonSet" $isDeployment }}
metadata:
  {{- include "weir.metadata" (list . "proxy" "") | nindent 2 }}
spec:
  {{- if $isDeployment }}
  replicas: {{ ternary .Values.replicaCount 2 $hasReplicaCount | int }}
  {{- end }}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  {{ ternary "strategy" "updateStrategy" $isDeployment }}:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ .Values.maxSurge }}
      maxUnavailable: 0
  # Also gives the pod time to join the fleet and load its quotas.
  minReadySeconds: {{ max 5 $delay }}
  template:
    metadata:
      labels:
        {{- toYaml (merge (dict) $selector .Values.podLabels) | nindent 8 }}
      annotations:
        {{- toYaml (merge (dict "checksum/settings" (toJson $staticSettings | sha256sum)) .Values.podAnnotations) | nindent 8 }}
    spec:
      serviceAccountName: {{ include "weir.name" . }}
      {{- include "weir.podSettings" . | nindent 6 }}
      # Covers the preStop sleep and weir's 25 s drain.
      terminationGracePeriodSeconds: {{ add 30 $delay }}
      hostAliases: {{ toJson .Values.hostAliases }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      {{- if $isDeployment }}
      topologySpreadConstraints:
        {{- $defaults := dict "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway" }}
        {{- $topologies := list (dict "topologyKey" "topology.kubernetes.io/zone") (dict "topologyKey" "kubernetes.io/hostname") }}
        {{- range .Values.topologySpreadConstraints | default $topologies }}
        - {{ toJson (merge (dict "labelSelector" (.labelSelector | default (dict "matchLabels" $selector))) . $defaults) }}
        {{- end }}
      {{- end }}
      containers:
        - name: weir
          {{- include "weir.image" . | nindent 10 }}
          args: [run, --config, /etc/weir/weir.yaml, --log-format, json]
          env:
            - name: WEIR_ADMIN_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ include "weir.secret" . | quote }}
                  key: admin-token
            - name: WEIR_METRICS_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ include "weir.secret" . | quote }}
                  key: metrics-token
                  optional: {{ not .Values.podMonitor.enabled }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: bootstrap
              containerPort: {{ include "weir.parsePort" .Values.config.listen.bootstrap }}
            - name: admin
              containerPort: {{ include "weir.parsePort" .Values.config.admin.listen }}
          # No probe depends on a broker or on the fleet store.
          startupProbe:
            httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }} }
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }} }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }} }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Waits until the nodes route to another pod, so that clients do not reconnect to this one.
            preStop:
              sleep: {seconds: {{ $delay }} }
          resources: {{ toJson .Values.resources }}
          securityContext:
            {{- include "weir.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/weir, readOnly: true}
            - {name: state, mountPath: /var/lib/weir}
            {{- if include "weir.isValkeyBundled" . }}
            - {name: store, mountPath: /etc/weir-store, readOnly: true}
            {{- end }}
            {{- include "weir.secretMounts" .Values.secrets | nindent 12 }}
      volumes:
        - name: config
          configMap: {name: {{ include "weir.name" . }} }
        - name: state
          emptyDir: {}
        {{- if include "weir.isValkeyBundled" . }}
        - name: store
          secret:
            secretName: {{ include "weir.secret" . | quote }}
            items: [{key: valkey-password, path: password}]
        {{- end }}
        {{- include "weir.secretVolumes" .Values.secrets | nindent 8 }}
