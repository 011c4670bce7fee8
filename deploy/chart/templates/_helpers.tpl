{{/*
`helm upgrade --reuse-values` keeps the defaults of the chart that made the release.
So the templates allow for the absence of any value that an earlier chart lacked.
*/}}

{{- define "tokensieve.selector" -}}
app.kubernetes.io/name: tokensieve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Kubernetes takes only strings as labels and annotations, and `--set` makes numbers and booleans. */}}
{{- define "tokensieve.strings" -}}
{{- range $name, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{ quote $name }}: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* An object's labels. Takes a list of the root context and the object's own labels. */}}
{{- define "tokensieve.labels" -}}
{{- $selector := include "tokensieve.selector" (first .) }}
{{- $given := mergeOverwrite dict ((first .).Values.labels | default dict) (last . | default dict) }}
{{- range $name, $_ := fromYaml $selector }}
{{- if hasKey $given $name }}
{{- fail (printf "The label %s cannot be set: the chart finds its pods by it." $name) }}
{{- end }}
{{- end }}
{{- $selector }}
{{- include "tokensieve.strings" $given }}
{{- end }}

{{/* An object's metadata. Takes the root context, and optionally an object's own name, labels and annotations. */}}
{{- define "tokensieve.metadata" -}}
metadata:
  name: {{ .name | default .root.Release.Name | quote }}
  labels:
    {{- include "tokensieve.labels" (list .root .labels) | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- include "tokensieve.strings" . | trim | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Empty if the pod has no engine. */}}
{{- define "tokensieve.hasEngine" -}}
{{- if and (not .Values.upstream) (dig "enabled" true .Values.engine) }}yes{{ end }}
{{- end }}

{{- define "tokensieve.port" -}}
{{ .Values.proxy.port | default 8080 }}
{{- end }}

{{- define "tokensieve.enginePort" -}}
{{ ternary 8001 8000 (eq (include "tokensieve.port" .) "8000") }}
{{- end }}

{{/* The files of /etc/tokensieve, as a Secret's data. Empty if there are none. */}}
{{- define "tokensieve.files" -}}
{{- $files := deepCopy (.Values.proxy.files | default dict) }}
{{- range $name, $text := dict "config.toml" .Values.proxy.configFile "format.toml" .Values.proxy.formatFile }}
{{- if and $text (hasKey $files $name) }}
{{- fail (printf "proxy.files cannot hold %s: proxy.%sFile takes that name." $name (trimSuffix ".toml" $name)) }}
{{- else if $text }}
{{- $_ := set $files $name $text }}
{{- end }}
{{- end }}
{{- range $name, $text := $files }}
{{ quote $name }}: {{ b64enc $text | quote }}
{{- end }}
{{- end }}

{{/* What the two containers share. Takes a container's values, and the chart's own variables and mounts for it. */}}
{{- define "tokensieve.container" -}}
{{- $given := .values -}}
image: {{ $given.image | quote }}
{{- with $given.imagePullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
env:
  {{- include "tokensieve.overlaid" (list "name" .env $given.env) | trim | nindent 2 }}
{{- if or $given.secret $given.envFrom }}
envFrom:
  {{- with $given.secret }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
  {{- with $given.envFrom }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
resources:
  {{- toYaml $given.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  {{- include "tokensieve.overlaid" (list "mountPath" .mounts $given.volumeMounts) | trim | nindent 2 }}
{{- end }}

{{/* Merges two lists. Takes a key, the chart's list as text with one item a line, and the user's list.
A user's item replaces the chart's item that has the same value under that key. */}}
{{- define "tokensieve.overlaid" -}}
{{- $key := first . }}
{{- $taken := list }}
{{- range last . }}
{{- $taken = append $taken (get . $key) }}
{{- end }}
{{- range index . 1 | splitList "\n" | compact }}
{{- if not (has (get (fromYamlArray . | first) $key) $taken) }}
{{ . }}
{{- end }}
{{- end }}
{{- with last . }}
{{ toYaml . }}
{{- end }}
{{- end }}
