{{- /* A Secret, because a config file may hold keys. */}}
{{- with include "tokensieve.files" . -}}
apiVersion: v1
kind: Secret
{{ include "tokensieve.metadata" (dict "root" $ "name" (print $.Release.Name "-files")) }}
data:
  {{- trim . | nindent 2 }}
{{- end }}
