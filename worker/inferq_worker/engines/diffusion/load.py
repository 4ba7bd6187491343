import os
import re
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.diffusion.parent import ModelInChild
from inferq_worker.engines.weights import find_file
from inferq_worker.hardware import Share
from inferq_worker.image.model import ImageModel


def load(settings: ModelSettings, share: Share) -> ImageModel:
    # With no text encoder beside it, the source can only be a whole checkpoint, whose VAE may be replaced.
    whole = settings.components.keys() <= {"vae"}
    files = {"model" if whole else "diffusion_model": _find(settings.source)}
    files |= {name: _find(source) for name, source in settings.components.items()}
    model = ModelInChild(files, share.threads, _environment(settings.device))
    if settings.device and (settings.device == "cpu") != (model.device == "cpu"):
        model.stop()
        raise InferqError(
            f"device = {settings.device!r}, but stable-diffusion.cpp chose the {model.device.upper()}. "
            "It uses a GPU if it was built for one and can see it."
        )
    model.device = settings.device or model.device
    return model


def _find(source: str) -> Path:
    return find_file(source, ".gguf" if re.search(r"gguf|:\w+$", source, re.IGNORECASE) else ".safetensors")


def _environment(device: str | None) -> dict[str, str]:
    """The library has no setting for the device: it takes the first GPU that it can see."""
    if device in (None, "cuda"):
        return dict(os.environ)
    index = str(device).partition(":")[2]
    if index and (visible := os.getenv("CUDA_VISIBLE_DEVICES")) is not None:
        index = dict(enumerate(visible.split(","))).get(int(index), "")
    return {**os.environ, "CUDA_VISIBLE_DEVICES": index}
