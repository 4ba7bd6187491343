"""What turns an input's hidden states into its vector."""

from collections.abc import Callable

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from inferq_shared.errors import InferqError
from inferq_worker.engines.hf.failures import reading
from inferq_worker.engines.weights.modules import MODULE_WEIGHTS, Module, Pipeline, not_applied

_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU")
# Each takes the [tokens, size] that are pooled, and how many tokens came before them.
_POOLERS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "lasttoken": lambda states, _: states[-1],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, skipped: _weighted_by_position(states, skipped),
}


class Head(nn.Module):
    def __init__(self, pipeline: Pipeline, default_mode: str) -> None:
        super().__init__()
        self._poolers = [_POOLERS[mode] for mode in pipeline.modes or [default_mode]]
        self._pipeline = pipeline
        self.layers = nn.Sequential(*(_dense(m) if m.name == "Dense" else _Normalize() for m in pipeline.after_pooling))
        self.normalizes = bool(self.layers) and isinstance(self.layers[-1], _Normalize)

    def forward(self, states: list[Tensor], prompt_tokens: list[int]) -> Tensor:
        pooled = []
        for own, prompt in zip(states, prompt_tokens, strict=True):
            skipped = 0 if self._pipeline.pools_prompt else min(prompt, len(own) - 1)
            pooled.append(torch.cat([pool(own[skipped:].float(), skipped) for pool in self._poolers]))
        vectors: Tensor = self.layers(torch.stack(pooled))
        return vectors[:, : self._pipeline.dimensions]


def activation_named(path: str) -> nn.Module:
    if not path.startswith("torch.nn.") or (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise not_applied(f"the activation {path}")
    activation: nn.Module = getattr(nn, name)()
    return activation


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors, dim=-1)


def _weighted_by_position(states: Tensor, skipped: int) -> Tensor:
    weights = torch.arange(skipped + 1, skipped + len(states) + 1, dtype=states.dtype, device=states.device)
    return weights @ states / weights.sum()


def _dense(module: Module) -> nn.Module:
    config = module.config
    if config.get("use_residual"):
        raise not_applied("a Dense module with a residual")
    if not (path := next(filter(lambda file: file.exists(), map(module.folder.joinpath, MODULE_WEIGHTS)), None)):
        raise InferqError(f"{module.folder} lacks its weights. Download the model again.")
    with reading(f"the module {module.folder.name}"):
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        weights = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        linear.load_state_dict({name.removeprefix("linear."): weight for name, weight in weights.items()})
    return nn.Sequential(linear, activation_named(config.get("activation_function", "torch.nn.Tanh")))
