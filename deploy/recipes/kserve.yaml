# vLLM and tokensieve in one KServe predictor. Set the model, its name and tokensieve's image, then:
#   kubectl apply --filename deploy/recipes/kserve.yaml
# With more than one replica, set TOKENSIEVE_STORE to a redis:// URL or to "off".
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: llm
  annotations:
    serving.kserve.io/deploymentMode: Standard # older releases call it RawDeployment
spec:
  predictor:
    # A new pod that started first would wait forever for the GPU that the old one holds.
    deploymentStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
    terminationGracePeriodSeconds: 155
    enableServiceLinks: false
    securityContext:
      runAsNonRoot: true
      runAsUser: 2000
      runAsGroup: 0
      fsGroup: 0
      seccompProfile: {type: RuntimeDefault}
    containers:
      # KServe expects this name, and this container first. It mounts the model at /mnt/models in both.
      - name: kserve-container
        image: vllm/vllm-openai:v0.33.0
        command: [vllm, serve, /mnt/models, --served-model-name, qwen, --host, 127.0.0.1, --port, "8000"]
        env:
          - {name: STORAGE_URI, value: "hf://Qwen/Qwen3-0.6B"}
          - {name: HOME, value: /home/vllm}
        # KServe fills in a small limit for any that is left out.
        resources:
          requests: {cpu: "2", memory: 8Gi}
          limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}
        securityContext: &confined
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
          - {name: engine-home, mountPath: /home/vllm}
          - {name: engine-tmp, mountPath: /tmp}
          - {name: engine-shm, mountPath: /dev/shm}
        # The engine listens on loopback, where the kubelet's HTTP probes cannot reach it.
        startupProbe:
          exec:
            command:
              - python3
              - -c
              - |
                import http.client
                engine = http.client.HTTPConnection("127.0.0.1", 8000, timeout=9)
                engine.request("GET", "/health")
                assert engine.getresponse().status == 200
          periodSeconds: 10
          timeoutSeconds: 10
          failureThreshold: 180
          terminationGracePeriodSeconds: 10
        livenessProbe:
          exec:
            command:
              - python3
              - -c
              - |
                import http.client
                def get(path):
                    engine = http.client.HTTPConnection("127.0.0.1", 8000, timeout=9)
                    engine.request("GET", path)
                    return engine.getresponse()
                assert get("/health").status == 200
                # /health passes while the engine's loop hangs. This route, where vLLM has it, asks the loop.
                assert b"probe_timeout" not in get("/health_generate?timeout_s=8").read()
          periodSeconds: 10
          timeoutSeconds: 10
          failureThreshold: 12
          # A hung engine may ignore SIGTERM, and has no streams to finish.
          terminationGracePeriodSeconds: 10
        lifecycle:
          # The engine gets its SIGTERM only once the proxy has drained and closed its port.
          # After a failed probe, that probe's own grace period cuts this short.
          preStop:
            exec:
              command:
                - python3
                - -c
                - |
                  import socket, time
                  while socket.socket().connect_ex(("127.0.0.1", 8080)) == 0:
                      time.sleep(1)
      # KServe's Service goes to the first port of the container with this name. Under any other, it goes to the engine.
      - name: transformer-container
        image: tokensieve:0.2.0
        command: [tokensieve, serve]
        env:
          - {name: TOKENSIEVE_UPSTREAM, value: "http://127.0.0.1:8000"}
          - {name: TOKENSIEVE_HOST, value: 0.0.0.0} # "::" for IPv6
          - {name: TOKENSIEVE_PORT, value: "8080"}
          - {name: TOKENSIEVE_DRAIN_DELAY, value: "5"}
          - {name: TOKENSIEVE_GRACE_PERIOD, value: "120"}
          - {name: TOKENSIEVE_STORE, value: memory}
          - {name: HF_HUB_OFFLINE, value: "1"}
        ports:
          - {name: http, containerPort: 8080, protocol: TCP}
        readinessProbe:
          httpGet: {path: /readyz, port: http}
          periodSeconds: 5
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /healthz, port: http}
          timeoutSeconds: 5
          failureThreshold: 6
          terminationGracePeriodSeconds: 10
        resources:
          requests: {cpu: 500m, memory: 512Mi}
          limits: {memory: 2Gi}
        securityContext: *confined
        volumeMounts:
          - {name: proxy-tmp, mountPath: /tmp}
    volumes:
      - {name: engine-home, emptyDir: {}}
      - {name: engine-tmp, emptyDir: {}}
      - {name: engine-shm, emptyDir: {medium: Memory}}
      - {name: proxy-tmp, emptyDir: {sizeLimit: 1Gi}}
