{{- $monitor := .Values.serviceMonitor | default dict }}
{{- if $monitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "tokensieve.metadata" (dict "root" . "labels" $monitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "tokensieve.selector" . | nindent 6 }}
  endpoints:
    {{- toYaml (list (mergeOverwrite (dict "port" "http" "path" "/metrics") ($monitor.endpoint | default dict))) | nindent 4 }}
{{- end }}
