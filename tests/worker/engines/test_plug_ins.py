import base64

import pytest

from harness import SCRIPTED, content, until
from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import Share
from inferq_worker.engines.loading import load_runner
from pictures import saved, square
from scripted import chat

PAINTER = {"source": "none", "engine": "plug_ins:painter", "kinds": ["image"], "idle_unload_s": 600}


def test_a_plug_in_image_engine_loads_at_its_first_job(new_stack):
    stack = new_stack({"painter": PAINTER, **SCRIPTED}).start()
    assert stack.openai.models.retrieve("painter").state == "unloaded"
    assert content(stack.run(chat("text", model=None))) == "text"
    assert base64.b64decode(stack.openai.images.generate(prompt="red").data[0].b64_json) == saved(square("red", 16))


def test_a_gateway_learns_an_unloaded_plug_ins_kinds_from_its_supervisor(new_stack, redis_server, tmp_path):
    shared = {"redis_url": redis_server.url, "database_url": f"sqlite:///{tmp_path}/shared.db"}
    gateway = new_stack({}, ["api"], **shared).start(wait_for="/health")
    new_stack({"painter": PAINTER}, ["worker", "painter"], **shared).start(wait_for=None)
    until(lambda: gateway.answers("/v1/models/painter"))
    refusal = gateway.http.post("/v1/jobs", json={"kind": "chat", "request": chat(model="painter")})
    assert refusal.json()["error"]["code"] == "unsupported_kind"
    assert gateway.run({"prompt": "red"}, kind="image")["status"] == "succeeded"


def test_a_loader_may_return_a_runner(new_stack):
    stack = new_stack({"loud": {"source": "none", "engine": "plug_ins:shouter", "kinds": ["completion"]}}).start()
    chunks = stack.openai.completions.create(model="loud", prompt="hello", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "HELLO"
    assert stack.http.get("/v1/summary").json()["totals"]["output_tokens"] == 2


def test_declared_kinds_must_be_ones_that_the_engine_takes():
    with pytest.raises(InferqError, match="lists chat, but the engine takes image"):
        load_runner(ModelSettings(**PAINTER | {"kinds": ["image", "chat"]}), Share(1, 0))
    with pytest.raises(ValueError, match="kinds is a setting of the plug-in engine"):
        ModelSettings(source="a.pth", kinds=["chat"])
