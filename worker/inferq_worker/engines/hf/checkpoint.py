"""Reads a transformers checkpoint in the number type that suits the device."""

from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    GenerationConfig,
)

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.common.torch_devices import default_device, existing_device
from inferq_worker.engines.hf.precision import widen_arithmetic
from inferq_worker.engines.weights import find_weights
from inferq_worker.engines.weights.files import identify


class Checkpoint:
    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.options = {"trust_remote_code": settings.trust_remote_code}
        self.device = existing_device(settings.device_of() or default_device())
        if settings.load_in_4bit and self.device.type != "cuda":
            raise InferqError("load_in_4bit needs a CUDA device. On a CPU, use a quantised GGUF.")
        if settings.int8 and not self.packs:
            raise InferqError("int8 needs a CPU, and dtype left unset.")
        if settings.int8 and not torch.cpu._is_vnni_supported():
            # On other processors torch multiplies 8-bit matrices in a plain loop.
            raise InferqError("int8 needs a processor with AVX-512 VNNI. On this one, use a Q8_0 GGUF.")
        self.folder = find_weights(settings)["model"]
        self._config = AutoConfig.from_pretrained(self.folder, **self.options)
        self.has_vision = hasattr(self._config, "vision_config")

    @property
    def packs(self) -> bool:
        """Whether the weights can stay in 16 bits under 32-bit arithmetic."""
        return self.device.type == "cpu" and self._settings.dtype is None

    @property
    def generation_config(self) -> Any:
        if (self.folder / "generation_config.json").is_file():
            return GenerationConfig.from_pretrained(self.folder)
        return GenerationConfig.from_model_config(self._config)

    @property
    def weights_id(self) -> str:
        return identify(path for path in self.folder.iterdir() if path.is_file())

    def read(self, *, pack: bool) -> Any:
        model = self._from_pretrained("auto" if pack else self._settings.dtype or self._default_dtype())
        if pack:
            # Loading in 16 bits halves the peak memory, but also rounds constants that a few models compute.
            if any(buffer.is_floating_point() and buffer.element_size() == 2 for buffer in model.buffers()):
                model = self._from_pretrained("float32")
            widen_arithmetic(model)
        return model if self._settings.load_in_4bit else model.to(self.device)

    def _default_dtype(self) -> str:
        if self.device.type == "cpu":
            return "float32"
        return "bfloat16" if torch.cuda.get_device_capability(self.device)[0] >= 8 else "float16"

    def _from_pretrained(self, dtype: str) -> Any:
        options: dict[str, Any] = {**self.options, "dtype": dtype, "output_loading_info": True}
        if self._settings.load_in_4bit:
            four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
            options |= {"quantization_config": four_bits, "device_map": {"": str(self.device)}}
        auto: Any = AutoModelForImageTextToText if self.has_vision else AutoModelForCausalLM
        model, report = auto.from_pretrained(self.folder, **options)
        if missing := sorted(report["missing_keys"]):
            # transformers would fill them with random numbers.
            raise InferqError(
                f"The checkpoint lacks {len(missing)} of a {type(model).__name__}'s weights: {missing[0]}."
            )
        return model.requires_grad_(False)
