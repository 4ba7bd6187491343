"""Engines: the only code that imports a model library."""

from pkgutil import resolve_name

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import TextModel
from inferq_worker.hardware import Share

_LOADERS = {"transformers": "inferq_worker.engines.hf.load:load"}


def load_model(settings: ModelSettings, share: Share) -> TextModel:
    """`settings.engine` names a built-in engine, or a loader of your own as `module:function`."""
    built_in = settings.engine in _LOADERS
    if not built_in and ":" not in settings.engine:
        raise InferqError(f"There is no engine {settings.engine!r}. The engines are: {', '.join(_LOADERS)}.")
    try:
        load = resolve_name(_LOADERS.get(settings.engine, settings.engine))
    except ModuleNotFoundError as error:
        if not built_in:
            raise
        raise InferqError(f"{error}. In inferq's folder, run: pip install '.[{settings.engine}]'") from None
    model: TextModel = load(settings, share)
    return model
