{{- $hasEngine := include "tokensieve.hasEngine" . }}
{{- $files := include "tokensieve.files" . }}
{{- $account := .Values.serviceAccount | default dict }}
{{- $stopSeconds := add .Values.proxy.drainDelay .Values.proxy.gracePeriod 30 }}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- if eq (toString (get $annotations "prometheus.io/port")) "8080" }}
{{- $_ := set $annotations "prometheus.io/port" (include "tokensieve.port" .) }}
{{- end }}
{{- /* The proxy reads its files once, so a change to them must replace the pod. */}}
{{- if $files }}
{{- $_ := set $annotations "tokensieve/files" (sha256sum $files) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
{{ include "tokensieve.metadata" (dict "root" . "annotations" .Values.annotations) }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if .Values.strategy }}
    {{- toYaml .Values.strategy | nindent 4 }}
    {{- else if $hasEngine }}
    # A new pod that started first would wait forever for the GPU that the old one holds.
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
    {{- end }}
  {{- if $hasEngine }}
  # Time for the old pod to stop, ten minutes to pull the images, and time for the model to load.
  progressDeadlineSeconds: {{ add $stopSeconds 600 .Values.engine.startSeconds }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "tokensieve.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tokensieve.labels" (list . .Values.podLabels) | nindent 8 }}
      {{- with include "tokensieve.strings" $annotations }}
      annotations:
        {{- trim . | nindent 8 }}
      {{- end }}
    spec:
      # The proxy's drain delay and grace period, and half a minute for the engine to stop after it.
      terminationGracePeriodSeconds: {{ $stopSeconds }}
      {{- if or $account.create $account.name }}
      serviceAccountName: {{ $account.name | default .Release.Name | quote }}
      {{- end }}
      automountServiceAccountToken: {{ $account.automountToken | default false }}
      enableServiceLinks: false
      securityContext:
        {{- with .Values.podSecurityContext }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        runAsNonRoot: true
        # The user that vLLM's image provides. The proxy shares it, to read what the engine downloads.
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 0
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
        {{- end }}
      {{- range $name, $value := pick .Values "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "runtimeClassName" "schedulerName" "tolerations" "topologySpreadConstraints" }}
      {{- with $value }}
      {{- toYaml (dict $name .) | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if $hasEngine }}
      initContainers:
        {{- include "tokensieve.engine" . | nindent 8 }}
      {{- end }}
      containers:
        {{- include "tokensieve.proxy" . | nindent 8 }}
      volumes:
        {{- include "tokensieve.overlaid" (list "name" (include "tokensieve.volumes" .) .Values.volumes) | trim | nindent 8 }}

{{- define "tokensieve.volumes" }}
{{- if .Values.modelClaim }}
- {name: models, persistentVolumeClaim: {claimName: {{ quote .Values.modelClaim }}}}
{{- else if include "tokensieve.hasEngine" . }}
- {name: models, emptyDir: {}}
{{- end }}
{{- if include "tokensieve.hasEngine" . }}
- {name: engine-home, emptyDir: {}}
- {name: engine-tmp, emptyDir: {}}
- {name: engine-shm, emptyDir: {medium: Memory}}
{{- end }}
- {name: proxy-tmp, emptyDir: {sizeLimit: 1Gi}}
{{- if include "tokensieve.files" . }}
- {name: proxy-files, secret: {secretName: "{{ .Release.Name }}-files"}}
{{- end }}
{{- end }}
