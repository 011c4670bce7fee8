# vLLM with tokensieve in front, on http://127.0.0.1:8080:
#   MODEL=Qwen/Qwen3-0.6B docker compose --file deploy/compose.yaml up
name: tokensieve

services:
  vllm:
    image: vllm/vllm-openai:v0.33.0
    command: ["${MODEL:-Qwen/Qwen3-0.6B}"]
    environment:
      HF_HOME: /models
      HF_TOKEN:
    volumes: ["models:/models"]
    shm_size: 8gb
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  tokensieve:
    image: tokensieve:0.2.0
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    # Compose stops a service before those that it depends on, so the engine outlives every stream.
    depends_on: [vllm]
    stop_grace_period: 125s
    environment:
      TOKENSIEVE_UPSTREAM: http://vllm:8000
      TOKENSIEVE_GRACE_PERIOD: "120"
      TOKENSIEVE_API_KEY:
      HF_HOME: /models
      HF_HUB_OFFLINE: "1"
      HF_MODULES_CACHE: /tmp/modules
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["models:/models:ro"]
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 10s
      start_period: 30m

volumes:
  models:
