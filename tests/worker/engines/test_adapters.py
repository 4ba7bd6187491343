"""An adapter gives the logits that peft computes with it unmerged, or is refused."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from inferq_shared.errors import InferqError
from inferq_worker.engines.base import Feed
from inferq_worker.engines.hf.packed import PackedEngine
from subjects import checkpoints
from subjects.checkpoints import TOKENS, distance, edit_json, logits_of, read, save_model, with_transformers
from subjects.subject import load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
# Merged weights are rounded to float16. bfloat16 would be several times further off.
ROUNDING = 2e-3
ATTENTION = ["q_proj", "v_proj"]
TIED = {"tie_word_embeddings": True}


def save_adapter(folder, model, config=None):
    """Returns peft's own model, with the adapter's weights made random."""
    adapted = peft.get_peft_model(model, config or peft.LoraConfig(r=4, lora_alpha=12, target_modules=ATTENTION))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += 0.03 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize(
    ("design", "config"),
    [
        ({}, peft.LoraConfig(target_modules="all-linear", use_rslora=True, rank_pattern={"v_proj": 2})),
        ({}, peft.LoraConfig(target_modules=ATTENTION, use_dora=True, lora_dropout=0.5, task_type="CAUSAL_LM")),
        ({}, peft.LoraConfig(target_modules=ATTENTION, modules_to_save=["lm_head", "input_layernorm"])),
        ({}, peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
        (TIED, peft.LoraConfig(target_modules=["lm_head"])),
        (TIED, peft.LoraConfig(target_modules=["embed_tokens"])),
        (TIED, peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True)),
        (TIED, peft.LoraConfig(target_modules=ATTENTION, modules_to_save=["embed_tokens"])),
        (TIED, peft.LoraConfig(target_modules=ATTENTION, trainable_token_indices=TOKENS[0, :4].tolist())),
        ({"model_type": "gpt2"}, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)),
        ({"model_type": "qwen3_moe"}, peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])),
    ],
    ids=lambda value: "" if isinstance(value, dict) else type(value).__name__,
)
def test_an_adapters_own_folder_gives_pefts_logits(tmp_path, design, config):
    base = save_model(tmp_path / "base", **design)
    adapted = save_adapter(tmp_path / "adapter", with_transformers(base), config)
    assert distance(with_transformers(base), adapted) > 10 * ROUNDING
    assert distance(read(tmp_path / "adapter", pack=False), adapted) < 1e-5
    assert distance(read(tmp_path / "adapter"), adapted) < ROUNDING


def test_an_adapter_beside_full_weights_is_packed_and_counts_in_their_identity(tmp_path):
    plain = load(save_model(tmp_path), device="cpu")
    expected = logits_of(save_adapter(tmp_path, with_transformers(tmp_path)))[-1]
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/gone")
    model = load(tmp_path, device="cpu")
    actual = torch.from_numpy(model.engine.feed([Feed(0, 0, TOKENS[0].tolist(), 1)])[0])
    assert isinstance(model.engine, PackedEngine)
    assert (actual - expected).norm() / expected.norm() < ROUNDING
    assert model.weights_id != plain.weights_id


def test_an_adapter_brings_its_added_tokens_its_template_and_its_sampling(tmp_path):
    base, adapter = save_model(tmp_path / "base"), tmp_path / "adapter"
    grown = with_transformers(base)
    grown.resize_token_embeddings(258, mean_resizing=False)
    adapted = save_adapter(adapter, grown)
    checkpoints.save_tokenizer(adapter, template=None, added=["<new>"])
    edit_json(adapter / "tokenizer_config.json", chat_template="{{ messages[0].content }}<new>")
    (adapter / "generation_config.json").write_text('{"top_k": 7}')
    assert distance(read(adapter), adapted) < ROUNDING
    model = load(adapter, device="cpu")
    assert (model.chat_template[-5:], model.vocabulary.encode("<new>", controls=True)) == ("<new>", [257])
    assert model.defaults == {"top_k": 7}
    for file in (base / "model.safetensors", adapter / "adapter_model.safetensors"):
        before = model.weights_id
        file.touch()
        model = load(adapter, device="cpu")
        assert model.weights_id != before


def test_the_setting_puts_an_adapter_on_a_base_of_ones_choice_even_a_quantised_one(tmp_path):
    base, adapter = save_model(tmp_path / "base"), tmp_path / "adapter"
    adapted = save_adapter(adapter, checkpoints.quantize(base, *checkpoints.awq()))
    for named, reason in [(None, "names no base"), ("/gone", "no folder /gone"), (str(adapter), "only one")]:
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=named)
        with pytest.raises(InferqError, match=reason):
            read(adapter)
    assert distance(read(base, pack=False, adapter=str(adapter)), adapted) < 1e-5
    with pytest.raises(InferqError, match=r"has no adapter_config\.json"):
        read(base, adapter=str(base))


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"num_hidden_layers": 1}, r"does not fit this LlamaForCausalLM: they differ in .*layers\.1"),
        ({"num_hidden_layers": 3}, r"does not fit this LlamaForCausalLM: they differ in .*layers\.2"),
        ({"hidden_size": 32}, "another model.*size mismatch"),
        ({"model_type": "gpt2"}, "another model.*_proj"),
    ],
)
def test_an_adapter_for_another_model_is_refused(tmp_path, other, reason):
    save_adapter(tmp_path / "adapter", with_transformers(save_model(tmp_path / "base")))
    with pytest.raises(InferqError, match=reason):
        read(save_model(tmp_path / "other", **other), adapter=str(tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "activated LoRA"),
        (peft.LoraConfig(task_type="FEATURE_EXTRACTION"), "FEATURE_EXTRACTION"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, config, reason):
    save_adapter(tmp_path, with_transformers(save_model(tmp_path)), config)
    with pytest.raises(InferqError, match=reason):
        read(tmp_path)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_is_refused(tmp_path, name):
    save_adapter(tmp_path, with_transformers(save_model(tmp_path)))
    (tmp_path / name).unlink()
    with pytest.raises(InferqError, match=f"holds an adapter, but lacks its {name}"):
        read(tmp_path)


def test_an_adapter_among_the_models_own_tensors_is_refused(tmp_path):
    base = save_model(tmp_path / "base")
    save_adapter(tmp_path, with_transformers(base))
    tensors = load_file(base / "model.safetensors") | load_file(tmp_path / "adapter_model.safetensors")
    save_file(tensors, tmp_path / "both")
    shutil.move(tmp_path / "both", base / "model.safetensors")
    with pytest.raises(InferqError, match="lora_A"):
        read(base)
