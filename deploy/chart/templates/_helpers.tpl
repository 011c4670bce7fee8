{{- define "tokensieve.labels" -}}
app.kubernetes.io/name: tokensieve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tokensieve.confinement" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The engine listens on loopback, where the kubelet's HTTP probes cannot reach it. */}}
{{- define "tokensieve.engineCheck" -}}
exec:
  command: [python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
periodSeconds: 10
timeoutSeconds: 10
{{- end }}

{{/* The proxy's settings as variables. */}}
{{- define "tokensieve.settings" -}}
{{- $proxy := .Values.proxy }}
{{- /* YAML reads a bare `off` as false. */}}
{{- $store := regexReplaceAll "^false$" (toString .Values.store) "off" }}
{{- if and (gt (int .Values.replicas) 1) (eq $store "memory") (not $proxy.secretHasStore) }}
{{- fail "With more than one replica, a stored response must be found by all of them. Set store to a redis:// URL, or to \"off\"." }}
{{- end }}
{{- $fixed := dict "host" "0.0.0.0" "port" 8080 "upstream" "http://127.0.0.1:8000" "store" $store "drain-delay" $proxy.drainDelay "grace-period" $proxy.gracePeriod }}
{{- if $proxy.formatFile }}
{{- $_ := set $fixed "format" "/etc/tokensieve/format.toml" }}
{{- end }}
{{- range $name, $_ := $proxy.settings }}
{{- if hasKey $fixed ($name | lower | replace "_" "-") }}
{{- fail (printf "proxy.settings cannot set %s: the chart does. See its values.yaml." $name) }}
{{- end }}
{{- end }}
{{- if $proxy.secretHasStore }}
{{- $fixed = omit $fixed "store" }}
- name: TOKENSIEVE_STORE
  valueFrom:
    secretKeyRef: {name: {{ required "proxy.secretHasStore needs proxy.secret" $proxy.secret | quote }}, key: TOKENSIEVE_STORE}
{{- end }}
{{- range $name, $value := mergeOverwrite $fixed $proxy.settings }}
{{- if kindIs "slice" $value }}
{{- $value = join " " $value }}
{{- else if not (kindIs "string" $value) }}
{{- $value = toJson $value }}
{{- end }}
- {name: TOKENSIEVE_{{ $name | replace "-" "_" | upper }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
