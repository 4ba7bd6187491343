# Targets: gateway, worker-cpu, worker-gpu, worker-vllm.
FROM python:3.12-slim AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 HF_HOME=/models XDG_CACHE_HOME=/models/cache
RUN useradd --create-home --uid 1000 inferq && install -d -o inferq /models
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY api api
COPY client client
COPY shared shared
COPY supervisor supervisor
COPY worker worker

FROM base AS gateway
RUN pip install -c constraints.txt '.[postgres]'
USER inferq
WORKDIR /home/inferq

# Triton builds a launcher for each of its kernels, and two of the engines are compiled.
FROM base AS with-compiler
RUN apt-get update && apt-get install -y --no-install-recommends build-essential && rm -rf /var/lib/apt/lists/*

FROM with-compiler AS worker-cpu
# Add llama-cpp, rwkv or stable-diffusion here. Two of them compile, for the processor that builds the image.
ARG ENGINES=transformers
# PyTorch's own index has the build without CUDA, which is gigabytes smaller.
RUN pip install -c constraints.txt --index-url https://download.pytorch.org/whl/cpu torch \
    && pip install -c constraints.txt ".[postgres,${ENGINES}]"
USER inferq
WORKDIR /home/inferq

FROM with-compiler AS worker-gpu
RUN pip install -c constraints.txt '.[postgres,transformers,4bit,compressed-tensors]'
USER inferq
WORKDIR /home/inferq

FROM with-compiler AS worker-vllm
# vLLM's pins conflict with inferq's, so it has an environment of its own.
RUN python -m venv /opt/vllm && /opt/vllm/bin/pip install 'vllm==0.32.*' && pip install -c constraints.txt '.[postgres]'
ENV PATH=$PATH:/opt/vllm/bin
USER inferq
WORKDIR /home/inferq
