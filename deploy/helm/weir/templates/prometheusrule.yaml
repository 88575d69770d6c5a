{{- if (.Values.prometheusRule).enabled }}
{{- if not .Values.podMonitor.enabled }}
  {{- fail "prometheusRule selects series by the labels that the PodMonitor adds; set podMonitor.enabled=true" }}
{{- end }}
{{- $options := .Values.prometheusRule }}
{{- $metadata := include "weir.metadata" (list . "proxy" "") | fromYaml }}

{{- /* Adds this release's labels to every series selector, so that two releases never report each other's series. */}}
{{- $matchers := printf "namespace='%s', service='%s'" .Release.Namespace $metadata.name }}
{{- $text := regexReplaceAll `\b(up|weir_\w+)\{` (.Files.Get "files/alerts.yml") (printf "${1}{%s, " $matchers) }}
{{- $text = regexReplaceAll `\b(weir_\w+)([^\w{])` $text (printf "${1}{%s}${2}" $matchers) }}
{{- $groups := (fromYaml $text).groups }}

{{- $unknownAlerts := $options.disabledAlerts | default list }}
{{- range $group := $groups }}
  {{- $rules := list }}
  {{- range $group.rules }}
    {{- if has .alert $unknownAlerts }}
      {{- $unknownAlerts = without $unknownAlerts .alert }}
    {{- else }}
      {{- $labels := merge (dict "namespace" $.Release.Namespace "service" $metadata.name) ($options.alertLabels | default dict) .labels }}
      {{- $rules = append $rules (set . "labels" $labels) }}
    {{- end }}
  {{- end }}
  {{- $_ := set $group "rules" $rules }}
{{- end }}
{{- with $unknownAlerts }}
  {{- fail (printf "prometheusRule.disabledAlerts has names that are not in files/alerts.yml: %s" (join ", " .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- toYaml (merge $metadata (dict "labels" ($options.labels | default dict))) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
