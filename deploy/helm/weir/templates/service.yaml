{{- $listen := .Values.config.listen -}}
{{- $service := .Values.service | default dict -}}
{{- $isLoadBalancer := eq (toString $service.type) "LoadBalancer" -}}
{{- $bootstrap := include "weir.parsePort" $listen.bootstrap | atoi -}}
{{- $ports := list -}}
{{- with $listen.broker_ports | default (ternary "19100-19196" "" (not (or $listen.sni $listen.transparent))) -}}
  {{- $range := toString . | nospace | splitList "-" -}}
  {{- $ports = untilStep (first $range | atoi) (last $range | atoi | add1 | int) 1 -}}
{{- end -}}
{{- range $listen.broker_port_overrides -}}
  {{- $ports = append $ports (int .) -}}
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "weir.metadata" (list . "proxy" "") | nindent 2 }}
  annotations: {{ toJson ($service.annotations | default dict) }}
spec:
  type: {{ $service.type | default "ClusterIP" }}
  {{- if include "weir.isDeployment" . }}
  # Every replica serves every broker at the same port or host name, so any replica can accept any connection.
  internalTrafficPolicy: Cluster
  # Some cloud load balancers reject ClientIP.
  sessionAffinity: {{ $service.sessionAffinity | default (ternary "None" "ClientIP" $isLoadBalancer) }}
  {{- else }}
  # Each client reaches the proxy on its own node.
  internalTrafficPolicy: Local
  sessionAffinity: {{ $service.sessionAffinity | default "None" }}
  {{- end }}
  {{- if $isLoadBalancer }}
  externalTrafficPolicy: {{ $service.externalTrafficPolicy | default "Local" }}
  loadBalancerSourceRanges: {{ toJson $service.loadBalancerSourceRanges }}
  {{- end }}
  selector:
    {{- include "weir.selector" (list . "proxy") | nindent 4 }}
  ports:
    - {name: bootstrap, port: {{ include "weir.servicePort" $listen }}, targetPort: {{ $bootstrap }} }
    {{- range without (uniq $ports) $bootstrap }}
    - {name: broker-{{ . }}, port: {{ . }} }
    {{- end }}
{{- if (.Values.consoleService).enabled }}
---
# Separate from the clients' Service, so that a load balancer for Kafka never exposes the admin port.
apiVersion: v1
kind: Service
metadata:
  {{- include "weir.metadata" (list . "console" "-console") | nindent 2 }}
  annotations: {{ toJson (.Values.consoleService.annotations | default dict) }}
spec:
  selector:
    {{- include "weir.selector" (list . "proxy") | nindent 4 }}
  ports:
    - name: admin
      port: {{ include "weir.parsePort" .Values.config.admin.listen }}
      targetPort: admin
      appProtocol: {{ ternary "http" "https" (empty .Values.config.admin.tls) }}
{{- end }}
