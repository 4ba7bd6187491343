"""What a GGUF file says of itself."""

import ctypes

import llama_cpp

from inferq_worker.engines.llama.native import Handle


def metadata(model: Handle, key: str) -> str | None:
    """A short value, as text."""
    value = ctypes.create_string_buffer(128)
    found = llama_cpp.llama_model_meta_val_str(model.pointer, key.encode(), value, len(value)) >= 0
    return value.value.decode(errors="replace") if found else None


def of_architecture(model: Handle, key: str) -> str | None:
    return metadata(model, f"{metadata(model, 'general.architecture')}.{key}")


def is_two_way(model: Handle) -> bool:
    return of_architecture(model, "attention.causal") == "false"


def chat_template(model: Handle) -> str | None:
    template = (llama_cpp.llama_model_chat_template(model.pointer, None) or b"").decode(errors="replace")
    # Some files hold only the name of a format that is built into llama.cpp, such as "rwkv-world".
    return template if "{" in template else None
