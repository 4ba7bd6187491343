"""GGUF embedders and cross-encoders, against transformers."""

import numpy as np
import pytest

from inferq_shared.errors import InferqError
from subjects import llama
from subjects.embedders import TEXTS, load, minilm_gguf, minilm_vectors, outputs, tiny_cross_encoder_gguf, unit


def test_an_encoder_gives_transformers_vectors():
    model, texts = load(minilm_gguf()), [*TEXTS * 20, "Café 東京", "word " * 200]
    assert (model.kind, model.normalizes) == ("embedding", True)
    found = unit(np.concatenate([outputs(model, input=texts[:-1]), outputs(model, input=texts[-1])]))
    assert (found[-6:] * minilm_vectors(texts[-6:])).sum(1).min() > 0.9999


def test_a_causal_model_that_is_asked_for_embeddings_keeps_its_inputs_apart():
    model = load(llama.tiny_file("llama"), kinds=["embedding"])
    alone = np.concatenate([outputs(model, input=text) for text in TEXTS])
    np.testing.assert_allclose(unit(outputs(model, input=TEXTS)), unit(alone), atol=2e-3)
    assert abs(unit(alone)[0] @ unit(alone)[1]) < 0.99


def test_a_cross_encoder_gives_transformers_logits_or_is_refused_for_its_token_types(tmp_path):
    path, logits = tiny_cross_encoder_gguf(tmp_path / "one", token_types=1)
    np.testing.assert_allclose(outputs(load(path), query="a query", documents=TEXTS)[:, 0], logits, atol=0.01)
    with pytest.raises(InferqError, match="token types"):
        load(tiny_cross_encoder_gguf(tmp_path / "two", token_types=2)[0])
