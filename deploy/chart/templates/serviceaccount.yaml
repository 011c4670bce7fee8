{{- $account := .Values.serviceAccount | default dict }}
{{- if $account.create -}}
apiVersion: v1
kind: ServiceAccount
{{ include "tokensieve.metadata" (dict "root" . "name" $account.name "annotations" $account.annotations) }}
{{- else if $account.annotations }}
{{- fail "serviceAccount.annotations needs serviceAccount.create." }}
{{- end }}
