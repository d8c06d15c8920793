apiVersion: v1
kind: Service
metadata:
  name: {{ include "moriio-proxy.name" . }}
  labels: {{- include "moriio-proxy.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "moriio-proxy.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# The engines' proxy_ip, and where their pods drain and resume themselves.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "moriio-proxy.name" . }}-discovery
  labels: {{- include "moriio-proxy.labels" . | nindent 4 }}
spec:
  # A replica is not ready until it has heard pings, nor while the last engine of a role is drained.
  publishNotReadyAddresses: true
  selector: {{- include "moriio-proxy.selector" . | nindent 4 }}
  ports:
    - {name: discovery, port: 36367, targetPort: discovery}
    - {name: http, port: 10001, targetPort: http}
---
# Resolves to every replica, for its peers and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "moriio-proxy.name" . }}-peers
  labels:
    {{- include "moriio-proxy.labels" . | nindent 4 }}
    app.kubernetes.io/component: peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "moriio-proxy.selector" . | nindent 4 }}
  ports:
    - {name: discovery, port: 36367, targetPort: discovery}
    - {name: metrics, port: 29000, targetPort: metrics}
