apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moriio-proxy
spec:
  maxUnavailable: 1
  # With no engines, no replica is ready, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: moriio-proxy}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: moriio-proxy
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: moriio-proxy}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
    # Whoever may ping may receive prompts. Engines on the host's network need an ipBlock here.
    - from:
        - podSelector:
            matchLabels: {moriio-proxy/engine: "true"}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: moriio-proxy}
      ports:
        - port: discovery
