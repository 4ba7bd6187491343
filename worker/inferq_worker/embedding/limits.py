"""What a model's settings mean for an embedder or a reranker, whichever engine runs it."""

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.embedding.model import Frame

# Attention's time, and for some engines its memory, grows with the square of this.
_DEFAULT_CONTEXT_TOKENS = 8192
_GPU_STEP_TOKENS = 16_384
_TEXT_SETTINGS = ("chat_template", "system_prompt", "kv_cache_mb", "draft_tokens")


def refuse_settings(settings: ModelSettings, *names: str) -> None:
    for name in (*_TEXT_SETTINGS, *names):
        if _is_set(settings, name):
            raise InferqError(f"The setting {name} is for models that write text, and not for this one.")


def context_for(settings: ModelSettings, trained: int, positions: int | None, frame: Frame) -> int:
    """`trained` is the length that the makers cut inputs to, and `positions` the most that the weights take."""
    if positions and (settings.context_tokens or 0) > positions:
        raise InferqError(f"context_tokens is {settings.context_tokens:,}, and the model takes at most {positions:,}.")
    context = settings.context_tokens or min(trained, positions or trained, _DEFAULT_CONTEXT_TOKENS)
    if context < frame.size + 2:
        raise InferqError(f"context_tokens must be at least {frame.size + 2}, for the model's special tokens.")
    return context


def step_tokens_for(settings: ModelSettings, gpu: bool) -> int:
    return _GPU_STEP_TOKENS if gpu and not _is_set(settings, "step_tokens") else settings.step_tokens


def _is_set(settings: ModelSettings, name: str) -> bool:
    return bool(getattr(settings, name) != ModelSettings.model_fields[name].default)
