# Put INFERQ_API_KEY, POSTGRES_PASSWORD and REDIS_PASSWORD in .env, each from `openssl rand -hex 24`. Then:
#   docker compose up --build                               the gateway and a CPU worker
#   docker compose --profile gpu up --build                 and a GPU worker on vLLM
#   docker compose --profile gpu-transformers up --build    or one on the transformers engine

x-stores: &stores
  INFERQ_DATABASE_URL: postgresql://inferq:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/inferq
  INFERQ_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0

x-inferq: &inferq
  init: true
  restart: unless-stopped
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }

x-worker: &worker
  <<: *inferq
  environment: &worker-environment
    <<: *stores
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: [models:/models]
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, inferq, check-workers]
    interval: 30s
    timeout: 20s
    start_period: 30m

services:
  gateway:
    <<: *inferq
    build: { context: ., dockerfile: docker/Dockerfile, target: gateway }
    command: [inferq, api, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *stores
      INFERQ_API_KEY: ${INFERQ_API_KEY:?set it in .env}
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1:8000}:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30s

  worker-cpu:
    <<: *worker
    build: { context: ., dockerfile: docker/Dockerfile, target: worker-cpu }
    command: [inferq, worker, "${CPU_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}", --device, cpu]

  worker-gpu:
    <<: *worker
    profiles: [gpu-transformers]
    build: { context: ., dockerfile: docker/Dockerfile, target: worker-gpu }
    command: [inferq, worker, "${GPU_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}", --device, "cuda:0"]
    deploy: &one-gpu
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  worker-vllm:
    <<: *worker
    profiles: [gpu]
    build: { context: ., dockerfile: docker/Dockerfile, target: worker-vllm }
    command: [inferq, worker, "${GPU_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}", --device, "cuda:0"]
    environment:
      <<: *worker-environment
      INFERQ_MODELS: >-
        {"${GPU_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}":
        {"engine": "vllm", "source": "${GPU_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}"}}
    # vLLM's processes talk through shared memory, of which a container has 64 MB.
    shm_size: 2g
    deploy: *one-gpu

  redis:
    image: redis:7-alpine
    user: redis
    restart: unless-stopped
    # It keeps nothing on disk: the database is the record.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s

  postgres:
    image: postgres:17-alpine
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: inferq
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=inferq]
      interval: 5s

volumes:
  database:
  models:
