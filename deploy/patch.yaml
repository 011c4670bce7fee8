# Adds tokensieve to a Deployment that already runs an engine:
#   kubectl patch deployment NAME --patch-file deploy/patch.yaml
# First change the image, and each line that ends in a comment, to match your Deployment.
# Then point its Service or its router at the proxy's port, or traffic goes round the proxy.
spec:
  # A new pod that started first would wait forever for the GPU that the old one holds.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  template:
    spec:
      terminationGracePeriodSeconds: 155
      containers:
        - name: vllm # the engine's container
          # If the engine has a liveness probe, add this line. A hung engine may ignore SIGTERM.
          # livenessProbe: {terminationGracePeriodSeconds: 20}
          lifecycle:
            # When the pod stops, the engine gets its SIGTERM only once the proxy has drained and closed its port.
            # A failed liveness probe runs this hook too. The proxy is then not draining, so the hook does not wait.
            preStop:
              exec:
                command:
                  - python3
                  - -c
                  - |
                    import contextlib, http.client, socket, sys, time
                    address = ("127.0.0.1", int(sys.argv[1]))
                    time.sleep(3)
                    with contextlib.suppress(OSError):
                        proxy = http.client.HTTPConnection(*address, timeout=15)
                        proxy.request("GET", "/readyz")
                        draining = b"shutting down" in proxy.getresponse().read()
                        while draining and socket.socket().connect_ex(address) == 0:
                            time.sleep(1)
                  - &port "8080" # the proxy's port, which must not be the engine's
        - name: tokensieve
          image: tokensieve:0.2.0
          command: [tokensieve, serve]
          env:
            - {name: TOKENSIEVE_UPSTREAM, value: "http://127.0.0.1:8000"} # the engine's port
            - {name: TOKENSIEVE_HOST, value: 0.0.0.0} # "::" for IPv6
            - {name: TOKENSIEVE_PORT, value: *port}
            - {name: TOKENSIEVE_DRAIN_DELAY, value: "5"}
            - {name: TOKENSIEVE_GRACE_PERIOD, value: "120"}
            # Safe with any number of replicas. With one, memory works; with more, a redis:// URL does.
            - {name: TOKENSIEVE_STORE, value: "off"}
            - {name: HF_HOME, value: /models} # the same path as below
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: HF_MODULES_CACHE, value: /tmp/modules}
          ports:
            - {name: tokensieve, containerPort: 8080} # the proxy's port again
          readinessProbe:
            httpGet: {path: /readyz, port: tokensieve}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: tokensieve}
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 2000
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true} # the model's volume, at the engine's path for it
            - {name: tokensieve-tmp, mountPath: /tmp}
      volumes:
        - {name: tokensieve-tmp, emptyDir: {sizeLimit: 1Gi}}
