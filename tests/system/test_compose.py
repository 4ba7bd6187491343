"""docker-compose.yml's own commands and variables, run as processes with loopback for its network."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import openai
import yaml

from harness import environment, free_port, until
from inferq_shared.settings import Settings
from inferq_supervisor.redis_server import redis_command_in
from workloads import SMALLEST_MODEL

COMPOSE = (Path(__file__).parents[2] / "docker-compose.yml").read_text()
SECRETS = {"INFERQ_API_KEY": "key", "POSTGRES_PASSWORD": "one", "REDIS_PASSWORD": "two"}


def test_it_has_no_default_password_no_root_and_one_published_port():
    services = yaml.safe_load(COMPOSE)["services"]
    assert [name for name, service in services.items() if "ports" in service] == ["gateway"]
    assert all("healthcheck" in service and ("build" in service or service["user"]) for service in services.values())
    assert {sign for name, sign in re.findall(r"\$\{(\w+):(.)", COMPOSE) if name in SECRETS} == {"?"}


def test_the_gpu_profiles_worker_runs_its_model_on_vllm():
    text = re.sub(r"\$\{\w+:.([^}]*)\}", r"\1", COMPOSE)
    (service,) = [
        service for service in yaml.safe_load(text)["services"].values() if service.get("profiles") == ["gpu"]
    ]
    name = service["command"][2]
    model = Settings(models=json.loads(service["environment"]["INFERQ_MODELS"])).serving([name]).models[name]
    assert (model.engine, model.source) == ("vllm", name)


def test_its_commands_serve_a_job_and_pass_their_health_checks(tmp_path, postgres):
    port, redis_port = free_port(), free_port()
    text = re.sub(
        r"\$\{(\w+):.([^}]*)\}", lambda found: {**SECRETS, "CPU_MODEL": SMALLEST_MODEL}.get(found[1], found[2]), COMPOSE
    )
    for inside, here in {
        "postgres:5432/inferq": postgres.new_database().partition("@")[2],
        "redis:6379": f"127.0.0.1:{redis_port}",
        "0.0.0.0": "127.0.0.1",
        "8000": str(port),
    }.items():
        text = text.replace(inside, here)
    services = yaml.safe_load(text)["services"]
    services["redis"]["command"][0] = redis_command_in(tmp_path)[0]
    services["redis"]["command"] += ["--bind", "127.0.0.1", "--port", str(redis_port)]

    def options(name):
        variables = environment(**{key: value or "" for key, value in services[name]["environment"].items()})
        return {"cwd": tmp_path, "env": {**variables, "PATH": f"{Path(sys.executable).parent}:{variables['PATH']}"}}

    def healthy(name):
        return subprocess.run(services[name]["healthcheck"]["test"][1:], **options(name)).returncode == 0

    def ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/ready", verify=False).is_success

    assert not healthy("worker-cpu")
    with ExitStack() as cleanup:
        for name in ("redis", "gateway", "worker-cpu"):
            cleanup.callback(
                cleanup.enter_context(subprocess.Popen(services[name]["command"], **options(name))).terminate
            )
        until(ready)
        assert (healthy("gateway"), healthy("worker-cpu")) == (True, True)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key")
        question = [{"role": "user", "content": "What is the capital of France?"}]
        model = client.models.list().data[0].id
        reply = client.chat.completions.create(model=model, messages=question, temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
