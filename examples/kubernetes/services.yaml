apiVersion: v1
kind: Service
metadata:
  name: moriio-proxy
spec:
  selector: {app.kubernetes.io/name: moriio-proxy}
  ports:
    - {name: http, port: 10001, targetPort: http}
---
# The engines' proxy_ip.
apiVersion: v1
kind: Service
metadata:
  name: moriio-proxy-discovery
spec:
  # A replica is not ready until it has heard pings.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: moriio-proxy}
  ports:
    - {name: discovery, port: 36367, targetPort: discovery}
---
# Resolves to every replica, for relaying pings.
apiVersion: v1
kind: Service
metadata:
  name: moriio-proxy-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: moriio-proxy}
  ports:
    - {name: discovery, port: 36367, targetPort: discovery}
