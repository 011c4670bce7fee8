{{- define "tokensieve.proxy" -}}
{{- $own := dict "env" (include "tokensieve.proxyVariables" .) "mounts" (include "tokensieve.proxyMounts" .) -}}
- name: tokensieve
  command: [tokensieve, serve]
  {{- include "tokensieve.container" (set $own "values" .Values.proxy) | nindent 2 }}
  ports:
    - {name: http, containerPort: {{ include "tokensieve.port" . }}}
  readinessProbe:
    httpGet: {path: /readyz, port: http}
    periodSeconds: 5
    timeoutSeconds: 5
  livenessProbe:
    httpGet: {path: /healthz, port: http}
    timeoutSeconds: 5
    failureThreshold: 6
    terminationGracePeriodSeconds: 10
{{- end }}

{{- define "tokensieve.proxyMounts" -}}
{{- if or (include "tokensieve.hasEngine" .) .Values.modelClaim }}
- {name: models, mountPath: /models, readOnly: true}
{{- end }}
- {name: proxy-tmp, mountPath: /tmp}
{{- if include "tokensieve.files" . }}
- {name: proxy-files, mountPath: /etc/tokensieve, readOnly: true}
{{- end }}
{{- end }}

{{- define "tokensieve.proxyVariables" -}}
{{- if or (include "tokensieve.hasEngine" .) .Values.modelClaim }}
- {name: HF_HOME, value: /models}
- {name: HF_HUB_OFFLINE, value: "1"}
{{- else }}
- {name: HF_HOME, value: /tmp/huggingface}
{{- end }}
- {name: HF_MODULES_CACHE, value: /tmp/modules}
{{- include "tokensieve.settings" . }}
{{- end }}

{{- define "tokensieve.host" -}}
{{- $service := .Values.service }}
{{- $ipv6 := or (has "IPv6" ($service.ipFamilies | default list)) (hasSuffix "DualStack" ($service.ipFamilyPolicy | default "")) }}
{{- .Values.proxy.host | default (ternary "::" "0.0.0.0" $ipv6) }}
{{- end }}

{{/* The proxy's settings as variables. */}}
{{- define "tokensieve.settings" -}}
{{- $proxy := .Values.proxy }}
{{- $settings := $proxy.settings | default dict }}
{{- /* YAML reads a bare `off` as false. */}}
{{- $store := regexReplaceAll "^false$" (toString .Values.store) "off" }}
{{- $processes := mul .Values.replicas ($settings.workers | default 1) }}
{{- if and (gt $processes 1) (eq $store "memory") (not $proxy.secretHasStore) }}
{{- fail "With more than one replica or worker, a stored response must be found by all of them. Set store to a redis:// URL, or to \"off\"." }}
{{- end }}

{{- $fixed := dict "host" (include "tokensieve.host" .) "port" (include "tokensieve.port" .) "store" $store "drain-delay" $proxy.drainDelay "grace-period" $proxy.gracePeriod }}
{{- if include "tokensieve.hasEngine" . }}
{{- $_ := set $fixed "upstream" (print "http://127.0.0.1:" (include "tokensieve.enginePort" .)) }}
{{- else if .Values.upstream }}
{{- $_ := set $fixed "upstream" .Values.upstream }}
{{- else if not (or $proxy.configFile $settings.config) }}
{{- fail "Without an engine, set upstream, or give a proxy.configFile that names the upstreams." }}
{{- end }}
{{- if $proxy.configFile }}
{{- $_ := set $fixed "config" "/etc/tokensieve/config.toml" }}
{{- end }}
{{- if $proxy.formatFile }}
{{- $_ := set $fixed "format" "/etc/tokensieve/format.toml" }}
{{- end }}

{{- range $name, $_ := $settings }}
{{- if hasKey $fixed ($name | lower | replace "_" "-") }}
{{- fail (printf "proxy.settings cannot set %s: the chart does. See its values.yaml." $name) }}
{{- end }}
{{- end }}
{{- range $proxy.env }}
{{- if and (hasPrefix "TOKENSIEVE_" .name) (hasKey $fixed (trimPrefix "TOKENSIEVE_" .name | lower | replace "_" "-")) }}
{{- fail (printf "proxy.env cannot set %s: the chart does. See its values.yaml." .name) }}
{{- end }}
{{- end }}
{{- /* Variables win over the config file's top level, so these keys would be ignored there without a warning. */}}
{{- $top := regexSplit `(?m)^[\x{FEFF} \t]*\[` ($proxy.configFile | default "") 2 | first | replace "_" "-" }}
{{- range $name, $_ := omit $fixed "host" "port" }}
{{- if regexMatch (printf `(?m)^[\x{FEFF} \t]*["']?%s["']?[ \t]*=` $name) $top }}
{{- fail (printf "The top of proxy.configFile cannot set %s: the chart does. See its values.yaml." $name) }}
{{- end }}
{{- end }}

{{- if $proxy.secretHasStore }}
{{- $fixed = omit $fixed "store" }}
- {name: TOKENSIEVE_STORE, valueFrom: {secretKeyRef: {name: {{ required "proxy.secretHasStore needs proxy.secret" $proxy.secret | quote }}, key: TOKENSIEVE_STORE}}}
{{- end }}
{{- range $name, $value := mergeOverwrite $fixed $settings }}
{{- if kindIs "slice" $value }}
{{- $value = join " " $value }}
{{- else if not (kindIs "string" $value) }}
{{- $value = toJson $value }}
{{- end }}
- {name: TOKENSIEVE_{{ $name | replace "-" "_" | upper }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
