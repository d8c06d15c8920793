apiVersion: apps/v1
kind: Deployment
metadata:
  name: moriio-proxy
spec:
  replicas: 2
  # Two ping periods, so that a new replica knows the whole fleet before an old one goes.
  minReadySeconds: 6
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: moriio-proxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moriio-proxy}
    spec:
      terminationGracePeriodSeconds: 320
      # Service variables would start with MORIIO_PROXY_, as settings do.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: moriio-proxy}
      containers:
        - name: proxy
          image: moriio-proxy
          args: [--config, /etc/moriio-proxy/config.toml, --threads, "4"]
          ports:
            - {name: http, containerPort: 10001}
            - {name: discovery, containerPort: 36367}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: "2", memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/moriio-proxy}
      volumes:
        - name: config
          configMap: {name: moriio-proxy}
