apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weir.metadata" (list . "proxy" "") | nindent 2 }}
data:
  {{- include "weir.configFiles" . | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "weir.metadata" (list . "proxy" "") | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
{{- if not .Values.existingSecret }}
{{- $existingData := (lookup "v1" "Secret" .Release.Namespace (include "weir.name" .)).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "weir.metadata" (list . "proxy" "") | nindent 2 }}
data:
  {{- range list "admin-token" "metrics-token" "valkey-password" }}
  {{ . }}: {{ get $existingData . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
