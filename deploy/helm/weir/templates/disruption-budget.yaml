{{- $budget := .Values.podDisruptionBudget | default dict }}
{{- $counts := dict }}
{{- range $key, $value := omit $budget "enabled" }}
  {{- if not (kindIs "invalid" $value) }}
    {{- $_ := set $counts $key $value }}
  {{- end }}
{{- end }}
{{- if eq (toString $budget.enabled) "false" }}
{{- else if include "weir.isDeployment" . }}
{{- if gt (len $counts) 1 }}
  {{- fail "podDisruptionBudget.minAvailable and podDisruptionBudget.maxUnavailable are mutually exclusive; remove one" }}
{{- end }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "weir.metadata" (list . "proxy" "") | nindent 2 }}
spec:
  {{- toYaml ($counts | default (dict "maxUnavailable" 1)) | nindent 2 }}
  # A pod that is not ready serves no client, so it must not block a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "weir.selector" (list . "proxy") | nindent 6 }}
{{- else if or $budget.enabled $counts }}
  {{- fail "podDisruptionBudget does not apply to a DaemonSet, whose pods a node drain does not evict; remove it, or set kind=Deployment" }}
{{- end }}
