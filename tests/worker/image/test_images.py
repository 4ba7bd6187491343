"""Image jobs through the real stack and stable-diffusion.cpp, on a generated checkpoint."""

import base64
import io
import json
import math
import os
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
import stable_diffusion_cpp
from PIL import Image
from safetensors.numpy import save_file

from harness import Stack, inferq, jsonl, line, until
from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.diffusion.families import name_of, recognise
from inferq_worker.engines.loading import load_model
from inferq_worker.image.planner import Planner
from inferq_worker.machine.placement import Share
from subjects.diffusion import save_checkpoint, save_parts

ENDPOINT = "/v1/images/generations"
DEFAULTS = {"size": "32x16", "steps": 2}
# Many minutes of work.
ENDLESS = {"prompt": "a glacier", "steps": 500, "n": 10, "size": "256x256"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("checkpoint") / "tiny.safetensors")


def models(source):
    return {"tiny": {"source": source, "engine": "stable-diffusion", "threads": 1, "defaults": DEFAULTS}}


@pytest.fixture(scope="module")
def stack(tmp_path_factory, checkpoint):
    stack = Stack(tmp_path_factory.mktemp("images"), models(checkpoint))
    try:
        yield stack.start()
    finally:
        stack.stop()
    log = stack.log.read_text()
    assert [word for word in ("Traceback", "a fox", "glacier", "lora") if word in log] == []


@pytest.fixture
def load():
    loaded = []

    def load(source, **settings):
        loaded.append(load_model(ModelSettings(source=str(source), engine="stable-diffusion", **settings), Share(1, 0)))
        return loaded[-1]

    yield load
    for model in loaded:
        model.stop()


def generate(stack, prompt="a fox", **fields):
    return stack.openai.images.generate(model="tiny", prompt=prompt, extra_body=fields)


def png(stack, **fields):
    return base64.b64decode(generate(stack, **{"seed": 1, **fields}).data[0].b64_json)


def draw(model):
    *_, (image,) = model.draw(Planner(model, DEFAULTS).plan({"prompt": "a fox", "seed": 1}))
    return image


def picture(data):
    return Image.open(io.BytesIO(data))


def start_endless(stack):
    job_id = stack.submit(ENDLESS, "image")
    with stack.subscribe(job_id) as events:
        next(event for event in events if event["event"] == "progress")
    return job_id


def worker_and_child(stack):
    (worker,) = stack.children("inferq_worker")
    (child,) = worker.children()
    return worker, child


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_the_answer_is_openais_with_a_seed_that_draws_the_image_again(stack):
    answer, other = generate(stack), generate(stack)
    assert answer.to_dict().keys() == {"id", "created", "model", "output_format", "size", "data"}
    assert (answer.model, stack.job(answer.id)["kind"]) == ("tiny", "image")
    (image,) = answer.data
    assert image.seed != other.data[0].seed
    data = png(stack, seed=image.seed)
    assert data == base64.b64decode(image.b64_json)
    assert (picture(data).format, picture(data).size, picture(data).info) == ("PNG", (32, 16), {})


def test_every_field_changes_the_image(stack):
    changes = [{}, {"prompt": "a hen"}, {"seed": 0}, {"steps": 3}, {"sampler": "euler_a"}, {"guidance": 3}]
    changes.append({"guidance": 3, "negative_prompt": "a hen"})
    assert len({png(stack, **change) for change in changes}) == len(changes)


def test_guidance_0_means_none(stack):
    assert png(stack, guidance=0) == png(stack, guidance=1)


def test_n_images_have_consecutive_seeds_and_urls_that_last_as_long_as_the_job(stack):
    answer = generate(stack, n=2, seed=0, response_format="url")
    assert [(image.seed, image.b64_json) for image in answer.data] == [(0, None), (1, None)]
    assert answer.data[1].url == f"{stack.url}/v1/jobs/{answer.id}/images/1.png"
    for image in answer.data:
        response = stack.http.get(image.url)
        assert (response.headers["content-type"], response.content) == ("image/png", png(stack, seed=image.seed))
    assert stack.http.get(f"/v1/jobs/{answer.id}/images/2.png").status_code == 404
    stack.http.delete(f"/v1/jobs/{answer.id}").raise_for_status()
    assert stack.http.get(answer.data[0].url).status_code == 404


@pytest.mark.parametrize("sampler", ["euler", "heun"])
def test_each_step_is_one_progress_event_live_and_afterwards(stack, sampler):
    job_id = stack.submit({"prompt": "a fox", "steps": 3, "n": 2, "sampler": sampler}, "image")
    for events in (stack.events(job_id), stack.events(job_id)):
        progress = [event["data"] for event in events if event["event"] == "progress"]
        assert progress == [{"step": step, "steps": 3, "image": image} for image in (0, 1) for step in (1, 2, 3)]
        assert events[-1]["data"]["status"] == "succeeded"


def test_a_size_is_exact_or_refused_with_the_valid_ones(stack):
    for size in ("100x100", "0x0", "99999x99999", "16x2064", "2048x2048"):
        with pytest.raises(openai.BadRequestError, match="multiple of 16 from 16 to 2048") as refusal:
            generate(stack, size=size)
        assert refusal.value.param == "size"
    assert [picture(png(stack, size=size)).size for size in ("16x48", "auto")] == [(16, 48), (32, 16)]


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("sampler", "default", "euler, euler_a, heun"),
        ("negative_prompt", "a hen", "guidance is above 1"),
        ("style", "vivid", "not supported"),
        ("prompt", "x" * 4001, "4000"),
    ],
    ids=lambda value: value[:16],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(stack, field, value, reason):
    with pytest.raises(openai.BadRequestError, match=reason) as refusal:
        generate(stack, **{field: value})
    assert refusal.value.param == field


def test_a_lora_tag_stays_text_and_opens_no_file(stack, tmp_path):
    path = tmp_path / "lora.safetensors"
    tag = f"<lora:{path}:1>"
    requests = [{"prompt": f"a fox{tag}"}, {"guidance": 2, "negative_prompt": tag}]
    without_file = [png(stack, **request) for request in requests]
    assert without_file[0] != png(stack)
    assert without_file[1] != png(stack, guidance=2)
    # Opening a pipe that nobody writes to would never return.
    os.mkfifo(path)
    assert [png(stack, **request) for request in requests] == without_file


def test_an_emphasis_that_is_not_a_number_stays_text(stack):
    assert png(stack, prompt=f"(a fox:.) (a hen:{'9' * 50})") != png(stack)


def test_a_batch_draws_its_lines_without_progress_and_a_bad_line_fails_alone(stack, tmp_path):
    bodies = [{"seed": 1}, {"size": "100x100"}, {"seed": 1, "response_format": "url"}]
    lines = [line(n, {"prompt": "a fox", **body}, ENDPOINT) for n, body in enumerate(bodies)]
    batch = stack.run_batch(lines, endpoint=ENDPOINT)
    inline, linked = (record["response"]["body"] for record in stack.records(batch.output_file_id))
    assert base64.b64decode(inline["data"][0]["b64_json"]) == png(stack)
    assert stack.http.get(linked["data"][0]["url"]).content == png(stack)
    assert [record["error"]["param"] for record in stack.records(batch.error_file_id)] == ["size"]
    assert "progress" not in [event["event"] for event in stack.events(inline["id"])]

    (tmp_path / "in.jsonl").write_bytes(jsonl(lines[:1]))
    assert inferq("batch", "in.jsonl", "-o", "out.jsonl", "--url", stack.url, cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["data"] == inline["data"]


def test_a_cancel_kills_the_drawing_and_the_waiting_jobs_run_by_priority(stack):
    endless = start_endless(stack)
    _, child = worker_and_child(stack)
    waiting = {priority: stack.submit({"prompt": "a fox"}, "image", priority=priority) for priority in (7, 1, 4)}
    unwanted = stack.submit(ENDLESS, "image", priority=0)
    with stack.subscribe(unwanted) as events:
        next(event for event in events if event["data"].get("status") == "running")
    for job_id in (unwanted, endless):
        stack.http.post(f"/v1/jobs/{job_id}/cancel").raise_for_status()
    jobs = sorted(map(stack.ended, waiting.values()), key=lambda job: job["finished_at"])
    assert [(job["priority"], job["status"]) for job in jobs] == [(1, "succeeded"), (4, "succeeded"), (7, "succeeded")]
    assert (stack.job(endless)["status"], gone(child)) == ("cancelled", True)


def test_a_timeout_kills_the_drawing_and_the_next_is_unharmed(stack):
    before, (_, child) = png(stack), worker_and_child(stack)
    job = stack.run(ENDLESS, kind="image", timeout_s=0.3)
    assert (job["status"], job["error"]["code"]) == ("failed", "timeout")
    assert (png(stack), gone(child)) == (before, True)


def test_a_crash_fails_that_job_alone(stack):
    doomed = start_endless(stack)
    waiting = stack.submit({"prompt": "a fox"}, "image")
    worker, child = worker_and_child(stack)
    child.send_signal(signal.SIGSEGV)
    job = stack.ended(doomed)
    assert (job["error"]["code"], job["attempts"]) == ("engine_error", 1)
    assert "Segmentation fault" in job["error"]["message"]
    assert (stack.ended(waiting)["status"], gone(worker)) == ("succeeded", False)


def test_a_crash_between_jobs_fails_none(stack):
    before, (_, child) = png(stack), worker_and_child(stack)
    child.kill()
    until(lambda: gone(child))
    assert png(stack) == before


def test_the_drawing_dies_with_a_killed_worker(stack):
    job_id = start_endless(stack)
    worker, child = worker_and_child(stack)
    worker.kill()
    until(lambda: gone(child), timeout_s=30)
    stack.http.post(f"/v1/jobs/{job_id}/cancel").raise_for_status()
    assert picture(png(stack)).size == (32, 16)


def test_a_truncated_file_ends_a_job_that_will_not_wait_with_the_reason(new_stack, checkpoint, tmp_path):
    broken = tmp_path / "broken.safetensors"
    broken.write_bytes(checkpoint.read_bytes()[:5_000_000])
    job = (
        new_stack(models(broken)).start(wait_for="/health").run({"prompt": "a fox"}, kind="image", wait_for_model=False)
    )
    assert job["error"]["code"] == "model_load_failed"
    assert "broken.safetensors" in job["error"]["message"]


def test_a_gguf_with_components_draws_and_each_bad_component_is_named(load, checkpoint, tmp_path):
    parts = {name: str(path) for name, path in save_parts(tmp_path).items()}
    diffusion, gguf, junk = parts.pop("diffusion"), tmp_path / "diffusion.gguf", tmp_path / "junk.safetensors"
    assert draw(load(diffusion, components=parts)) == draw(load(checkpoint))
    q8_0 = stable_diffusion_cpp.GGMLType.SD_TYPE_Q8_0
    assert stable_diffusion_cpp.convert(diffusion.encode(), b"", bytes(gguf), q8_0, b"", False)
    assert picture(draw(load(gguf, components=parts))).getcolors(maxcolors=16) is None
    junk.write_text("not a model")
    for components, reason in [
        ({**parts, "t5xxl": str(tmp_path / "typo.gguf")}, r"no file .*typo\.gguf"),
        ({**parts, "t5xxl": str(junk)}, r"junk\.safetensors"),
        ({"llm": parts["llm"]}, "first_stage_model.* not in model file"),
    ]:
        with pytest.raises(InferqError, match=reason):
            load(gguf, components=components)


@pytest.mark.parametrize("tensor", ["img_in.weight", "conv_out.weight"])
def test_a_flat_image_from_nan_is_an_error(load, tmp_path, tensor):
    with pytest.raises(InferqError, match="NaN"):
        draw(load(save_checkpoint(tmp_path / "nan.safetensors", {tensor: math.nan})))


def test_a_flat_image_from_sound_weights_is_an_image(load, tmp_path):
    model = load(save_checkpoint(tmp_path / "black.safetensors", {"conv_out.bias": -100}))
    assert picture(draw(model)).getcolors() == [(32 * 16, (0, 0, 0))]


def test_the_request_overrides_the_configuration_which_overrides_the_family(load, checkpoint):
    model = load(checkpoint)
    drawing = Planner(model, {"steps": 9, "sampler": "heun"}).plan({"prompt": "a fox", "sampler": "lcm"})
    assert (drawing.width, drawing.guidance, drawing.steps, drawing.sampler) == (1024, 1, 9, "lcm")
    for name, value in {"size": "100x100", "sampler": "none", "temperature": 1}.items():
        with pytest.raises(InferqError, match=rf"Bad setting defaults\.{name}"):
            Planner(model, {name: value})


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("Version: SD 1.x ", ("512x512", 20, 64, False)),
        ("Version: SDXL ", ("1024x1024", 25, 64, False)),
        ("Version: Flux \nguidance_embed = false", ("1024x1024", 4, 8, False)),
        ("Version: Flux \nguidance_embed = true", ("1024x1024", 28, 8, True)),
    ],
)
def test_families_too_large_to_generate_are_told_apart(log, expected):
    family = recognise(log)
    assert (family.size, family.steps, family.grid_px, family.embeds_guidance) == expected


@pytest.mark.parametrize(
    ("version", "source", "expected"),
    [
        ("Flux.2 klein", "/base/flux-2-klein-4b.safetensors", (1024, 4, 1)),
        ("Flux.2 klein", "FLUX.2-klein-9B-base-Q4_0.gguf", (1024, 20, 4)),
        ("Flux.2 klein", "owner/FLUX.2-klein-base-4B/diffusion_pytorch_model.safetensors", (1024, 20, 4)),
        ("Z-Image", "z_image_turbo-Q3_K.gguf", (1024, 8, 1)),
        ("Z-Image", "/turbo/z_image_bf16.safetensors", (1024, 20, 5)),
        ("Z-Image", "z_image_de_turbo_v1.safetensors", (1024, 20, 5)),
        ("Ernie Image", "ernie-image-turbo.safetensors", (1024, 8, 1)),
        ("Ernie Image", "ernie-image-UD-Q4_K_M.gguf", (1024, 20, 5)),
        ("Qwen Image", "qwen-image-Q8_0.gguf", (1024, 20, 2.5)),
        ("SD3.x", "sd3.5_large_turbo.safetensors", (1024, 4, 1)),
        ("SDXL", "sd_xl_base_1.0.safetensors", (1024, 25, 7)),
        ("SDXL", "sd_xl_turbo_1.0_fp16.safetensors", (512, 4, 1)),
        ("SDXL", "sdxl_lightning_8step.safetensors", (1024, 8, 1)),
        ("SD 2.x", "sd_turbo.safetensors", (512, 4, 1)),
        ("SD 1.x", "mine-2008steps.safetensors", (512, 20, 7)),
    ],
)
def test_a_distilled_model_is_told_from_its_parent_by_its_name(version, source, expected):
    family = recognise(f"Version: {version} ", name_of(source, Path(source)))
    assert (int(family.size.split("x")[0]), family.steps, family.guidance) == expected


def test_klein_base_draws_with_guidance_and_so_reads_a_negative_prompt(load, checkpoint, tmp_path):
    (path := tmp_path / "flux-2-klein-base-4b.safetensors").symlink_to(checkpoint)
    drawing = Planner(load(path), {}).plan({"prompt": "a fox", "negative_prompt": "a hen"})
    assert (drawing.steps, drawing.guidance) == (20, 4)


def test_a_lora_is_not_a_model(load, tmp_path):
    save_file({"lora_unet_mid_block.lora_down.weight": np.zeros((1, 1))}, tmp_path / "style.safetensors")
    with pytest.raises(InferqError, match="holds a LoRA"):
        load(tmp_path / "style.safetensors")


def test_flash_attention_and_offloading_draw_about_the_same_image(load, checkpoint):
    plain, lean = (draw(load(checkpoint, flash_attention=on, offload=on)) for on in (False, True))
    difference = np.subtract(*(np.asarray(Image.open(io.BytesIO(png)), float) for png in (plain, lean)))
    assert np.abs(difference).mean() < 2
