"""Embedders and cross-encoders through transformers, against the stock model on one input at a time."""

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines import kernels
from inferq_worker.engines.base import EmbeddingModel
from inferq_worker.engines.hf.pooling.fused import FusedLayer
from inferq_worker.engines.weights.checkpoints import checkpoint_files
from inferq_worker.engines.weights.modules import pooling_kind
from subjects.checkpoints import edit_json, save_model
from subjects.embedders import TEXTS, load, outputs, save_cross_encoder, save_modules, save_trunk, stock, unit, write

DECODER = {"num_key_value_heads": 1, "head_dim": 32}
DESIGNS = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1},
    "distilbert": {"hidden_dim": 96},
    "modernbert": {"local_attention": 16, "global_attn_every_n_layers": 2},
    "mpnet": {},
    "qwen3": DECODER,
    "mistral": DECODER | {"sliding_window": 12},
    "gemma3_text": DECODER | {"use_bidirectional_attention": True, "sliding_window": 12},
}


def states_of(model, tokenizer, texts=TEXTS):
    return [stock(model, tokenizer, text).last_hidden_state[0].numpy() for text in texts]


@pytest.mark.parametrize("design", DESIGNS)
def test_a_design_gives_its_stock_vectors_exactly_in_float32_and_closely_when_packed(design, tmp_path):
    expected = np.stack([states.mean(0) for states in states_of(*save_trunk(tmp_path, design, **DESIGNS[design]))])
    save_modules(tmp_path)
    exact, fast = load(tmp_path, dtype="float32"), load(tmp_path)
    np.testing.assert_allclose(outputs(exact, input=TEXTS), expected, atol=2e-5)
    assert (unit(outputs(fast, input=TEXTS)) * unit(expected)).sum(1).min() > 0.9999
    assert (fast.path == "batched") == (design != "mpnet" and kernels.usable("attention")), fast.path
    fused = any(isinstance(module, FusedLayer) for module in fast.compute.model.modules())
    assert fused == (design in ("bert", "xlm-roberta") and fast.path == "batched")
    assert outputs(fast, input="a " * 500, truncate=True).shape == (1, 64)


@pytest.mark.parametrize("design", ["bert", "xlm-roberta", "modernbert", "mpnet", "qwen3"])
def test_a_cross_encoder_gives_its_stock_scores(design, tmp_path):
    model, tokenizer = save_cross_encoder(tmp_path, design, **DESIGNS[design])
    logits = torch.cat([stock(model, tokenizer, "a query", text).logits[0] for text in TEXTS])
    exact = load(tmp_path, dtype="float32")
    assert (exact.kind, exact.path == "batched") == ("rerank", design != "mpnet" and kernels.usable("attention"))
    np.testing.assert_allclose(outputs(exact, query="a query", documents=TEXTS)[:, 0], logits.sigmoid(), atol=1e-5)
    edit_json(tmp_path / "config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    np.testing.assert_allclose(outputs(load(tmp_path), query="a query", documents=TEXTS)[:, 0], logits, atol=0.01)


def test_without_the_kernels_torch_gives_the_same_vectors(tmp_path, monkeypatch):
    expected = [states.mean(0) for states in states_of(*save_trunk(tmp_path))]
    monkeypatch.setattr(kernels, "usable", lambda _: False)
    model = load(tmp_path, kinds=["embedding"])
    np.testing.assert_allclose(outputs(model, input=TEXTS), expected, atol=2e-5)
    assert "with padding" in model.path


def test_the_checkpoints_prompt_pooling_and_later_modules_are_applied(tmp_path):
    model, tokenizer = save_trunk(tmp_path)
    modes = ["lasttoken", "max", "weightedmean", "cls", "mean_sqrt_len_tokens"]
    save_modules(tmp_path, "Dense", "Normalize", pooling_mode=modes, include_prompt=False)
    write(tmp_path / "2_Dense/config.json", {"in_features": 320, "out_features": 8, "bias": False})
    save_file({"linear.weight": (matrix := torch.randn(8, 320) / 100)}, tmp_path / "2_Dense/model.safetensors")
    prompts = {"prompts": {"query": "q: ", "document": ""}, "default_prompt_name": "query"}
    write(tmp_path / "config_sentence_transformers.json", prompts)
    loaded = load(tmp_path, dtype="float32")
    for fields, prompt, skipped in [({}, "q: ", 3), ({"prompt_name": "document"}, "", 0)]:
        states = states_of(model, tokenizer, [prompt + TEXTS[1]])[0][skipped:]
        weighted = np.average(states, 0, np.arange(len(states)) + skipped + 1)
        pooled = np.concatenate([states[-1], states.max(0), weighted, states[0], states.sum(0) / len(states) ** 0.5])
        expected = unit(np.tanh(matrix.numpy() @ pooled))
        np.testing.assert_allclose(outputs(loaded, input=TEXTS, **fields)[1], expected, atol=2e-5)


def test_the_makers_length_applies_unless_context_tokens_is_set(tmp_path):
    save_trunk(tmp_path)
    save_modules(tmp_path)
    write(tmp_path / "sentence_bert_config.json", {"max_seq_length": 20})
    assert [load(tmp_path, **given).context_tokens for given in ({}, {"context_tokens": 128})] == [20, 128]
    for given, reason in [({"context_tokens": 129}, "at most 128"), ({"system_prompt": "x"}, "system_prompt")]:
        with pytest.raises(InferqError, match=reason):
            load(tmp_path, **given)


def test_a_chat_model_stays_one_unless_its_weights_or_its_settings_say_otherwise(tmp_path):
    save_modules(save_model(tmp_path), pooling_mode_lasttoken=True)
    assert pooling_kind(ModelSettings(source="a"), tmp_path) is None
    assert isinstance(load(tmp_path, kinds=["embedding"]), EmbeddingModel)
    weights = load_file(path := tmp_path / "model.safetensors")
    trunk = {name.removeprefix("model."): weight.clone() for name, weight in weights.items() if "lm_head" not in name}
    path.unlink()
    save_file(trunk, path)
    kinds = [pooling_kind(ModelSettings(source="a", kinds=kinds), tmp_path) for kinds in (None, ["chat"])]
    assert kinds == ["embedding", None]


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "pooling mode attention"),
        ("1_Pooling/config.json", {"module_input_name": "token_embeddings"}, "for its token_embeddings"),
        ("modules.json", [{"type": "custom_st.Transformer", "path": ""}], "module custom_st.Transformer"),
        ("modules.json", [{"type": "sentence_transformers.models.Transformer", "path": ""}], "no Pooling"),
        ("modules.json", {"a": 1}, "not a list of modules"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "message inputs"),
        ("sentence_bert_config.json", {"query_length": 8}, "option query_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "gone"}, "default prompt"),
    ],
)
def test_a_part_that_is_not_applied_is_refused(file, content, reason, tmp_path):
    save_trunk(tmp_path)
    save_modules(tmp_path)
    write(tmp_path / file, content)
    with pytest.raises(InferqError, match=reason):
        load(tmp_path)


def test_a_model_without_the_head_or_the_pooling_that_is_asked_of_it_is_refused(tmp_path):
    save_trunk(tmp_path, auto=transformers.AutoModelForSequenceClassification, num_labels=3)
    for given, reason in [({}, r'kinds = \["embedding"\]'), ({"kinds": ["rerank"]}, "one label")]:
        with pytest.raises(InferqError, match=reason):
            load(tmp_path, **given)
    with pytest.raises(ValueError, match="beside another"):
        ModelSettings(source="a", kinds=["chat", "embedding"])


def test_an_adapter_for_an_embedder_is_refused_however_it_is_named(tmp_path):
    save_trunk(base := tmp_path / "base")
    save_modules(base)
    adapted = peft.get_peft_model(
        transformers.AutoModel.from_pretrained(base), peft.LoraConfig(target_modules=["query"])
    )
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    for source, settings in [(adapter, {}), (base, {"adapter": str(adapter)})]:
        with pytest.raises(InferqError, match="adapter"):
            load(source, **settings)


def test_a_download_takes_each_modules_files_in_one_format():
    wanted = ["model.safetensors", "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    assert sorted(checkpoint_files([*wanted, "2_Dense/pytorch_model.bin", "onnx/config.json"])) == sorted(wanted)
