"""A wrong folder or file is told what is wrong with it, in one line."""

import json
import shutil

import pytest
import torch

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.loading import load_runner
from inferq_worker.machine.placement import Share
from subjects.checkpoints import TEMPLATE, edit_json, save_model
from subjects.gguf_designs import save_qwen2, write_gguf
from subjects.subject import load

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
SHARD = "model-00002-of-*"


def refusal(source, **settings):
    with pytest.raises(InferqError) as error:
        load(source, **settings)
    assert "\n" not in error.value.message and len(error.value.message) < 400 + 2 * len(str(source))
    return error.value.message


def write(pattern, text):
    return lambda folder: next(folder.glob(pattern)).write_text(text)


def remove(*patterns):
    return lambda folder: [file.unlink() for pattern in patterns for file in folder.glob(pattern)]


def cut(pattern, length):
    return lambda folder: (file := next(folder.glob(pattern))).write_bytes(file.read_bytes()[:length])


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def replace_config(**config):
    return write("config.json", json.dumps(config))


def without_vocabulary(tokenizer_class, *left):
    def change(folder):
        edit_json(folder / "tokenizer_config.json", tokenizer_class=tokenizer_class)
        (folder / "tokenizer.json").unlink()
        for name in left:
            (folder / name).write_text("{}")

    return change


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("sharded"), shard="80KB")


MISTAKES = {
    "is a git-lfs pointer": [write(SHARD, POINTER), write("tokenizer.json", POINTER)],
    "safetensors is damaged or incomplete": [cut(SHARD, -1), cut(SHARD, 100), cut(SHARD, 0)],
    "is a web page": [write(SHARD, "<!DOCTYPE html>\n<html>")],
    "shards, such as model-00002": [remove(SHARD)],
    "not the index.json": [remove("*.index.json")],
    "has no weights": [remove("model*")],
    "has no config.json": [remove("config.json")],
    "json is not valid JSON": [cut(name, 20) for name in ("config.json", "generation_config.json", "tokenizer.json")],
    "has no vocabulary": [
        remove("tokenizer*"),
        remove("tokenizer.json"),
        without_vocabulary("LlamaTokenizer"),
        without_vocabulary("Qwen2Tokenizer", "vocab.json"),
    ],
    "is an encoder-decoder": [replace_config(model_type=name) for name in ("t5", "bart", "whisper")],
    "is an encoder.": [
        replace_config(model_type="bert"),
        replace_config(model_type="gemma3_text", use_bidirectional_attention=True),
    ],
    "is a LlamaForSequenceClassification": [configure(architectures=["LlamaForSequenceClassification"])],
    "is not one that writes text": [replace_config(model_type="vit"), replace_config(model_type="clip")],
    "does not know the model type 'llama9'": [configure(model_type="llama9")],
    "has no model_type": [replace_config()],
    "set trust_remote_code": [configure(model_type="mine", auto_map={"AutoConfig": "mine.Config"})],
    "Could not read the model's config.json": [configure(hidden_size="wide")],
    "The weights do not fit config.json: model.layers.0.mlp": [configure(intermediate_size=128)],
    "lacks 9 of a LlamaForCausalLM's weights": [configure(num_hidden_layers=3)],
    "part of a diffusers pipeline": [replace_config(_diffusers_version="0.30.0")],
}


@pytest.mark.parametrize(("reason", "spoil"), [(reason, way) for reason, ways in MISTAKES.items() for way in ways])
def test_a_spoiled_folder_is_diagnosed(sharded, tmp_path, reason, spoil):
    shutil.copytree(sharded, tmp_path, dirs_exist_ok=True)
    spoil(tmp_path)
    assert reason in refusal(tmp_path)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ([], "has no weights"),
        (["model_index.json", "unet/config.json", "v1-5.safetensors"], "diffusers pipeline"),
        (["config.json", "a-mmproj.gguf", "m-Q4_K_M.gguf"], "such as {}/m-Q4_K_M.gguf"),
        (["world.pth"], "such as {}/world.pth"),
        (["checkpoint-9/adapter_config.json"], "holds one: checkpoint-9"),
        (["refs/main", "snapshots/abc/config.json"], "holds one: snapshots/abc"),
        (["config.json", "onnx/model.onnx"], "has no weights in a format that transformers reads"),
    ],
)
def test_a_folder_of_something_else_is_named_for_what_it_is(tmp_path, files, reason):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    assert reason.format(tmp_path) in refusal(tmp_path)


def test_one_of_a_models_files_is_not_its_folder(sharded):
    for file in (sharded / "config.json", next(sharded.glob(SHARD))):
        assert "model's folder" in refusal(file)


@pytest.mark.parametrize("name", ["m.gguf", "m.pth", "m.safetensors", "m.ckpt"])
def test_every_engine_knows_a_git_lfs_pointer(tmp_path, name):
    (tmp_path / name).write_text(POINTER)
    assert refusal(tmp_path / name).startswith(f"{tmp_path / name} is a git-lfs pointer")


def test_a_pointer_is_found_among_a_ggufs_parts_and_as_its_mmproj(tmp_path):
    first, second = tmp_path / "m-00001-of-00002.gguf", tmp_path / "m-00002-of-00002.gguf"
    shutil.copy(model := save_qwen2(tmp_path, {}), first)
    for pointer in (second, mmproj := tmp_path / "mmproj.gguf"):
        pointer.write_text(POINTER)
    assert refusal(first).startswith(f"{second} is a git-lfs pointer")
    assert refusal(model, mmproj=str(mmproj)).startswith(f"{mmproj} is a git-lfs pointer")


def test_a_cut_torch_file_is_incomplete(tmp_path):
    torch.save({"a": torch.ones(999)}, tmp_path / "m.pth")
    cut("m.pth", -100)(tmp_path)
    assert "m.pth is damaged or incomplete" in refusal(tmp_path / "m.pth")


def test_a_gguf_that_is_no_causal_model_is_named_for_what_it_is(tmp_path):
    lora = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}
    assert "is a LoRA adapter" in refusal(write_gguf(tmp_path / "lora.gguf", "llama", lora))
    assert 'engine = "stable-diffusion"' in refusal(write_gguf(tmp_path / "flux.gguf", "flux", {}))
    assert "is an encoder" in refusal(save_qwen2(tmp_path, {"qwen2.attention.causal": False}))


@pytest.mark.parametrize(
    ("source", "engine"),
    [
        ("unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL", "llama-cpp"),
        ("owner/model:i1-IQ3_XXS", "llama-cpp"),
        ("owner/model:q8_0", "llama-cpp"),
        ("/runs/2026-01-02T12:30-final", "transformers"),
    ],
)
def test_a_quantisation_tag_implies_llama_cpp(source, engine):
    assert ModelSettings(source=source).engine == engine


def test_a_model_takes_chats_only_if_it_has_a_template(tmp_path):
    def kinds(**settings):
        return load_runner(ModelSettings(source=str(tmp_path), device="cpu", **settings), Share(1, 2**24)).kinds

    save_model(tmp_path, "gpt2")
    (tmp_path / "chat_template.jinja").unlink()
    assert (kinds(), kinds(chat_template=TEMPLATE)) == (("completion",), ("chat", "completion"))
