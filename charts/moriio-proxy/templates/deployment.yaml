{{- $config := .Values.config }}
{{- $scheme := hasKey $config "tls_cert" | ternary "HTTPS" "HTTP" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "moriio-proxy.name" . }}
  labels: {{- include "moriio-proxy.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  # Two ping periods, so that a new replica knows the whole fleet before an old one goes.
  minReadySeconds: 6
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "moriio-proxy.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "moriio-proxy.labels" . | nindent 8 }}
      annotations:
        # The proxy reads its config file again only at SIGHUP, which Kubernetes never sends.
        checksum/config: {{ include "moriio-proxy.config" . | sha256sum }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ addf $config.shutdown_delay_secs (dig "shutdown_timeout_secs" 120 $config) 10 | ceil | int }}
      # Service variables would start with MORIIO_PROXY_, as settings do.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "moriio-proxy.selector" . | nindent 14 }}
      containers:
        - name: proxy
          image: "{{ required "Set image.repository to where you pushed the image." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # As variables, the keys also serve `kubectl exec ... moriio-proxy status`.
          env:
            - {name: MORIIO_PROXY_CONFIG, value: /etc/moriio-proxy/config/config.toml}
            - {name: MORIIO_PROXY_STATE_DIR, value: /var/lib/moriio-proxy}
            {{- range $name, $entry := dict "API" .Values.keys.api "ADMIN" .Values.keys.admin "ENGINE_API" .Values.keys.engine }}
            {{- if $entry }}
            - {name: MORIIO_PROXY_{{ $name }}_KEY_FILE, value: /etc/moriio-proxy/keys/{{ $entry }}}
            {{- end }}
            {{- end }}
          ports:
            - {name: http, containerPort: 10001}
            - {name: discovery, containerPort: 36367}
            - {name: metrics, containerPort: 29000}
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # As folders, since Kubernetes never updates a file that is mounted with subPath.
          volumeMounts:
            - {name: config, mountPath: /etc/moriio-proxy/config}
            - {name: keys, mountPath: /etc/moriio-proxy/keys}
            - {name: state, mountPath: /var/lib/moriio-proxy}
      volumes:
        # It outlasts a container. A new pod is told by the other replicas.
        - {name: state, emptyDir: {}}
        - name: config
          configMap: {name: {{ include "moriio-proxy.name" . }}}
        - name: keys
          secret:
            secretName: {{ include "moriio-proxy.secret" . }}
            optional: {{ not (or .Values.keys.api .Values.keys.admin .Values.keys.engine) }}
