"""The GPU that a worker may use."""

import os

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings

_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


def take_device(model: ModelSettings, replica: int) -> ModelSettings:
    """Hide every GPU but the replica's. Call before a model library loads, and give it the settings returned."""
    device = model.named_device(replica)
    kind, _, index = (device or "").partition(":")
    strategy_device, _, precision = (model.strategy or "").partition(" ")
    seen = {"device": model.device_of(replica)}
    if kind == "cpu":
        os.environ[_VISIBLE_GPUS] = ""
    # A strategy that names another device is left for the engine to refuse.
    elif index and strategy_device in ("", "cuda", device):
        if (visible := os.getenv(_VISIBLE_GPUS)) is not None:
            gpus = visible.split(",") if visible else []
            if int(index) >= len(gpus):
                raise InferqError(f"There is no {device}: {_VISIBLE_GPUS} is {visible!r}.")
            index = gpus[int(index)].strip()
        os.environ[_VISIBLE_GPUS] = index
        seen = {"device": "cuda:0", "strategy": model.strategy and f"cuda:0 {precision}"}
    return model.model_copy(update=seen)


def missing_gpu(device: object, count: int) -> InferqError:
    among = f" with {_VISIBLE_GPUS}={os.environ[_VISIBLE_GPUS]}" if _VISIBLE_GPUS in os.environ else ""
    return InferqError(f"There is no {device}{among}: torch sees {count} GPUs.")


def on_gpu(model: ModelSettings, replica: int) -> bool:
    return (model.named_device(replica) or "").startswith("cuda")
