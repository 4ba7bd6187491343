"""The sampling settings that a model's files state, as request fields."""

import logging
from collections.abc import Mapping
from typing import Any

from inferq_shared.errors import InferqError
from inferq_shared.protocol.kinds import COMPLETION
from inferq_shared.settings import ModelSettings

log = logging.getLogger(__name__)

# Limits on length are left out: files carry them over from training, and they would cut answers short.
_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "no_repeat_ngram_size",
)


def sampling_defaults(stated: Mapping[str, Any], settings: ModelSettings) -> dict[str, Any]:
    """`stated` is in the terms of generation_config.json. A value that a request could not have is left out."""
    if stated.get("do_sample") is False:
        stated = {**stated, "temperature": 0}
    defaults: dict[str, Any] = {}
    for name in _FIELDS:
        # The operator's value may be under another spelling, and a request cannot hold both.
        if name in stated and not any(name in _parse(*item) for item in settings.defaults.items()):
            if not (field := _parse(name, stated[name])) and stated[name] is not None:
                log.warning("The model recommends %s = %r, which is out of range and is ignored.", name, stated[name])
            defaults |= field
    if defaults:
        log.info("The model recommends %s.", ", ".join(f"{name} = {value}" for name, value in defaults.items()))
    return defaults


def _parse(name: str, value: Any) -> dict[str, Any]:
    try:
        return COMPLETION.parse({"prompt": "", name: value}).model_dump(include=set(_FIELDS), exclude_unset=True)
    except InferqError:
        return {}
