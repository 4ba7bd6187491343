"""The quantisation methods that a checkpoint may name, and what each needs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from inferq_shared.errors import InferqError
from inferq_worker.engines.hf import dequantize
from inferq_worker.engines.hf.failures import first_line
from inferq_worker.engines.weights.extras import needs_extra

_USE_ANOTHER = "Use the unquantised model, or a GGUF of it with the llama-cpp engine."


class _Method(NamedTuple):
    # Takes the checkpoint's quantization_config. Raises ValueError for a variant that it cannot read.
    decoder: Callable[[Mapping[str, Any]], dequantize.Decoder]
    extra: str = "transformers"
    # Whether transformers runs it on a GPU as it is, with what the extra installs.
    has_gpu_kernels: bool = False


_METHODS = {
    "awq": _Method(dequantize.awq),
    "bitsandbytes": _Method(dequantize.bitsandbytes, "4bit", has_gpu_kernels=True),
    "compressed-tensors": _Method(dequantize.compressed_tensors, "compressed-tensors"),
    "fp8": _Method(dequantize.fp8, has_gpu_kernels=True),
    "gptq": _Method(dequantize.gptq),
    "mxfp4": _Method(dequantize.mxfp4, has_gpu_kernels=True),
}


class Quantization(NamedTuple):
    method: str
    decoder: dequantize.Decoder
    has_gpu_kernels: bool


def quantization_of(config: Mapping[str, Any]) -> Quantization | None:
    """From config.json. Raises InferqError if the checkpoint cannot be read."""
    stated = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not stated and not config.get("quantization"):
        return None
    stated = stated or {}
    # Early bitsandbytes checkpoints name no method, and MLX's never do.
    implied = "bitsandbytes" if stated.get("load_in_4bit") or stated.get("load_in_8bit") else None
    name = stated.get("quant_method") or implied or ("MLX" if config.get("quantization") else "an unnamed method")
    if not (method := _METHODS.get(name.lower())):
        raise unreadable(name)
    try:
        return Quantization(name, method.decoder(stated), method.has_gpu_kernels)
    except ModuleNotFoundError:
        raise needs_extra(f"The model is quantised with {name}.", method.extra) from None
    except ValueError as error:
        raise unreadable(f"a variant of {name} ({first_line(error)})") from None


def unreadable(method: str) -> InferqError:
    return InferqError(
        f"The model is quantised with {method}, which the transformers engine cannot read. {_USE_ANOTHER}"
    )
