"""The table of engines: all that is known of one without importing it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from inferq_shared.protocol.embedding.kinds import POOLING_KINDS
from inferq_shared.protocol.jobs import Kind
from inferq_shared.protocol.text.kinds import text_kinds

if TYPE_CHECKING:
    from inferq_shared.settings.model import ModelSettings

# Such as :Q4_K_M or :UD-Q4_K_XL, but not the end of a folder's name such as 12:30-final.
_QUANTISATION_TAG = r":(\w+|[a-z][\w-]+)$"


class Weights(NamedTuple):
    # A path or a place on the hub.
    source: str
    # A checkpoint is a transformers folder. The others are single files.
    format: Literal["checkpoint", "gguf", "mmproj", "pth", "safetensors"]


@dataclass(frozen=True)
class EngineSpec:
    # The settings that only some engines take.
    settings: tuple[str, ...]
    kinds: Callable[["ModelSettings"], tuple[Kind, ...]]
    # `module:function`. Only a worker imports it.
    loader: str | None = None
    # Likewise. It takes the settings and a checkpoint's folder, before the weights are fetched, and may refuse them.
    preflight: str | None = None
    # What installs its libraries.
    extra: str | None = None
    implied_by: Callable[["ModelSettings"], bool] = lambda _: False
    # What the loader reads and `inferq pull` downloads, under names of the engine's choosing.
    weights: Callable[["ModelSettings"], dict[str, Weights]] = lambda _: {}
    # Raises ValueError for settings that do not go together.
    check: Callable[["ModelSettings"], None] = lambda _: None
    # The default for `slots`, if it is not the kinds'.
    slots: int | None = None
    spans_gpus: bool = False


def _ends_with(model: "ModelSettings", pattern: str) -> bool:
    return re.search(f"({pattern})$", model.source.rstrip("/"), re.IGNORECASE) is not None


def _llama_weights(model: "ModelSettings") -> dict[str, Weights]:
    return {"model": Weights(model.source, "gguf")} | (
        {"mmproj": Weights(model.mmproj, "mmproj")} if model.mmproj else {}
    )


def _transformers_weights(model: "ModelSettings") -> dict[str, Weights]:
    # The adapter is first because it is the smaller, and may be refused.
    sources = {"adapter": model.adapter, "draft": model.draft_model, "model": model.source}
    return {name: Weights(source, "checkpoint") for name, source in sources.items() if source is not None}


def _diffusion_weights(model: "ModelSettings") -> dict[str, Weights]:
    """Under stable-diffusion.cpp's names."""
    # With no text encoder beside it, the source can only be a whole checkpoint, whose VAE may be replaced.
    sources = [("model" if model.components.keys() <= {"vae"} else "diffusion_model", model.source)]
    return {
        name: Weights(
            source, "gguf" if re.search(f"gguf|{_QUANTISATION_TAG}", source, re.IGNORECASE) else "safetensors"
        )
        for name, source in [*sources, *model.components.items()]
    }


def _is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def _check_server(model: "ModelSettings") -> None:
    if bool(model.command) == _is_url(model.source):
        raise ValueError("a server needs either a URL as its source, such as http://127.0.0.1:11434/v1, or a command")
    if model.command and not any("{port}" in word for word in model.command):
        raise ValueError("command needs {port} where the server takes its port")
    _check_one_task(model)
    _leave_to_server(model, "chat_template", "context_tokens", "kv_cache_mb", *(() if model.command else ("device",)))


def _leave_to_server(model: "ModelSettings", *names: str) -> None:
    for name in (*names, "step_tokens", "draft_tokens"):
        if getattr(model, name) != type(model).model_fields[name].default:
            raise ValueError(f"{name} is up to the server: set it among the server's own options")


def _check_vllm(model: "ModelSettings") -> None:
    if not model.source or _is_url(model.source):
        raise ValueError('vllm needs a hub id or a folder as its source. For a running server, use engine = "server"')
    _leave_to_server(model, "threads")


def _check_one_task(model: "ModelSettings") -> None:
    if model.pooling_kind and len(set(model.kinds or ())) > 1:
        raise ValueError(f"kinds cannot list {model.pooling_kind} beside another. Serve the model under two names")


def _inferred_kinds(model: "ModelSettings", vision: bool) -> tuple[Kind, ...]:
    return tuple(model.kinds or (*text_kinds(vision), *POOLING_KINDS))


def _declared_kinds(model: "ModelSettings") -> tuple[Kind, ...]:
    return tuple(model.kinds or text_kinds(vision=True))


# A model that names no engine gets the first that its settings imply.
ENGINES = {
    "server": EngineSpec(
        loader="inferq_worker.engines.server.load:load",
        # A link to a model's page or file is a mistake that the other engines explain.
        implied_by=lambda model: bool(model.command) or (_is_url(model.source) and _ends_with(model, r"/v1|:\d+")),
        settings=("command", "upstream_model", "upstream_api_key", "kinds"),
        check=_check_server,
        kinds=_declared_kinds,
        spans_gpus=True,
    ),
    "vllm": EngineSpec(
        loader="inferq_worker.engines.server.load:load_vllm",
        settings=("command", "engine_options", "dtype", "trust_remote_code"),
        check=_check_vllm,
        weights=lambda model: {"model": Weights(model.source, "checkpoint")},
        kinds=lambda _: text_kinds(vision=True),
        slots=256,
        spans_gpus=True,
    ),
    "stable-diffusion": EngineSpec(
        loader="inferq_worker.engines.diffusion.load:load",
        extra="stable-diffusion",
        implied_by=lambda model: bool(model.components) or _ends_with(model, r"\.safetensors|\.ckpt"),
        settings=("components", "flash_attention", "offload"),
        weights=_diffusion_weights,
        kinds=lambda _: ("image",),
    ),
    "rwkv": EngineSpec(
        loader="inferq_worker.engines.rwkv7.load:load",
        extra="rwkv",
        implied_by=lambda model: _ends_with(model, r"\.pth"),
        settings=("strategy",),
        weights=lambda model: {"model": Weights(model.source, "pth")},
        kinds=lambda _: text_kinds(vision=False),
    ),
    "llama-cpp": EngineSpec(
        loader="inferq_worker.engines.llama.load:load",
        extra="llama-cpp",
        implied_by=lambda model: _ends_with(model, f"gguf|{_QUANTISATION_TAG}"),
        settings=("gpu_layers", "mmproj", "kinds"),
        check=_check_one_task,
        weights=_llama_weights,
        kinds=lambda model: _inferred_kinds(model, vision=bool(model.mmproj)),
    ),
    "transformers": EngineSpec(
        loader="inferq_worker.engines.hf.load:load",
        preflight="inferq_worker.engines.hf.preflight:check",
        extra="transformers",
        implied_by=lambda _: True,
        settings=("adapter", "draft_model", "dtype", "int8", "load_in_4bit", "trust_remote_code", "kinds"),
        check=_check_one_task,
        weights=_transformers_weights,
        kinds=lambda model: _inferred_kinds(model, vision=True),
    ),
}
# For `engine = "module:function"`, which is itself the loader, and finds its own weights.
PLUG_IN = EngineSpec(settings=("kinds",), kinds=_declared_kinds)
