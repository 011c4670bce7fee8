# vLLM with tokensieve in front of it. Set the model and tokensieve's image, then:
#   kubectl apply --filename deploy/sidecar.yaml
# With more than one replica, set TOKENSIEVE_STORE to a redis:// URL or to "off".
apiVersion: v1
kind: Service
metadata:
  name: "tokensieve"
  labels:
    app.kubernetes.io/name: tokensieve
    app.kubernetes.io/instance: "tokensieve"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: tokensieve
    app.kubernetes.io/instance: "tokensieve"
  ports:
    - {name: http, port: 8080, targetPort: http}

---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "tokensieve"
  labels:
    app.kubernetes.io/name: tokensieve
    app.kubernetes.io/instance: "tokensieve"
spec:
  replicas: 1
  strategy:
    # A new pod that started first would wait forever for the GPU that the old one holds.
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # Time for the old pod to stop, ten minutes to pull the images, and time for the model to load.
  progressDeadlineSeconds: 2555
  selector:
    matchLabels:
      app.kubernetes.io/name: tokensieve
      app.kubernetes.io/instance: "tokensieve"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tokensieve
        app.kubernetes.io/instance: "tokensieve"
      annotations:
        "prometheus.io/port": "8080"
        "prometheus.io/scrape": "true"
    spec:
      # The proxy's drain delay and grace period, and half a minute for the engine to stop after it.
      terminationGracePeriodSeconds: 155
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
      initContainers:
        # Kubernetes stops a restartable init container only after the others have exited,
        # so the engine outlives every stream.
        - name: vllm
          restartPolicy: Always
          command: [vllm, serve, "Qwen/Qwen3-0.6B", --host, 127.0.0.1, --port, "8000"]
          image: "vllm/vllm-openai:v0.33.0"
          env:
            - {name: HOME, value: /home/vllm}
            - {name: HF_HOME, value: /models}
          resources:
            limits:
              nvidia.com/gpu: 1
            requests:
              cpu: "2"
              memory: 8Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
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
      containers:
        - name: tokensieve
          command: [tokensieve, serve]
          image: "tokensieve:0.2.0"
          env:
            - {name: HF_HOME, value: /models}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: HF_MODULES_CACHE, value: /tmp/modules}
            - {name: TOKENSIEVE_DRAIN_DELAY, value: "5"}
            - {name: TOKENSIEVE_GRACE_PERIOD, value: "120"}
            - {name: TOKENSIEVE_HOST, value: "0.0.0.0"}
            - {name: TOKENSIEVE_PORT, value: "8080"}
            - {name: TOKENSIEVE_STORE, value: "memory"}
            - {name: TOKENSIEVE_UPSTREAM, value: "http://127.0.0.1:8000"}
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 500m
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: proxy-tmp, mountPath: /tmp}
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
            terminationGracePeriodSeconds: 10
      volumes:
        - {name: models, emptyDir: {}}
        - {name: engine-home, emptyDir: {}}
        - {name: engine-tmp, emptyDir: {}}
        - {name: engine-shm, emptyDir: {medium: Memory}}
        - {name: proxy-tmp, emptyDir: {sizeLimit: 1Gi}}
