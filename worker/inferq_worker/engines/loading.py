"""Calls an engine's loader, and puts a runner on top of what it returns."""

from pkgutil import resolve_name
from typing import Any

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_shared.settings.engines import ENGINES
from inferq_worker.embedding.model import EmbeddingModel
from inferq_worker.embedding.runner import EmbeddingRunner
from inferq_worker.engines.weights.extras import needs_extra
from inferq_worker.image.model import ImageModel
from inferq_worker.image.runner import ImageRunner
from inferq_worker.jobs.runner import Runner
from inferq_worker.machine.placement import Share
from inferq_worker.text.model import TextModel
from inferq_worker.text.runner import TextRunner

Model = TextModel | EmbeddingModel | ImageModel | Runner[Any]


def load_model(settings: ModelSettings, share: Share) -> Model:
    spec = settings.engine_spec
    if ":" not in (loader := spec.loader or settings.engine):
        raise InferqError(f"There is no engine {settings.engine!r}. The engines are: {', '.join(sorted(ENGINES))}.")
    try:
        model: Model = resolve_name(loader)(settings, share)
    except ModuleNotFoundError as error:
        if not spec.extra:
            raise
        raise needs_extra(f"{error}.", spec.extra) from None
    return model


def load_runner(settings: ModelSettings, share: Share) -> Runner[Any]:
    runner: Runner[Any]
    match model := load_model(settings, share):
        case Runner():
            runner = model
        case TextModel():
            runner = TextRunner(model, settings, share.allowed_networks)
        case EmbeddingModel():
            runner = EmbeddingRunner(model, settings)
        case _:
            runner = ImageRunner(model, settings)
    if lacking := [kind for kind in settings.kinds or () if kind not in runner.kinds]:
        raise InferqError(f"The setting kinds lists {lacking[0]}, but the engine takes {', '.join(runner.kinds)}.")
    runner.kinds = settings.kinds or runner.kinds
    return runner
