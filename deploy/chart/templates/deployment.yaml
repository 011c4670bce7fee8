{{- $proxy := .Values.proxy }}
{{- $engine := .Values.engine -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "tokensieve.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "tokensieve.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tokensieve.labels" . | nindent 8 }}
      annotations:
        {{- $format := ternary (dict "tokensieve/format" $proxy.formatFile) dict (ne $proxy.formatFile "") }}
        {{- toYaml (merge $format (.Values.podAnnotations | default dict)) | nindent 8 }}
    spec:
      # The proxy's drain delay and grace period, and half a minute for the engine to stop after it.
      terminationGracePeriodSeconds: {{ add $proxy.drainDelay $proxy.gracePeriod 30 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        # The user that vLLM's image provides. The proxy shares it, to read what the engine downloads.
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 0
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- range $name, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with $value }}
      {{ $name }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      initContainers:
        # Kubernetes stops a restartable init container only after the others have exited,
        # so the engine outlives every stream.
        - name: vllm
          restartPolicy: Always
          image: {{ $engine.image | quote }}
          command: [vllm, serve, {{ .Values.model | quote }}, --host, 127.0.0.1, --port, "8000"]
          {{- with $engine.args }}
          args: {{ toStrings . | toJson }}
          {{- end }}
          env:
            - {name: HOME, value: /home/vllm}
            - {name: HF_HOME, value: /models}
          {{- with $engine.secret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          startupProbe:
            {{- include "tokensieve.engineCheck" . | nindent 12 }}
            failureThreshold: {{ div (add $engine.startSeconds 9) 10 }}
          livenessProbe:
            {{- include "tokensieve.engineCheck" . | nindent 12 }}
            failureThreshold: 6
          resources:
            {{- toYaml $engine.resources | nindent 12 }}
          {{- include "tokensieve.confinement" . | nindent 10 }}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: engine-home, mountPath: /home/vllm}
            - {name: engine-tmp, mountPath: /tmp}
            - {name: engine-shm, mountPath: /dev/shm}
      containers:
        - name: tokensieve
          image: {{ $proxy.image | quote }}
          command: [tokensieve, serve]
          env:
            - {name: HF_HOME, value: /models}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: HF_MODULES_CACHE, value: /tmp/modules}
            {{- include "tokensieve.settings" . | trim | nindent 12 }}
          {{- with $proxy.secret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml $proxy.resources | nindent 12 }}
          {{- include "tokensieve.confinement" . | nindent 10 }}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: proxy-tmp, mountPath: /tmp}
            {{- if $proxy.formatFile }}
            - {name: format, mountPath: /etc/tokensieve, readOnly: true}
            {{- end }}
      volumes:
        {{- with .Values.modelClaim }}
        - {name: models, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- else }}
        - {name: models, emptyDir: {}}
        {{- end }}
        - {name: engine-home, emptyDir: {}}
        - {name: engine-tmp, emptyDir: {}}
        - {name: engine-shm, emptyDir: {medium: Memory}}
        - {name: proxy-tmp, emptyDir: {sizeLimit: 1Gi}}
        {{- with $proxy.formatFile }}
        # The file is an annotation of the pod, so a change to it replaces the pod.
        - name: format
          downwardAPI:
            items:
              - {path: format.toml, fieldRef: {fieldPath: "metadata.annotations['tokensieve/format']"}}
        {{- end }}
