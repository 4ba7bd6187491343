"""One `inferq up` with every engine, through HTTP."""

import base64
import http.server
import io
import json
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from PIL import Image

from harness import Stack, content, inferq, line
from pictures import data_url, image_part, saved, square
from subjects import diffusion, llama, rwkv7
from subjects.hf_vision import VISION_MODEL

SAIGA = tomllib.loads((Path(__file__).parents[2] / "examples/saiga.toml").read_text("utf-8"))["models"]["saiga"]
SEEING = pytest.mark.parametrize("model", ["vlm", "vlm-gguf"])
TEXT = pytest.mark.parametrize("model", ["vlm", "gguf", "rwkv"])


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    rwkv7.save_checkpoint(folder / "rwkv.pth")
    diffusion.save_checkpoint(folder / "flux.safetensors")
    gguf, mmproj = llama.smolvlm_files()
    models = {
        "gguf": {"source": llama.smollm2_file(), "slots": 8},
        "saiga": {**SAIGA, "source": llama.smollm2_file(), "slots": 2},
        "rwkv": {"source": folder / "rwkv.pth"},
        "vlm": {"source": VISION_MODEL},
        "vlm-gguf": {"source": gguf, "mmproj": mmproj, "slots": 8},
        "flux": {"source": folder / "flux.safetensors", "defaults": {"size": "64x64", "steps": 2}},
    }
    stack = Stack(folder, models, reuse_answers_s=0, allowed_networks=["127.0.0.1/32"])
    try:
        yield stack.start()
    finally:
        stack.stop()


def ask(model, *parts, **options):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {
        "model": model,
        "messages": [{"role": "user", "content": content}],
        "temperature": 0,
        "max_tokens": 12,
        **options,
    }


def streamed(stack, body):
    chunks = stack.openai.chat.completions.create(model="", messages=[], stream=True, extra_body=body)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def shape(colour):
    return image_part(data_url(saved(square(colour))))


def test_all_engines_serve_at_once_and_repeat_themselves(stack):
    requests = [
        ("chat", ask("gguf", "What is the capital of France?")),
        ("chat", ask("rwkv", "Hello", temperature=1, seed=7)),
        ("image", {"prompt": "noise", "seed": 7}),
    ]
    with ThreadPoolExecutor() as pool:
        text, noise, image, *again = pool.map(lambda request: stack.run(request[1], kind=request[0]), requests * 2)
    assert "Paris" in content(text)
    assert (content(text), content(noise), image["result"]["data"]) == (
        *map(content, again[:2]),
        again[2]["result"]["data"],
    )
    assert Image.open(io.BytesIO(base64.b64decode(image["result"]["data"][0]["b64_json"]))).size == (64, 64)


@TEXT
def test_the_text_protocol_works_on_every_engine(stack, model):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Париж", "Oslo"]}}, "required": ["city"]}
    parameters["additionalProperties"] = False
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    question, cities = "Which city?", [{"city": "Париж"}, {"city": "Oslo"}]
    assert json.loads(streamed(stack, ask(model, question, guided_json=parameters, max_tokens=40))) in cities
    body = ask(model, question, tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=80, n=2)
    for choice in stack.openai.chat.completions.create(**body).choices:
        assert json.loads(choice.message.tool_calls[0].function.arguments) in cities
    choice = stack.openai.chat.completions.create(**ask(model, question, logprobs=True, top_logprobs=2)).choices[0]
    assert all(entry.logprob <= entry.top_logprobs[0].logprob <= 0 for entry in choice.logprobs.content)


def test_a_role_token_format_streams_russian_intact(stack):
    reply = "Привет! Я — Сайга, ёж 🦔"
    assert streamed(stack, ask("saiga", "Кто ты?", guided_choice=[reply], max_tokens=80, logprobs=True)) == reply
    turns = (
        f"<|im_start|>system\n{SAIGA['system_prompt']}<|im_end|><|im_start|>user\nКто ты?<|im_end|><|im_start|>bot\n"
    )
    chat = stack.run(ask("saiga", "Кто ты?"))
    raw = stack.run({"model": "saiga", "prompt": turns, "temperature": 0, "max_tokens": 12}, kind="completion")[
        "result"
    ]
    assert (streamed(stack, ask("saiga", "Кто ты?")), chat["result"]["usage"]["prompt_tokens"]) == (
        content(chat),
        raw["usage"]["prompt_tokens"],
    )


def test_the_thinking_suffix_makes_rwkv_reason(stack):
    plain, thinking = (
        stack.run(ask(model, "Hi"))["result"]["choices"][0]["message"] for model in ("rwkv", "rwkv:thinking")
    )
    assert ("reasoning_content" in plain, bool(thinking["reasoning_content"]), thinking["content"]) == (False, True, "")


@SEEING
def test_each_picture_gets_its_own_colour_and_is_read_once(stack, model):
    questions = ["What colour is the square?", "Name the colour of the shape."]
    bodies = {
        f"{colour} {n}": ask(model, shape(colour), q) for n, q in enumerate(questions) for colour in ("red", "blue")
    }
    batch = stack.run_batch([line(name, body) for name, body in bodies.items()])
    for name, answer in stack.answers_of(batch).items():
        assert name.split()[0] in answer.lower()
    assert batch.usage.input_tokens_details.cached_tokens >= 2 * 64
    assert {job["kind"] for job in stack.jobs(batch_id=batch.id)} == {"vision"}


@SEEING
def test_a_later_turn_can_bring_another_picture_by_url(stack, model):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "image/png")
            self.end_headers()
            self.wfile.write(saved(square("green"), "WEBP"))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        body = ask(model, image_part(f"http://127.0.0.1:{server.server_port}/a.png"), "What colour is this square?")
        earlier = ask(model, shape("red"), "What colour is the square?")["messages"]
        body["messages"][:0] = [*earlier, {"role": "assistant", "content": "Red."}]
        assert "green" in streamed(stack, body).lower()


@SEEING
@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(saved(square("red"))[:300]), "damaged"),
        ("data:image/png,hello", "base64"),
        (__file__, "never read"),
        (f"file://{__file__}", "never read"),
    ],
    ids=["truncated", "not-base64", "path", "file-url"],
)
def test_a_bad_image_is_the_callers_error(stack, model, url, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        stack.openai.chat.completions.create(**ask(model, image_part(url), "What is it?"), stream=True)


def test_a_job_goes_to_the_first_model_of_its_kind_and_never_to_another(stack):
    assert stack.run(ask(None, shape("red"), "What is it?"), kind="vision")["model"] == "vlm"
    for body in (ask("gguf", shape("red"), "What is it?"), ask("flux", "Hello")):
        with pytest.raises(openai.BadRequestError, match="does not take"):
            stack.openai.chat.completions.create(**body)


def test_the_commands_caption_photos_and_draw_a_file_of_prompts(stack, tmp_path):
    def run(*arguments):
        done = inferq(*arguments, "--url", stack.url, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "photos").mkdir()
    for name, colour in {"2.PNG": "red", "10.png": "blue"}.items():
        (tmp_path / "photos" / name).write_bytes(saved(square(colour)))
    question = ["--prompt", "What colour is the square?", "--choices", "Red,Blue", "--low-detail", "-m", "vlm"]
    run("batch", "photos", *question, "-o", "out.csv")
    assert (tmp_path / "out.csv").read_text("utf-8-sig").split() == ["file,answer,error", "2.PNG,Red,", "10.png,Blue,"]
    (tmp_path / "prompts.txt").write_text("a fox\na hen\n")
    run("batch", "prompts.txt", "-o", "drawn")
    sizes = {path.name: Image.open(path).size for path in (tmp_path / "drawn").glob("*.png")}
    assert sizes == {"0001-a-fox.png": (64, 64), "0002-a-hen.png": (64, 64)}
