# A Hugging Face id, or a folder under /models.
model: Qwen/Qwen3-0.6B
# The claim to mount at /models. Without one, each new pod downloads the model.
modelClaim: ""

replicas: 1

# Where Responses are kept: memory, "off", or a redis:// URL. With several replicas, memory is refused.
store: memory

proxy:
  # Build it from deploy/Dockerfile, and push it where your cluster can pull it.
  image: tokensieve:0.1.0
  # Any flag of `tokensieve serve`, without its dashes. For example: {format: hermes, max-requests: 512}
  settings: {}
  # The text of a format file, as from `--set-file proxy.formatFile=acme.toml`.
  formatFile: ""
  # A Secret whose keys become variables, such as TOKENSIEVE_API_KEY.
  secret: ""
  # Set this if that Secret holds TOKENSIEVE_STORE, a URL with a password. `store` is then not used.
  secretHasStore: false
  # Seconds for endpoints to learn that the pod is going, then for running streams to finish.
  drainDelay: 5
  gracePeriod: 120
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    # No CPU limit: throttling would pause every stream at once.
    limits: {memory: 2Gi}

engine:
  image: vllm/vllm-openai:v0.33.0
  # Further arguments of `vllm serve`. It needs no tool or reasoning parser.
  args: []
  # A Secret whose keys become variables, such as HF_TOKEN.
  secret: ""
  # The longest that downloading and loading the model may take.
  startSeconds: 1800
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {nvidia.com/gpu: 1}

service:
  type: ClusterIP
  port: 8080

imagePullSecrets: []
nodeSelector: {}
tolerations: []
podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "8080"
