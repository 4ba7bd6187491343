import logging
import re
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.diffusion.families import name_of
from inferq_worker.engines.diffusion.parent import ModelInChild
from inferq_worker.engines.weights import find_weights
from inferq_worker.engines.weights.integrity import read_json, tensor_table
from inferq_worker.engines.weights.layout import ADAPTER_CONFIG, CONFIG
from inferq_worker.image.model import ImageModel
from inferq_worker.machine.placement import Share

log = logging.getLogger(__name__)

_TRANSFORMERS_FILE = re.compile(r"(adapter_)?model\b")
_LORA_TENSOR = re.compile(r"\blora[._](down|A)\b")


def load(settings: ModelSettings, share: Share) -> ImageModel:
    files = find_weights(settings)
    main = files.get("model") or files["diffusion_model"]
    if main.suffix == ".safetensors":
        _require_image_model(main)
    options = {"diffusion_flash_attn": settings.flash_attention, "offload_params_to_cpu": settings.offload}
    model = ModelInChild(files, name_of(settings.source, main), share.threads, options)
    if settings.device and (settings.device == "cpu") != (model.device == "cpu"):
        model.stop()
        raise InferqError(
            f"device = {settings.device!r}, but stable-diffusion.cpp chose the {model.device.upper()}. "
            "It uses a GPU if it was built for one and can see it."
        )
    model.device = settings.device_of() or model.device
    log.info("The family's defaults are %d steps at guidance %g.", model.family.steps, model.family.guidance)
    return model


def _require_image_model(path: Path) -> None:
    """Any safetensors file is taken for an image model. Of a wrong one, the library says only that it is unknown."""
    if _TRANSFORMERS_FILE.match(path.name) and _is_transformers_folder(path.parent):
        raise InferqError(f"{path} is a part of a transformers model. Name the model's folder as the source.")
    if any(map(_LORA_TENSOR.search, tensor_table(path))):
        raise InferqError(f"{path} holds a LoRA. This engine takes a checkpoint that has the LoRA merged in.")


def _is_transformers_folder(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() or (
        (folder / CONFIG).exists() and "model_type" in read_json(folder / CONFIG)
    )
