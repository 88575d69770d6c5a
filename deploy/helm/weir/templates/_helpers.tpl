{{/* Truncated, so that a StatefulSet name with a suffix stays within the length limit. */}}
{{- define "weir.name" -}}
{{- ternary .Release.Name (printf "%s-weir" .Release.Name) (contains "weir" .Release.Name) | trunc 45 | trimSuffix "-" -}}
{{- end }}

{{/* Arguments: the root context and a component name. */}}
{{- define "weir.selector" -}}
app.kubernetes.io/name: weir
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Arguments: the root context, a component name and a name suffix. */}}
{{- define "weir.metadata" -}}
{{- $root := first . -}}
name: {{ include "weir.name" $root }}{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "weir.selector" (initial .) | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* "true" or empty. Keys added after the first release are absent with --reuse-values, here and in the templates. */}}
{{- define "weir.isDeployment" -}}
{{- if eq (toString .Values.kind) "Deployment" }}true{{ end -}}
{{- end }}

{{- define "weir.image" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The pod settings that the proxies and the config check have in common. */}}
{{- define "weir.podSettings" -}}
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
{{- if include "weir.isDeployment" . }}
tolerations: {{ toJson (without (.Values.tolerations | default list) (dict "operator" "Exists")) }}
{{- else }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}
securityContext:
  {{- include "weir.podSecurity" 65532 | nindent 2 }}
{{- end }}

{{- define "weir.secret" -}}
{{- .Values.existingSecret | default (include "weir.name" .) -}}
{{- end }}

{{- define "weir.isValkeyBundled" -}}
{{- if and .Values.valkey.enabled (not (.Values.config.fleet).url) }}true{{ end -}}
{{- end }}

{{- define "weir.parsePort" -}}
{{- splitList ":" . | last -}}
{{- end }}

{{/* The Service's bootstrap port. Argument: config.listen. */}}
{{- define "weir.servicePort" -}}
{{- (.sni).advertised_port | default (include "weir.parsePort" .bootstrap) | int -}}
{{- end }}

{{- define "weir.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{/* Argument: a user id. */}}
{{- define "weir.podSecurity" -}}
runAsNonRoot: true
runAsUser: {{ . }}
runAsGroup: {{ . }}
fsGroup: {{ . }}
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* .Values.config, validated and completed with the advertised host and the fleet store. */}}
{{- define "weir.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- $domain := printf "%s.svc.%s" .Release.Namespace .Values.clusterDomain -}}
{{- if not $config.upstream.bootstrap -}}
  {{- fail "config.upstream.bootstrap is required, as in --set 'config.upstream.bootstrap={kafka:9092}'" -}}
{{- end -}}
{{- range list $config.listen.bootstrap $config.admin.listen -}}
  {{- if not (or (hasPrefix "0.0.0.0:" .) (hasPrefix "[::]:" .)) -}}
    {{- fail (printf "clients and probes connect to the pod's address, so listen on 0.0.0.0 or [::], not %s" .) -}}
  {{- end -}}
{{- end -}}
{{- if not (or $config.listen.advertised_host $config.listen.sni $config.listen.transparent) -}}
  {{- if eq (toString (.Values.service).type) "LoadBalancer" -}}
    {{- fail "clients outside the cluster cannot connect to the Service's name; set config.listen.sni.advertised_host, or config.listen.advertised_host" -}}
  {{- end -}}
  {{- $_ := set $config.listen "advertised_host" (printf "%s.%s" (include "weir.name" .) $domain) -}}
{{- end -}}
{{- if and (or $config.listen.sni $config.listen.transparent) (not $config.listen.tls) -}}
  {{- fail "routing by host name needs config.listen.tls, since the name is in the TLS handshake" -}}
{{- end -}}
{{- if regexMatch ":[^/]*@" (($config.fleet).url | default "") -}}
  {{- fail "config.fleet.url has a password, which a ConfigMap would expose; list its Secret under secrets, and set config.fleet.password_file" -}}
{{- end -}}
{{- if and (or ($config.fleet).sentinel_primary ($config.fleet).iam_cache_arn) (not ($config.fleet).url) -}}
  {{- fail "config.fleet.sentinel_primary and config.fleet.iam_cache_arn describe an external store; set config.fleet.url" -}}
{{- end -}}
{{- if include "weir.isValkeyBundled" . -}}
  {{- $url := printf "redis://%s-valkey.%s:6379" (include "weir.name" .) $domain -}}
  {{- $_ := set $config "fleet" (merge (dict "url" $url "password_file" "/etc/weir-store/password") ($config.fleet | default dict)) -}}
{{- else if not ($config.fleet).url -}}
  {{- if not .Values.limitsArePerNode -}}
    {{- fail "without a fleet store, every proxy allows each limit in full and live changes are rejected; leave valkey.enabled on, set config.fleet.url, or accept that with limitsArePerNode=true" -}}
  {{- end -}}
  {{- $_ := set (unset $config "fleet") "live_changes" false -}}
{{- end -}}
{{- /* A null value removes a file, and weir rejects a pattern that matches none. */ -}}
{{- if without (values (.Values.quotaFiles | default dict)) nil -}}
  {{- $_ := set $config "include" (append ($config.include | default list) "quotas.*") -}}
{{- end -}}
{{- toYaml $config -}}
{{- end }}

{{/* The ConfigMap's data. All files are in one volume, so the kubelet replaces them atomically. */}}
{{- define "weir.configFiles" -}}
{{- $files := dict "weir.yaml" (printf "%s\n" (include "weir.config" .)) -}}
{{- range $name, $content := .Values.quotaFiles -}}
  {{- if kindIs "map" $content -}}
    {{- $_ := set $files (printf "quotas.%s" $name) (printf "%s\n" (toYaml $content)) -}}
  {{- else if kindIs "string" $content -}}
    {{- $_ := set $files (printf "quotas.%s" $name) $content -}}
  {{- end -}}
{{- end -}}
{{- $size := len (join "" (values $files)) -}}
{{- if gt $size 1048576 -}}
  {{- fail (printf "config and quotaFiles total %d bytes, and a ConfigMap holds at most 1048576; use patterns in place of rules for single clients" $size) -}}
{{- end -}}
{{- toYaml $files -}}
{{- end }}

{{/* These two take a list of Secret names. */}}
{{- define "weir.secretMounts" -}}
{{- range $index, $name := . }}
- {name: secret-{{ $index }}, mountPath: {{ printf "/etc/weir-secrets/%s" $name | quote }}, readOnly: true}
{{- end }}
{{- end }}

{{- define "weir.secretVolumes" -}}
{{- range $index, $name := . }}
- {name: secret-{{ $index }}, secret: {secretName: {{ $name | quote }} } }
{{- end }}
{{- end }}
