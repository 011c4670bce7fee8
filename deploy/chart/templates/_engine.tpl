{{- define "tokensieve.engine" -}}
{{- $engine := .Values.engine }}
{{- $port := include "tokensieve.enginePort" . }}
{{- $own := dict "env" (include "tokensieve.engineVariables" .) "mounts" (include "tokensieve.engineMounts" .) -}}
# Kubernetes stops a restartable init container only after the others have exited,
# so the engine outlives every stream.
- name: vllm
  restartPolicy: Always
  command: [vllm, serve, {{ .Values.model | quote }}, --host, 127.0.0.1, --port, "{{ $port }}"]
  {{- with $engine.args }}
  args: {{ toStrings . | toJson }}
  {{- end }}
  {{- include "tokensieve.container" (set $own "values" $engine) | nindent 2 }}
  # The engine listens on loopback, where the kubelet's HTTP probes cannot reach it.
  startupProbe:
    exec:
      command:
        - python3
        - -c
        - |
          import http.client
          engine = http.client.HTTPConnection("127.0.0.1", {{ $port }}, timeout=9)
          engine.request("GET", "/health")
          assert engine.getresponse().status == 200
    periodSeconds: 10
    timeoutSeconds: 10
    failureThreshold: {{ div (add $engine.startSeconds 9) 10 }}
    terminationGracePeriodSeconds: 10
  livenessProbe:
    exec:
      command:
        - python3
        - -c
        - |
          import http.client
          def get(path):
              engine = http.client.HTTPConnection("127.0.0.1", {{ $port }}, timeout=9)
              engine.request("GET", path)
              return engine.getresponse()
          assert get("/health").status == 200
          # /health passes while the engine's loop hangs. This route, where vLLM has it, asks the loop.
          assert b"probe_timeout" not in get("/health_generate?timeout_s=8").read()
    periodSeconds: 10
    timeoutSeconds: 10
    failureThreshold: {{ div (add ($engine.hungSeconds | default 120) 9) 10 }}
    # A hung engine may ignore SIGTERM, and has no streams to finish.
    terminationGracePeriodSeconds: 10
{{- end }}

{{- define "tokensieve.engineVariables" -}}
- {name: HOME, value: /home/vllm}
- {name: HF_HOME, value: /models}
{{- end }}

{{- define "tokensieve.engineMounts" -}}
- {name: models, mountPath: /models}
- {name: engine-home, mountPath: /home/vllm}
- {name: engine-tmp, mountPath: /tmp}
- {name: engine-shm, mountPath: /dev/shm}
{{- end }}
