{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "moriio-proxy.name" . }}
  labels: {{- include "moriio-proxy.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "moriio-proxy.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
      {{- with .Values.networkPolicy.clients }}
      # Engines' pods call it too, to drain and resume themselves.
      from: {{- concat . $.Values.networkPolicy.engines | toYaml | nindent 8 }}
      {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - ports:
        - port: metrics
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    # Pings have no authentication, and whoever may ping may receive prompts.
    - ports:
        - port: discovery
      from:
        - podSelector:
            matchLabels: {{- include "moriio-proxy.selector" . | nindent 14 }}
        {{- with .Values.networkPolicy.engines }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
