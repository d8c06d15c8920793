image:
  # Required. No image is published: build the Dockerfile, push it, and name it here.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# They are linked as peers, and so act as one. At most 33, counting the extra one of a rollout.
replicas: 2

# A Secret that you make. It is mounted at /etc/moriio-proxy/keys, and a change to it applies with
# no restart.
keys:
  # By default, the release's full name and "-keys".
  secret: ""
  # The entries of the Secret that hold each key. An empty one leaves that key unset.
  api: api-key
  admin: admin-key
  engine: ""

# The proxy's config file: see docs/configuration.md. A change restarts the replicas, one by one.
config:
  # Required. The pod network, and the nodes' if engines use the host's. It must cover the proxy's
  # own pods.
  allow_instance: []
  log_format: json
  threads: 4
  # Time for the Service to drop a stopping replica, and then for its requests to finish.
  shutdown_delay_secs: 10
  shutdown_timeout_secs: 300
  # Keep it well under the memory limit.
  max_buffered_bytes: 1073741824
  # A list of maps becomes tables:
  # tenant:
  #   - {name: search, key_file: /etc/moriio-proxy/keys/search-key}

resources:
  requests: {cpu: "2", memory: 512Mi}
  limits: {memory: 4Gi}

service:
  type: ClusterIP
  port: 10001
  annotations: {}

networkPolicy:
  enabled: true
  # Who may register, and so be sent prompts. Engines in another namespace need a
  # namespaceSelector, and those on the host's network an ipBlock.
  engines:
    - podSelector:
        matchLabels: {moriio-proxy/engine: "true"}
  # Who may call the API. If empty, anyone.
  clients: []
  # Who may read the metrics port, which needs no key and shows every tenant's series.
  scrapers:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  # Those that your Prometheus's serviceMonitorSelector asks for.
  labels: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []
