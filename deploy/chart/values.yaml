# A Hugging Face id, or a folder under /models.
model: Qwen/Qwen3-0.6B
# The claim to mount at /models. Without one, each new pod downloads the model.
modelClaim: ""
# The URL of a server that runs elsewhere. The pod then holds the proxy alone, and `model` and `engine` are not used.
upstream: ""

replicas: 1

# Where Responses are kept: memory, "off", or a redis:// URL. With several replicas or workers, memory is refused.
store: memory

proxy:
  # Build it from deploy/Dockerfile, and push it where your cluster can pull it.
  image: tokensieve:0.2.0
  imagePullPolicy: ""
  # By default 0.0.0.0, or :: (both families) if the Service asks for IPv6.
  host: ""
  # The pod's port. If this is 8000, vLLM moves to 8001.
  port: 8080
  # Any flag of `tokensieve serve`, without its dashes. For example: {format: hermes, max-requests: 512}
  settings: {}
  # The text of a config file, as from `--set-file proxy.configFile=tokensieve.toml`.
  configFile: ""
  # The text of a format file, as from `--set-file proxy.formatFile=acme.toml`.
  formatFile: ""
  # Further files that the config file or a setting names, as name: text. All are in /etc/tokensieve.
  files: {}
  # A Secret whose keys become variables, such as TOKENSIEVE_API_KEY.
  secret: ""
  # Set this if that Secret holds TOKENSIEVE_STORE, a URL with a password. `store` is then not used.
  secretHasStore: false
  # Seconds in which a stopping pod still serves, while the Service's endpoints learn that it is going.
  drainDelay: 5
  # Seconds that running streams then get to finish.
  gracePeriod: 120
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    # No CPU limit: throttling would pause every stream at once.
    limits: {memory: 2Gi}
  # As in a container.
  env: []
  envFrom: []
  volumeMounts: []

engine:
  # Turn it off when the config file names every upstream.
  enabled: true
  image: vllm/vllm-openai:v0.33.0
  imagePullPolicy: ""
  # Further arguments of `vllm serve`. It needs no tool or reasoning parser.
  args: []
  # A Secret whose keys become variables, such as HF_TOKEN.
  secret: ""
  # The longest that downloading and loading the model may take.
  startSeconds: 1800
  # An engine that fails its liveness probe for this long is restarted. Allow for a step that compiles a kernel.
  hungSeconds: 120
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {nvidia.com/gpu: 1}
  # As in a container.
  env: []
  envFrom: []
  volumeMounts: []

service:
  type: ClusterIP
  port: 8080
  annotations: {}
  # For IPv6 alone, [IPv6]. For both families, set the policy to PreferDualStack or RequireDualStack.
  ipFamilies: []
  ipFamilyPolicy: ""

serviceAccount:
  create: false
  # By default the release's name if it is created, and otherwise the namespace's default account.
  name: ""
  annotations: {}
  # Neither container calls the Kubernetes API.
  automountToken: false

podDisruptionBudget:
  enabled: false
  # Set one of these two, to a number or a percentage. By default, one pod may be unavailable.
  maxUnavailable: ""
  minAvailable: ""

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  # The labels by which your Prometheus selects its monitors.
  labels: {}
  # Further fields of the endpoint, such as interval, relabelings or authorization.
  endpoint: {}

# The Deployment's strategy. By default, with an engine, an old pod stops before the new one starts, so no spare GPU is
# needed. Without an engine, the new pod starts first.
strategy: {}

# On every object, and on the pods.
labels: {}
# On the Deployment.
annotations: {}
podLabels: {}
podAnnotations:
  prometheus.io/scrape: "true"
  # Left at 8080, this follows proxy.port.
  prometheus.io/port: "8080"
# If set, this replaces the chart's own, which runs both containers as user 2000 with the default seccomp profile.
podSecurityContext: {}

# As in a pod.
affinity: {}
imagePullSecrets: []
nodeSelector: {}
priorityClassName: ""
runtimeClassName: ""
schedulerName: ""
tolerations: []
topologySpreadConstraints: []
volumes: []
