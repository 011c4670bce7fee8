# Adds tokensieve to a Deployment that already runs an engine:
#   kubectl patch deployment NAME --patch-file deploy/patch.yaml
# First change the four marked lines to match it. Then point its Service at the port named tokensieve.
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 155
      containers:
        - name: vllm # the engine's container
          lifecycle:
            # The engine gets its SIGTERM only once the proxy has drained and closed its port.
            preStop:
              exec:
                command:
                  - python3
                  - -c
                  - |
                    import socket, time
                    while socket.socket().connect_ex(("127.0.0.1", 8080)) == 0:
                        time.sleep(1)
        - name: tokensieve
          image: tokensieve:0.1.0
          command: [tokensieve, serve]
          env:
            - {name: TOKENSIEVE_UPSTREAM, value: "http://127.0.0.1:8000"} # the engine's port
            - {name: TOKENSIEVE_HOST, value: 0.0.0.0}
            - {name: TOKENSIEVE_PORT, value: "8080"}
            - {name: TOKENSIEVE_DRAIN_DELAY, value: "5"}
            - {name: TOKENSIEVE_GRACE_PERIOD, value: "120"}
            # Safe with any number of replicas. With one, memory works; with more, a redis:// URL does.
            - {name: TOKENSIEVE_STORE, value: "off"}
            - {name: HF_HOME, value: /models} # the same path as below
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: HF_MODULES_CACHE, value: /tmp/modules}
          ports:
            - {name: tokensieve, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: tokensieve}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: tokensieve}
            timeoutSeconds: 5
            failureThreshold: 6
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
