{{/* Short enough for a Service's name once "-discovery" is added. */}}
{{- define "moriio-proxy.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "moriio-proxy.secret" -}}
{{- .Values.keys.secret | default (printf "%s-keys" (include "moriio-proxy.name" .)) -}}
{{- end }}

{{- define "moriio-proxy.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "moriio-proxy.labels" -}}
{{ include "moriio-proxy.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Helm holds every number as a float, which toToml writes as 4.0 and toJson as 4. */}}
{{- define "moriio-proxy.settings" -}}
{{- range $key, $value := . }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{- define "moriio-proxy.config" -}}
{{- $config := .Values.config -}}
{{- if not $config.allow_instance -}}
{{- fail "Set config.allow_instance to the networks of the engines and of the proxy's pods, such as {10.0.0.0/8}." -}}
{{- end -}}
{{- range list "host" "port" "service_discovery_port" "vllm_discovery_address" "prometheus_host" "prometheus_port" "peer" -}}
{{- if hasKey $config . -}}
{{- fail (printf "Take out config.%s: the chart sets the addresses to match its Services. Clients call service.port." .) -}}
{{- end -}}
{{- end -}}
{{- range list "api" "admin" "engine_api" -}}
{{- if or (hasKey $config (printf "%s_key" .)) (hasKey $config (printf "%s_key_file" .)) -}}
{{- fail (printf "Take the %s_key out of config: put it in the Secret, and name its entry under keys." .) -}}
{{- end -}}
{{- end -}}
port = 10001
service_discovery_port = 36367
prometheus_port = 29000
peer = ["{{ include "moriio-proxy.name" . }}-peers:36367"]
{{- include "moriio-proxy.settings" (omit $config "tenant" "instance") }}
{{- range $name, $tables := pick $config "tenant" "instance" }}
{{- range $tables }}
{{- if hasKey . "key" }}
{{- fail "Take the tenant's key out of config: put it in the Secret, and set key_file to /etc/moriio-proxy/keys/ENTRY." }}
{{- end }}

[[{{ $name }}]]
{{- include "moriio-proxy.settings" . }}
{{- end }}
{{- end }}
{{- end }}
