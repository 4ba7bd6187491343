"""Reads a transformers checkpoint in the number type that suits the device."""

import copy
import logging
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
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
from inferq_worker.engines import kernels
from inferq_worker.engines.common.torch_devices import default_device, existing_device
from inferq_worker.engines.hf import preflight
from inferq_worker.engines.hf.adapter import link_files, merge_adapter
from inferq_worker.engines.hf.dequantize import Decoder, dequantize
from inferq_worker.engines.hf.experts import find_experts, quantize_experts
from inferq_worker.engines.hf.failures import reading
from inferq_worker.engines.hf.precision import widen_arithmetic
from inferq_worker.engines.hf.quantization import quantization_of
from inferq_worker.engines.packed.files import PackedFiles
from inferq_worker.engines.weights import find_weights
from inferq_worker.engines.weights.files import identify
from inferq_worker.engines.weights.integrity import read_json
from inferq_worker.engines.weights.layout import CONFIG, weight_files

log = logging.getLogger(__name__)

# A smaller checkpoint is packed again at each start.
_LEAST_KEPT_BYTES = 100 * 2**20


class Checkpoint:
    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.options = {"trust_remote_code": settings.trust_remote_code}
        self.device = existing_device(settings.device_of() or default_device())
        if settings.load_in_4bit and self.device.type != "cuda":
            raise InferqError("load_in_4bit needs a CUDA device. On a CPU, use a quantised GGUF.")
        if settings.int8 and not self.packs:
            raise InferqError("int8 needs a CPU, and dtype left unset.")
        if settings.int8 and not kernels.usable("products"):
            raise InferqError("int8 needs an x86 processor with AVX2. On this one, use a Q8_0 GGUF.")
        self._found = find_weights(settings, check=partial(preflight.check, settings))
        self.folder, self.adapter = self._found["model"], self._found.get("adapter")
        if self.adapter:
            log.info("The adapter in %s is merged into %s.", self.adapter, self.folder)
            self._links = TemporaryDirectory(prefix="inferq-")
            self.folder = Path(self._links.name)
            link_files(self.folder, self._found["model"], self.adapter)
        with reading(f"the model's {CONFIG}"):
            self._config = AutoConfig.from_pretrained(self.folder, **self.options)
        self.has_vision = hasattr(self._config, "vision_config")
        self._quantization = quantization_of(read_json(self.folder / CONFIG))
        # As the file has it: transformers' class refuses some values, and fills in others.
        path = self.folder / "generation_config.json"
        self.generation_config = read_json(path) if path.exists() else {}
        is_large = sum(file.stat().st_size for file in weight_files(self.folder)) > _LEAST_KEPT_BYTES
        self.packed_files = PackedFiles(self.weights_id if is_large else None)

    @property
    def packs(self) -> bool:
        """Whether the weights may be packed for the CPU's integer products."""
        return self.device.type == "cpu" and self._settings.dtype is None

    @property
    def end_tokens(self) -> list[int]:
        declared = self.generation_config.get("eos_token_id")
        for config in (self._config, self._config.get_text_config()):
            declared = getattr(config, "eos_token_id", None) if declared is None else declared
        return [declared] if isinstance(declared, int) else declared or []

    @property
    def weights_id(self) -> str:
        return identify({path for folder in self._found.values() for path in folder.iterdir() if path.is_file()})

    def read(self, *, pack: bool) -> Any:
        model = self._from_pretrained("auto" if pack else self._settings.dtype or self._default_dtype())
        # Loading in 16 bits halves the peak memory, but also rounds constants that a few models compute.
        if pack and any(buffer.is_floating_point() and buffer.element_size() == 2 for buffer in model.buffers()):
            model = self._from_pretrained("float32")
        if self.adapter:
            model = merge_adapter(model, self.adapter, prefer_float16=pack)
        model.requires_grad_(False).eval()
        if pack:
            widen_arithmetic(model, self.packed_files, every=self._settings.int8)
        return model if self._runs_quantized else model.to(self.device)

    @property
    def _runs_quantized(self) -> bool:
        """Whether transformers' own GPU kernels run the weights. Otherwise quantised ones are widened."""
        has_kernels = self.device.type == "cuda" and bool(self._quantization and self._quantization.has_gpu_kernels)
        return self._settings.load_in_4bit or (has_kernels and not self.adapter and not self._settings.dtype)

    def _default_dtype(self) -> str:
        if self.device.type == "cpu":
            return "float32"
        return "bfloat16" if torch.cuda.get_device_capability(self.device)[0] >= 8 else "float16"

    def _from_pretrained(self, dtype: str) -> Any:
        options: dict[str, Any] = {
            **self.options,
            "dtype": dtype,
            "generation_config": GenerationConfig(),
            # Later releases would download code from the hub, chosen for the device that the weights are read on.
            "use_kernels": False,
            # Both are for the report, which is checked below.
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,
        }
        if self._settings.load_in_4bit:
            four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
            options["quantization_config"] = four_bits
        auto: Any = AutoModelForImageTextToText if self.has_vision else AutoModelForCausalLM
        with reading("the model's weights"):
            if self._settings.load_in_4bit and not self._quantization and find_experts(self._empty(auto, self._config)):
                # The experts would not fit on the GPU before they are quantised.
                model, report = auto.from_pretrained(self.folder, device_map={"": "cpu"}, **options)
                quantize_experts(model, self.device)
                model.to(self.device)
            elif self._runs_quantized:
                model, report = auto.from_pretrained(self.folder, device_map={"": str(self.device)}, **options)
            elif self._quantization:
                model, report = self._from_dequantized(auto, self._quantization.decoder, options)
            else:
                model, report = auto.from_pretrained(self.folder, **options)
        require_fit(type(model).__name__, report)
        return model

    def _from_dequantized(self, auto: Any, decoder: Decoder, options: dict[str, Any]) -> Any:
        config = copy.deepcopy(self._config)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        if options["dtype"] == "auto":
            options = {**options, "dtype": config.dtype or config.get_text_config().dtype or "bfloat16"}
        # An auto class takes no state dict, but it chooses the class that does.
        empty = self._empty(auto, config)
        weights = dequantize(weight_files(self.folder), decoder)
        return type(empty).from_pretrained(None, config=empty.config, state_dict=weights, **options)

    def _empty(self, auto: Any, config: Any) -> Any:
        with torch.device("meta"):
            return auto.from_config(copy.deepcopy(config), **self.options)


def require_fit(architecture: str, report: dict[str, Any]) -> None:
    """transformers fills a weight that is missing or misshapen with random numbers, and drops one that is extra."""
    if missing := sorted(report["missing_keys"]):
        raise InferqError(f"The checkpoint lacks {len(missing)} of a {architecture}'s weights: {missing[0]}.")
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, expected = mismatched[0]
        raise InferqError(f"The weights do not fit {CONFIG}: {name} is {list(found)}, and not {list(expected)}.")
    extra = set(report["unexpected_keys"])
    # A scale whose weight was dropped too belongs to a part that is not run, such as a drafting head.
    scales = {name for name in extra if ".weight_scale" in name and name.rpartition("_scale")[0] not in extra}
    if unapplied := sorted(scales | {name for name in extra if ".lora_" in name}):
        raise InferqError(f"The checkpoint has {unapplied[0]}, but no configuration that says how to apply it.")
