apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "moriio-proxy.name" . }}
  labels: {{- include "moriio-proxy.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  # With no engines, no replica is ready, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "moriio-proxy.selector" . | nindent 6 }}
