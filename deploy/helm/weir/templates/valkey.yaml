{{- if include "weir.isValkeyBundled" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "weir.metadata" (list . "store" "-valkey") | nindent 2 }}
spec:
  # Proxies keep their shares and their quotas while Valkey restarts.
  replicas: 1
  serviceName: {{ include "weir.name" . }}-valkey
  selector:
    matchLabels:
      {{- include "weir.selector" (list . "store") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "weir.selector" (list . "store") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.valkey.nodeSelector }}
      tolerations: {{ toJson .Values.valkey.tolerations }}
      {{- with .Values.valkey.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      {{- with .Values.valkey.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      securityContext:
        {{- include "weir.podSecurity" 999 | nindent 8 }}
      containers:
        - name: valkey
          image: {{ .Values.valkey.image | quote }}
          command: [valkey-server]
          args: [--dir, /data, --appendonly, "yes", --maxmemory-policy, noeviction, --requirepass, $(PASSWORD)]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef:
                  name: {{ include "weir.secret" . | quote }}
                  key: valkey-password
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources: {{ toJson .Values.valkey.resources }}
          securityContext:
            {{- include "weir.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.valkey.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.valkey.storageSize | quote }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "weir.metadata" (list . "store" "-valkey") | nindent 2 }}
spec:
  selector:
    {{- include "weir.selector" (list . "store") | nindent 4 }}
  ports:
    - {name: valkey, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "weir.metadata" (list . "store" "-valkey") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "weir.selector" (list . "store") | nindent 6 }}
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "weir.selector" (list . "proxy") | nindent 14 }}
      ports:
        - port: valkey
{{- end }}
