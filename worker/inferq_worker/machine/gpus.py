"""The GPUs that a worker may use."""

import os
import re
import subprocess
from collections import Counter
from collections.abc import Collection

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_shared.settings.model import gpus_in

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
        wanted = index.split(",")
        if (visible := os.getenv(_VISIBLE_GPUS)) is not None:
            gpus = visible.split(",") if visible else []
            if max(map(int, wanted)) >= len(gpus):
                raise InferqError(f"There is no {device}: {_VISIBLE_GPUS} is {visible!r}.")
            wanted = [gpus[int(number)].strip() for number in wanted]
        os.environ[_VISIBLE_GPUS] = ",".join(wanted)
        renumbered = f"cuda:{','.join(map(str, range(len(wanted))))}"
        seen = {"device": renumbered, "strategy": model.strategy and f"{renumbered} {precision}"}
    return model.model_copy(update=seen)


def missing_gpu(device: object, count: int) -> InferqError:
    among = f" with {_VISIBLE_GPUS}={os.environ[_VISIBLE_GPUS]}" if _VISIBLE_GPUS in os.environ else ""
    return InferqError(f"There is no {device}{among}: torch sees {count} GPUs.")


def needs_cores(model: ModelSettings, replica: int) -> bool:
    """Not if it computes on a GPU, or on a server of its own."""
    return model.named_device(replica) in (None, "cpu")


def gpus_of(model: ModelSettings, replica: int) -> set[str]:
    """A model that names no device takes the first GPU, if there is one."""
    return set(gpus_in(model.named_device(replica) or "cuda"))


def vram_bytes_of(pids: Collection[int]) -> int | None:
    """The most that these processes take of any one GPU. None without a driver, and 0 if it does not list them."""
    query = ["nvidia-smi", "--query-compute-apps=pid,gpu_uuid,used_memory", "--format=csv,noheader,nounits"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    megabytes: Counter[str] = Counter()
    for pid, gpu, used in re.findall(r"^(\d+), (\S+), (\d+)$", listed, re.MULTILINE):
        megabytes[gpu] += int(used) * (int(pid) in pids)
    return max(megabytes.values(), default=0) * 2**20
