{{- /*
The schema validates single values. This hook runs weir's own validation, which also covers conflicts between values and
the text of quotaFiles. Without it, running proxies would reject a bad reload only in their logs, and new pods would crash.
*/}}
{{- if (.Values.configCheck).enabled }}
{{- /* An offline check reads a Secret only through config.include. Other Secrets need not exist before the install. */}}
{{- $secrets := ternary list .Values.secrets (empty (.Values.config).include) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weir.metadata" (list . "check" "-check") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  {{- include "weir.configFiles" . | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "weir.metadata" (list . "check" "-check") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # Below Helm's default timeout of 5 minutes.
  activeDeadlineSeconds: 240
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      # A service mesh's sidecar would keep the Job from completing.
      labels:
        {{- $labels := include "weir.selector" (list . "check") | fromYaml }}
        {{- toYaml (merge $labels (dict "sidecar.istio.io/inject" "false") .Values.podLabels) | nindent 8 }}
      annotations:
        {{- toYaml (merge (dict "linkerd.io/inject" "disabled") .Values.podAnnotations) | nindent 8 }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      {{- include "weir.podSettings" . | nindent 6 }}
      {{- with (.Values.affinity).nodeAffinity }}
      affinity: {nodeAffinity: {{ toJson . }} }
      {{- end }}
      containers:
        - name: check
          {{- include "weir.image" . | nindent 10 }}
          args: [check, --config, /etc/weir/weir.yaml, --offline]
          env: {{ toJson .Values.env }}
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "weir.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/weir, readOnly: true}
            {{- include "weir.secretMounts" $secrets | nindent 12 }}
      volumes:
        - name: config
          configMap: {name: {{ include "weir.name" . }}-check}
        {{- include "weir.secretVolumes" $secrets | nindent 8 }}
{{- end }}
