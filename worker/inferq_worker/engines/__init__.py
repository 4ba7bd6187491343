"""Engines: the only code that imports a model library."""

import gc
import sys
from pkgutil import resolve_name

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import TextModel
from inferq_worker.hardware import Share, return_freed_memory
from inferq_worker.image.model import ImageModel

# Each name is also the extra that installs the engine.
_LOADERS = {
    "transformers": "inferq_worker.engines.hf.load:load",
    "llama-cpp": "inferq_worker.engines.llama.load:load",
    "rwkv": "inferq_worker.engines.rwkv7.load:load",
    "stable-diffusion": "inferq_worker.engines.diffusion.load:load",
}


def load_model(settings: ModelSettings, share: Share) -> TextModel | ImageModel:
    """`settings.engine` names a built-in engine, or a loader of your own as `module:function`."""
    built_in = settings.engine in _LOADERS
    if not built_in and ":" not in settings.engine:
        raise InferqError(f"There is no engine {settings.engine!r}. The engines are: {', '.join(_LOADERS)}.")
    try:
        model: TextModel | ImageModel = resolve_name(_LOADERS.get(settings.engine, settings.engine))(settings, share)
    except ModuleNotFoundError as error:
        if not built_in:
            raise
        command = f"{sys.executable} -m pip install '.[{settings.engine}]'"
        raise InferqError(f"{error}. Install the engine, in inferq's folder, with: {command}") from None
    gc.collect()
    return_freed_memory()
    return model
