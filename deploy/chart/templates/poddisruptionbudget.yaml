{{- $budget := .Values.podDisruptionBudget | default dict }}
{{- if $budget.enabled }}
{{- /* Zero is a valid limit, and `with` would skip it. */}}
{{- $limits := dict }}
{{- range $name, $value := pick $budget "maxUnavailable" "minAvailable" }}
{{- if ne (toString $value) "" }}
{{- $_ := set $limits $name $value }}
{{- end }}
{{- end }}
{{- if gt (len $limits) 1 }}
{{- fail "podDisruptionBudget takes maxUnavailable or minAvailable, not both." }}
{{- end -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "tokensieve.metadata" (dict "root" .) }}
spec:
  {{- toYaml ($limits | default (dict "maxUnavailable" 1)) | nindent 2 }}
  # A pod whose engine never comes up must not block the draining of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tokensieve.selector" . | nindent 6 }}
{{- end }}
