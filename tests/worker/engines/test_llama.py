"""The llama-cpp engine, beyond what the conformance suite asks of every engine."""

import base64
import ctypes
import io
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import llama_cpp
import numpy as np
import psutil
import pytest
from llama_cpp import mtmd_cpp
from PIL import Image, ImageDraw

from inferq_shared.errors import InferqError
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import Feed
from inferq_worker.engines.common.sizing import kv_budget_bytes
from inferq_worker.engines.llama import native
from inferq_worker.engines.llama.load import _kv_budget
from inferq_worker.engines.llama.native import Handle
from inferq_worker.engines.llama.sizes import Footprint, choose_sizes
from inferq_worker.engines.llama.vocabulary import LlamaVocabulary
from inferq_worker.machine.placement import Share
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.picture import Picture, Tile
from inferq_worker.text.prompts.prompt import PromptFormat
from llama_source import source
from subjects import gguf_designs
from subjects.llama import load_gguf, smollm2_file, smolvlm_files, tiny_file, tiny_split_folder, tiny_vision_files

ROOT = Path(__file__).parents[3]
TOKENS = np.random.default_rng(0).integers(100, 40000, 1000).tolist()
MEMORIES = ["llama", "gemma3", "lfm2", "mamba"]


def assert_close(actual, expected):
    assert np.linalg.norm(actual - np.array(expected)) < 1e-3 * np.linalg.norm(expected)


def alone(engine, tokens, tiles=None):
    logits = engine.feed([Feed(engine.slots - 1, 0, tokens, 1, tiles or {})])[0].copy()
    engine.free(engine.slots - 1)
    return logits


def said(sequence):
    return "".join(delta["content"] for delta in sequence.deltas)


def run(model, prompts, tiles=None, max_tokens=12):
    scheduler = Scheduler(model.engine, step_tokens=64)
    request = CompletionRequest(prompt="-", temperature=0, max_tokens=max_tokens)
    sequences = [Sequence(model, request, prompt) for prompt in prompts]
    for sequence in sequences:
        sequence.tiles = tiles or {}
        scheduler.add(sequence)
    while scheduler.busy:
        scheduler.step()
    assert [sequence.error for sequence in sequences] == [None] * len(prompts)
    return sequences


@pytest.fixture(scope="module")
def smollm2():
    return load_gguf(smollm2_file())


def test_it_chats_by_the_files_template(smollm2):
    request = ChatRequest(messages=[{"role": "user", "content": "What is the capital of France?"}])
    [sequence] = run(
        smollm2, [PromptFormat(smollm2, ModelSettings(source="none")).prompts(request)[0].tokens], max_tokens=40
    )
    assert ("Paris" in said(sequence), sequence.finish_reason) == (True, "stop")
    assert smollm2.template_variables == {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


def test_it_runs_quietly_and_without_torch():
    script = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.loading import load_model
from inferq_worker.engines.base import Feed
from inferq_worker.machine.placement import Share
model = load_model(ModelSettings(source={str(tiny_file("llama"))!r}, device="cpu"), Share(1, 2**26))
print(model.engine.feed([Feed(0, 0, [5, 6], 1)]).shape)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("(1, 49152)\n", "")


def vocabulary_of(name):
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    pointer = llama_cpp.llama_model_load_from_file(bytes(source() / "models" / f"ggml-vocab-{name}.gguf"), params)
    return LlamaVocabulary(Handle(pointer, llama_cpp.llama_model_free))


@pytest.mark.parametrize(
    ("name", "start", "end", "pads"),
    [("llama-spm", "<s>", "</s>", True), ("llama-bpe", "<|begin_of_text|>", "<|eot_id|>", False)],
)
def test_a_vocabulary_keeps_every_byte_and_knows_its_control_tokens(name, start, end, pads):
    vocabulary = vocabulary_of(name)
    for text in ["Привет\0 мир 🦙\n", "\0", "=" * 500, f"a{end}b"]:
        tokens = vocabulary.encode(text, controls=False)
        assert b"".join(vocabulary.pieces[token] for token in tokens).decode() == " " * pads + text
        assert not vocabulary.controls.intersection(tokens)
    assert vocabulary.encode("", controls=True) == []
    assert vocabulary.encode(start, controls=True) == [vocabulary.start_token]
    [end_token] = vocabulary.encode(end, controls=True)
    assert end_token in vocabulary.end_tokens & vocabulary.controls
    assert vocabulary.pads_first_word == pads


@pytest.mark.parametrize("name", ["falcon", "deepseek-llm"])
def test_a_very_long_word_does_not_crash_the_tokenizer(name):
    vocabulary = vocabulary_of(name)
    end = min(vocabulary.end_tokens)
    for unit in ["a", "я", "1", " ", "=", "\n/", "e\u0301"]:
        *tokens, last = vocabulary.encode(unit * 100_351 + vocabulary.pieces[end].decode(), controls=True)
        assert (b"".join(vocabulary.pieces[token] for token in tokens).decode(), last) == (unit * 100_351, end)


@pytest.mark.parametrize("name", MEMORIES)
def test_a_step_larger_than_a_batch_keeps_its_logits_in_order(name):
    engine = load_gguf(tiny_file(name), step_tokens=1).engine
    prompts = [TOKENS[:3], TOKENS[3:60], TOKENS[60:64], TOKENS[64:100]]
    expected = [alone(engine, prompt[:end]) for prompt in prompts for end in (-1, None)]
    assert_close(engine.feed([Feed(7 - n, 0, prompt, 2) for n, prompt in enumerate(prompts)]), expected)


@pytest.mark.parametrize("good_tokens", [1, 100], ids=["before-any-pass", "after-some-passes"])
@pytest.mark.parametrize("name", MEMORIES)
def test_a_failed_step_can_be_repeated(name, good_tokens):
    engine = load_gguf(tiny_file(name), step_tokens=16).engine
    empty = engine.free_tokens
    expected = [alone(engine, TOKENS[: 50 + good_tokens]), alone(engine, TOKENS[:51])]
    engine.feed([Feed(0, 0, TOKENS[:50], 0)])
    engine.share(0, 1, 50)
    good = Feed(0, 50, TOKENS[50 : 50 + good_tokens], 1)
    with pytest.raises(RuntimeError, match="invalid token"):
        engine.feed([good, Feed(1, 50, [10**6], 1)])
    assert engine.free_tokens == empty - 50
    assert_close(engine.feed([good, Feed(1, 50, TOKENS[50:51], 1)]), expected)
    engine.free(0)
    engine.free(1)
    assert engine.free_tokens == empty


@pytest.mark.parametrize("name", ["llama", "gemma3", "lfm2"])
def test_every_token_that_is_said_to_be_free_fits(name):
    engine = load_gguf(tiny_file(name), slots=2, context_tokens=256).engine
    expected = alone(engine, TOKENS[:201])
    engine.feed([Feed(0, 0, TOKENS[:200], 0)])
    engine.share(0, 1, 200)
    engine.feed([Feed(2, 0, TOKENS[: engine.free_tokens - 1], 0)])
    with pytest.raises(MemoryError):
        engine.feed([Feed(0, 200, TOKENS[:1], 1), Feed(1, 200, TOKENS[:1], 1)])
    assert_close(engine.feed([Feed(1, 200, TOKENS[200:201], 1)])[0], expected)
    assert engine.free_tokens == 0


@pytest.mark.parametrize("name", MEMORIES)
def test_more_jobs_than_slots_get_the_answers_that_they_get_alone(name):
    model = load_gguf(tiny_file(name), slots=3, context_tokens=160)
    reference = load_gguf(tiny_file(name)).engine
    prompts = [TOKENS[: 40 * (n % 3)] + TOKENS[50 * n + 200 : 57 * n + 201] for n in range(10)]
    for prompt, sequence in zip(prompts, run(model, prompts), strict=True):
        logits = reference.feed([Feed(0, 0, sequence.tokens[:-1], len(sequence.tokens) - len(prompt))])
        answer = sequence.tokens[len(prompt) :]
        assert (logits.max(axis=1) - logits[np.arange(len(answer)), answer]).max() < 1e-3


def test_more_slots_than_llama_cpp_allows_become_as_many_as_it_does():
    engine = load_gguf(tiny_file("llama"), slots=500).engine
    expected = alone(engine, TOKENS[255:256])
    logits = engine.feed([Feed(slot, 0, TOKENS[slot : slot + 1], 1) for slot in range(engine.slots)])
    assert len(logits) == 256
    assert_close(logits[-1], expected)


def test_kv_cache_mb_is_counted_in_the_models_own_bytes():
    # 30 layers of keys and values, each 192 numbers of 2 bytes.
    assert load_gguf(smollm2_file(), kv_cache_mb=23).engine.free_tokens == pytest.approx(23 * 2**20 / 23040, rel=0.01)
    # 2 layers of 128 channels, each with 3 past inputs and 16 numbers of state, of 4 bytes.
    slots = load_gguf(tiny_file("mamba"), kv_cache_mb=1, slots=64).engine.slots
    assert slots == pytest.approx(2**20 / (2 * 128 * 19 * 4), abs=1)


@pytest.mark.parametrize(
    ("footprint", "options", "expected"),
    [
        ({}, {}, (128, 32768, 32768, True)),
        ({}, {"slots": 1}, (2, 8192, 8192, True)),
        ({}, {"context_tokens": 100_000}, (128, 100_000, 100_000, True)),
        ({}, {"kv_cache_mb": 1025}, (128, 1025 * 1024 - 1, 131072, True)),
        ({"window_tokens": 512}, {}, (128, 32768, 32768, False)),
        ({"window_tokens": 4096}, {"context_tokens": 2048}, (128, 32768, 2048, True)),
        ({"state_bytes": 2**26, "drops_tails": False}, {}, (8, 8192, 8192, False)),
        ({"state_bytes": 2**26, "drops_tails": False, "token_bytes": 0}, {}, (16, 16 * 8192, 8192, False)),
    ],
)
def test_sizes_follow_the_settings_and_the_kind_of_memory(footprint, options, expected):
    footprint = Footprint(1024, 1, True, 0, 131072)._replace(**footprint)
    settings = ModelSettings(source="a.gguf", **options)
    assert choose_sizes(footprint, settings, kv_budget_bytes(settings, Share(1, 2**30))) == expected


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"context_tokens": 10**6}, "takes at most 2048"),
        ({"context_tokens": 2048, "cache_bytes": 2**16}, "Raise kv_cache_mb"),
        ({"gpu_layers": 4}, "device is cpu"),
        ({"device": "cuda:99"}, "sees no GPU|invalid value for main_gpu"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(options, reason):
    with pytest.raises(InferqError, match=reason):
        load_gguf(tiny_file("llama"), **options)


def test_a_wrong_file_is_refused_with_llama_cpps_reason(tmp_path):
    path, data = tmp_path / "model.gguf", tiny_file("llama").read_bytes()
    for content, reason in [(data[:-1000], "corrupted or incomplete"), (b"<html>" * 9, "invalid magic"), (b"", "read")]:
        path.write_bytes(content)
        with pytest.raises(InferqError, match=reason):
            load_gguf(path)
    model, mmproj = smolvlm_files()
    with pytest.raises(InferqError, match="mmproj"):
        load_gguf(mmproj)
    with pytest.raises(InferqError, match="mismatch between text model"):
        load_gguf(tiny_file("llama"), mmproj=str(mmproj))
    with pytest.raises(InferqError, match="as this model's mmproj"):
        load_gguf(tiny_file("llama"), mmproj=str(model))


def test_a_split_file_loads_whole_and_every_part_counts_in_its_identity(tmp_path):
    whole = tiny_file("llama")
    shutil.copytree(tiny_split_folder(), tmp_path, dirs_exist_ok=True)
    *_, last = sorted(tmp_path.iterdir())
    model = load_gguf(last)
    assert_close(alone(model.engine, TOKENS[:9]), alone(load_gguf(whole).engine, TOKENS[:9]))
    assert load_gguf(tmp_path).weights_id == model.weights_id
    last.touch()
    assert load_gguf(tmp_path).weights_id != model.weights_id


def drawn(colour, size=(320, 240), low_detail=True):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse([size[0] // 4, size[1] // 5, 3 * size[0] // 4, 4 * size[1] // 5], fill=colour)
    file = io.BytesIO()
    image.save(file, "PNG")
    return Picture(file.getvalue(), low_detail)


def prompt_of(model, *parts):
    """Tokens and tiles for a mixture of texts and pictures."""
    encode, layout = model.vocabulary.encode, model.vision.layout
    items = [item for p in parts for item in (encode(p, controls=True) if isinstance(p, str) else layout(p))]
    tokens = [t for item in items for t in ([item.token] * item.length if isinstance(item, Tile) else [item])]
    return tokens, {item.token: item for item in items if isinstance(item, Tile)}


@pytest.fixture(scope="module")
def smolvlm():
    model, mmproj = smolvlm_files()
    return load_gguf(model, mmproj=str(mmproj))


@pytest.fixture
def encodings(monkeypatch):
    calls, encode = [], mtmd_cpp.mtmd_encode_chunk
    monkeypatch.setattr(mtmd_cpp, "mtmd_encode_chunk", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


def test_smolvlm_names_colours_and_encodes_each_picture_once(smolvlm, encodings):
    asked = [("red", ""), ("blue", ""), ("red", "Look. "), ("red", "")]
    question = "What color is the circle?<end_of_utterance>\nAssistant:"
    prompts = [prompt_of(smolvlm, f"<|im_start|>User:{lead}", drawn(colour), question) for colour, lead in asked]
    tiles = {token: tile for _, own in prompts for token, tile in own.items()}
    sequences = run(smolvlm, [tokens for tokens, _ in prompts], tiles)
    for (colour, _), sequence in zip(asked, sequences, strict=True):
        assert colour in said(sequence).lower()
    assert len(encodings) == 2
    assert sequences[-1].cached_tokens == len(prompts[-1][0]) - 1


def test_low_detail_is_smolvlms_overview_alone(smolvlm):
    def spelled(picture):
        pieces = smolvlm.vocabulary.pieces
        return "".join("#" if isinstance(p, Tile) else pieces[p].decode() for p in smolvlm.vision.layout(picture))

    overview = "<fake_token_around_image><global-img>#<fake_token_around_image>"
    full = spelled(drawn("red", low_detail=False))
    assert (full.count("#"), full.endswith(overview)) == (13, True)
    for size in [(320, 240), (1, 1), (5000, 1), (2, 3000)]:
        assert spelled(drawn("red", size)) == overview


@pytest.fixture(scope="module", params=["qwen2_vl", "gemma3"])
def tiny_vision(request):
    return tiny_vision_files(request.param)


def mtmds_own_logits(files, *parts, then=None):
    """Through mtmd's helper for a whole prompt, in a context of its own. The token `then` follows in its own pass."""
    llama = llama_cpp.Llama(str(files[0]), n_ctx=2048, n_threads=1, n_threads_batch=1, verbose=False)
    params = mtmd_cpp.mtmd_context_params_default()
    params.n_threads, params.warmup, params.use_gpu = 1, False, False
    mtmd = Handle(mtmd_cpp.mtmd_init_from_file(bytes(files[1]), llama.model, params), mtmd_cpp.mtmd_free)
    text = b"".join(part.encode() if isinstance(part, str) else mtmd_cpp.mtmd_default_marker() for part in parts)
    images = [part.pixels() for part in parts if isinstance(part, Picture)]
    data = [np.ctypeslib.as_ctypes(np.array(image).ravel()) for image in images]
    bitmaps = (ctypes.c_void_p * len(images))(
        *(mtmd_cpp.mtmd_bitmap_init(*image.size, pixels) for image, pixels in zip(images, data, strict=True))
    )
    chunks, prompt = mtmd_cpp.mtmd_input_chunks_init(), mtmd_cpp.mtmd_input_text(text, len(text), False, True)
    assert mtmd_cpp.mtmd_tokenize(mtmd.pointer, chunks, prompt, bitmaps, len(images)) == 0
    assert mtmd_cpp.mtmd_helper_eval_chunks(mtmd.pointer, llama.ctx, chunks, 0, 0, 512, True, ctypes.c_int()) == 0
    if then is not None:
        token = (llama_cpp.llama_token * 1)(then)
        assert llama_cpp.llama_decode(llama.ctx, llama_cpp.llama_batch_get_one(token, 1)) == 0
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),)).copy()


def test_slots_with_pictures_batch_share_and_rewind_to_mtmds_own_logits(tiny_vision, encodings):
    model = load_gguf(tiny_vision[0], mmproj=str(tiny_vision[1]), step_tokens=8)
    engine, empty = model.engine, model.engine.free_tokens
    start = ["One\n", drawn("red", low_detail=False), "\nand two"]
    both = [*start, "\n", drawn("blue", (200, 300), low_detail=False), "\nWhich is it?"]
    other = [*start, "\nNo more pictures."]
    (tokens, tiles), (other_tokens, _) = prompt_of(model, *both), prompt_of(model, *other)
    expected = [mtmds_own_logits(tiny_vision, *parts) for parts in (both, other)]
    fork = len(prompt_of(model, *start)[0])

    engine.feed([Feed(0, 0, tokens[:fork], 0, tiles)])
    assert engine.share(0, 1, fork) == fork
    assert engine.share(0, 2, tokens.index(next(iter(tiles))) + 5) == 0
    assert_close(engine.feed([Feed(0, fork, tokens[fork:], 1, tiles), Feed(1, fork, other_tokens[fork:], 1)]), expected)
    assert engine.free_tokens == empty - len(tokens) - len(other_tokens) + fork
    shared = engine.share(0, 2, fork)
    assert shared == (fork if engine.rewinds else 0)
    feeds = [Feed(1, fork, tokens[fork:], 1, tiles), Feed(0, fork, other_tokens[fork:], 1)]
    feeds.append(Feed(2, shared, tokens[shared:], 1, tiles))
    assert_close(engine.feed(feeds), [*expected, expected[0]])
    assert len(encodings) == 2


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (1500, 1500)])
def test_a_picture_of_any_shape_is_one_short_tile_at_low_detail(tiny_vision, size):
    model = load_gguf(tiny_vision[0], mmproj=str(tiny_vision[1]))
    tokens, tiles = prompt_of(model, drawn("red", size), "?")
    [tile] = tiles.values()
    assert tile.length <= 256
    assert np.isfinite(alone(model.engine, tokens, tiles)).all()


def documented(name):
    examples = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/models.md").read_text("utf-8"), re.DOTALL)
    [settings] = [models[name] for text in examples if name in (models := tomllib.loads(text)["models"])]
    return settings


@pytest.mark.parametrize(
    ("name", "design", "tile_lengths", "makers_prompt"),
    [
        (
            "moondream",
            gguf_designs.moondream,
            [729],
            ["<|endoftext|>", "\n\nBe brief.\n\nQuestion: What?\n\nAnswer: A dot.\n\nQuestion: Why?\n\nAnswer:"],
        ),
        (
            "minicpm-v",
            gguf_designs.minicpm_v,
            [64] * 3,
            [
                "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhat?",
                "<|im_end|>\n<|im_start|>assistant\nA dot.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n"
                "<|im_start|>assistant\n",
            ],
        ),
        (
            "cogvlm",
            gguf_designs.cogvlm,
            [1227],
            ["<s>", "Be brief.\nQuestion: What? Answer:A dot.\nQuestion: Why? Answer:"],
        ),
    ],
    ids=["moondream", "minicpm-v", "cogvlm"],
)
def test_the_documented_vision_models_get_their_makers_prompts_and_mtmds_logits(
    tmp_path, monkeypatch, name, design, tile_lengths, makers_prompt
):
    monkeypatch.chdir(ROOT)
    files, picture = design(tmp_path), drawn("red", (1000, 500), low_detail=False)
    settings = ModelSettings(**documented(name) | {"source": str(files[0]), "mmproj": str(files[1])})
    model = load_gguf(files[0], **settings.model_dump(exclude_unset=True, exclude={"source", "engine"}))
    image = {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(picture.data).decode()}"}}
    turns = ["Be brief.", [{"type": "text", "text": "What?"}, image], "A dot.", "Why?"]
    messages = [{"role": r, "content": c} for r, c in zip(["system", "user", "assistant", "user"], turns, strict=True)]
    [prompt] = PromptFormat(model, settings).prompts(ChatRequest(messages=messages))
    assert [tile.length for tile in prompt.tiles.values()] == tile_lengths
    # For CogVLM, llama.cpp's own logits are right only after a pass of one token.
    before, after = makers_prompt
    [last] = [token for token, piece in enumerate(model.vocabulary.pieces) if piece == after[-1].encode()]
    expected = mtmds_own_logits(files, before, picture, after[:-1], then=last)
    assert_close(alone(model.engine, prompt.tokens, prompt.tiles), expected)

    first, second = run(model, [prompt.tokens] * 2, prompt.tiles, max_tokens=4)
    assert (first.tokens, first.tokens[len(prompt.tokens)]) == (second.tokens, expected.argmax())
    assert second.cached_tokens > sum(tile_lengths)
    for size in [(1, 1), (5000, 1), (1500, 1500)]:
        tokens, tiles = prompt_of(model, drawn("red", size), "?")
        assert (len(tiles), np.isfinite(alone(model.engine, tokens, tiles)).all()) == (1, True)


def test_cogvlm_gives_each_job_of_a_step_its_own_logits(tmp_path):
    engine = load_gguf(gguf_designs.cogvlm(tmp_path)[0]).engine
    prompts = [[5, 6, 7], [9], [8, 7, 6, 5]]
    expected = []
    for prompt in prompts:
        *_, last = (engine.feed([Feed(7, n, [token], 1)])[0].copy() for n, token in enumerate(prompt))
        expected.append(last)
    feeds = [Feed(slot, 0, prompt, 1) for slot, prompt in enumerate(prompts)]
    assert_close(engine.feed([Feed(3, 0, [4, 4], 0), *feeds]), expected)


def test_a_devices_free_memory_is_read_from_ggml():
    native.start()
    cpu = 0
    assert native.free_device_bytes(cpu) == psutil.virtual_memory().total
    assert (native.free_device_bytes() is None) != llama_cpp.llama_supports_gpu_offload()


@pytest.mark.parametrize(("gpu_layers", "expected"), [(None, 500), (20, 1000), (2, 4210)])
def test_the_cache_is_sized_by_the_memory_that_its_layers_are_in(monkeypatch, gpu_layers, expected):
    monkeypatch.setattr(native, "free_device_bytes", lambda: 1000)
    monkeypatch.setattr(llama_cpp, "llama_model_n_layer", lambda _: 40)
    settings = ModelSettings(source="a.gguf", gpu_layers=gpu_layers)
    assert _kv_budget(SimpleNamespace(pointer=None), settings, Share(1, 4000), gpu=True) == expected
