"""An embedder and a reranker whose outputs a test can work out. A token is a character."""

import time
from pathlib import Path

import numpy as np

from inferq_worker.engines.base import EmbeddingModel, Frame

START, END, CONTEXT = 200, 201, 200
MODELS = {
    "counter": {"source": "none", "engine": "counting:load", "kinds": ["embedding"]},
    "matcher": {"source": "none", "engine": "counting:load", "kinds": ["rerank"]},
}


def vector_of(text):
    return _embed(np.array([START, *map(ord, text), END]))


def _embed(tokens):
    vector = np.array([len(tokens), tokens.sum() / 7, tokens[1], tokens[-2] / 3], np.float32)
    return vector / np.linalg.norm(vector)


def _score(tokens):
    """How many of the document's characters the query has."""
    middle = tokens.tolist().index(END)
    return np.array([np.isin(tokens[middle + 1 : -1], tokens[1:middle]).sum()], np.float32)


def model(kind="embedding", steps=None, **options):
    """`steps` collects each step's texts. `!` fails a step, `?` gives NaN, and `@path` waits for that file."""

    def compute(inputs):
        texts = ["".join(map(chr, item.tokens[1:-1])) for item in inputs]
        if steps is not None:
            steps.append(texts)
        if "!" in texts:
            raise RuntimeError("no")
        while any(text.startswith("@") and not Path(text[1:]).exists() for text in texts):
            time.sleep(0.01)
        outputs = np.stack([(_embed if kind == "embedding" else _score)(item.tokens) for item in inputs])
        outputs[[text == "?" for text in texts]] = np.nan
        return outputs

    given = {
        "tokenize": lambda texts: [list(map(ord, text)) for text in texts],
        "frame": Frame([START], [END] if kind == "rerank" else [], [END]),
        "vocabulary_size": 256,
        "context_tokens": CONTEXT,
        "dimensions": 4 if kind == "embedding" else 1,
        "step_tokens": 512,
        "normalizes": kind == "embedding",
        "prompts": {"query": "q: "},
    }
    return EmbeddingModel(kind, compute=compute, device="cpu", path="batched", **given | options)


def load(settings, _):
    return model(settings.pooling_kind)
