"""Servers for benchmarks, each started fresh so that its caches are cold."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from openai import OpenAI

import llama_source
from inferq_worker.engines.server import vllm


@contextmanager
def inferq(name: str, **model: object) -> Iterator[OpenAI]:
    with fleet({name: model}) as client:
        yield client


@contextmanager
def fleet(models: dict[str, dict[str, object]]) -> Iterator[OpenAI]:
    command = [sys.executable, "-m", "inferq", "up"]
    with _serve(command, "/ready", INFERQ_MODELS=json.dumps(models, default=str)) as client:
        yield client


@contextmanager
def llama_server(gguf: Path, flags: Sequence[str]) -> Iterator[OpenAI]:
    with _serve([str(llama_source.server()), "-m", str(gguf), *flags], "/health") as client:
        yield client


@contextmanager
def warmed(command: list[str]) -> Iterator[OpenAI]:
    """A server that has answered once, as one that inferq has started has."""
    with _serve(command, "/health", **vllm.VARIABLES) as client:
        client.chat.completions.create(model="model", messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
        yield client


@contextmanager
def _serve(command: list[str], ready_path: str, **variables: str) -> Iterator[OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("INFERQ_")} | variables
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("wb") as log:
        process = subprocess.Popen([*command, "--port", str(port)], cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 600
            while not _answers(url + ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(Path(log.name).read_text())
                time.sleep(0.2)
            yield OpenAI(base_url=f"{url}/v1", api_key="none", timeout=1800, max_retries=0)
        finally:
            process.terminate()
            process.wait()


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, verify=False).is_success
    return False
