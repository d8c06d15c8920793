apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "moriio-proxy.name" . }}
  labels: {{- include "moriio-proxy.labels" . | nindent 4 }}
data:
  config.toml: |
    {{- include "moriio-proxy.config" . | nindent 4 }}
