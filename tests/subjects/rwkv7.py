"""The rwkv engine's subjects."""

import os
import tempfile
from functools import partial
from pathlib import Path

import torch

from subjects.subject import Subject, load


def random_weights(layers=2, channels=128, ranks=(8, 8, 8, 8), vocabulary=65536, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, mean=0.0, deviation=1.0):
        return torch.empty(shape).normal_(mean, deviation, generator=generator).to(dtype)

    def matrix(outputs, inputs):
        return normal(outputs, inputs, deviation=inputs**-0.5)

    vector = partial(normal, 1, 1, channels)
    weights = {"emb.weight": normal(vocabulary, channels), "head.weight": matrix(vocabulary, channels)}
    norms = ["blocks.0.ln0", "ln_out"]
    for layer in range(layers):
        block = {f"att.x_{name}": vector().sigmoid() for name in "rwkvag"}
        block |= {f"att.{name}": vector() for name in ("a0", "v0", "k_k")}
        # As in a trained model, some channels forget within a few tokens and others remember hundreds.
        block["att.w0"] = vector(mean=-2, deviation=3)
        block["att.k_a"] = vector(mean=1, deviation=0.1)
        block["att.r_k"] = normal(channels // 64, 64, deviation=0.1)
        for name, rank in zip("wavg", ranks, strict=True):
            block[f"att.{name}1"] = matrix(rank, channels).T.contiguous()
            block[f"att.{name}2"] = matrix(channels, rank).T.contiguous()
        for name in ("receptance", "key", "value", "output"):
            block[f"att.{name}.weight"] = matrix(channels, channels)
        block["ffn.x_k"] = vector().sigmoid()
        block["ffn.key.weight"] = matrix(4 * channels, channels)
        block["ffn.value.weight"] = matrix(channels, 4 * channels)
        weights |= {f"blocks.{layer}.{name}": weight for name, weight in block.items()}
        norms += [f"blocks.{layer}.{name}" for name in ("ln1", "ln2", "att.ln_x")]
    for name in norms:
        weights[f"{name}.weight"] = normal(channels, mean=1, deviation=0.1)
        weights[f"{name}.bias"] = normal(channels, deviation=0.1)
    return weights


def save_checkpoint(path, **options):
    """A small model of the real architecture, 34 MB unless `options` say otherwise. Returns `path`."""
    torch.save(random_weights(**options), path)
    return path


def package_model(path):
    # The package chooses its model class as it is imported.
    os.environ["RWKV_V7_ON"] = "1"
    from rwkv.model import RWKV

    # It also turns on TF32 for the whole process, which would blur every other float32 comparison on a GPU.
    torch.backends.cuda.matmul.allow_tf32 = False
    return RWKV(str(path).removesuffix(".pth"), "cpu fp32")


def package_greedy(model, prompt, count):
    answer, state = [], None
    while len(answer) < count and answer[-1:] != [0]:
        logits, state = model.forward(answer[-1:] or prompt, state)
        answer.append(int(logits.argmax()))
    return answer


def tiny(strategy="cpu fp32", **options):
    with tempfile.TemporaryDirectory() as folder:
        path = save_checkpoint(Path(folder) / "model.pth", **options)
        model, reference = load(path, strategy=strategy), package_model(path)
    return Subject(model, lambda tokens: reference.forward(tokens, None)[0].numpy(), partial(package_greedy, reference))


SUBJECTS = {"rwkv7": tiny, "rwkv7-float32": partial(tiny, dtype=torch.float32, layers=3)}
if torch.cuda.is_available():
    SUBJECTS["rwkv7-cuda"] = partial(tiny, "cuda fp32")
