{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "moriio-proxy.name" . }}
  labels:
    {{- include "moriio-proxy.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # The alert rules look for job="moriio-proxy".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "moriio-proxy.selector" . | nindent 6 }}
      app.kubernetes.io/component: peers
  endpoints:
    - {port: metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
