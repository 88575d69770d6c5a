{{- if .Values.podMonitor.enabled }}
{{- $metadata := include "weir.metadata" (list . "proxy" "") | fromYaml }}
{{- with .Values.existingSecret }}
  {{- $data := (lookup "v1" "Secret" $.Release.Namespace .).data }}
  {{- if and $data (not (hasKey $data "metrics-token")) }}
    {{- fail (printf "Prometheus needs a token for the series that name clients; add the key metrics-token, with a random value, to the Secret %s" .) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- toYaml (merge $metadata (dict "labels" .Values.podMonitor.labels)) | nindent 2 }}
spec:
  # The alert rules select job="weir".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "weir.selector" (list . "proxy") | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      interval: {{ .Values.podMonitor.interval | quote }}
      # Target labels, so that the series `up` has them too.
      relabelings:
        # The PrometheusRule selects this release's series by namespace and service.
        - {action: replace, targetLabel: service, replacement: {{ include "weir.name" . | quote }} }
        {{- with .Values.cluster }}
        - {action: replace, targetLabel: {{ $.Values.clusterLabel | default "cluster" }}, replacement: {{ quote . }} }
        {{- end }}
      authorization:
        credentials:
          name: {{ include "weir.secret" . | quote }}
          key: metrics-token
      {{- if .Values.config.admin.tls }}
      scheme: https
      {{- if not .Values.podMonitor.tlsConfig }}
        {{- fail "Prometheus connects to each pod's address, so config.admin.tls needs podMonitor.tlsConfig, with serverName and ca" }}
      {{- end }}
      tlsConfig: {{ toJson .Values.podMonitor.tlsConfig }}
      {{- end }}
{{- end }}
