"""Loads a vision model's processor for pictures alone.

Video needs torchvision, which does not import beside every build of torch. Pictures have a backend on Pillow.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoProcessor, ProcessorMixin
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]
from transformers.utils.import_utils import is_torchvision_available

_UNUSED_PARTS = ("video_processor", "feature_extractor", "audio_processor")


def load_processor(folder: Path, options: dict[str, Any]) -> Any:
    try:
        return AutoProcessor.from_pretrained(folder, **options)
    except (ImportError, ValueError):
        name = ProcessorMixin.get_processor_dict(folder)[0].get("processor_class")
        name = name or PROCESSOR_MAPPING_NAMES.get(AutoConfig.from_pretrained(folder, **options).model_type, "")
        if is_torchvision_available() or name not in transformers._class_to_module:  # type: ignore[attr-defined]
            raise
    stock, unused = for_pictures(name)
    return stock.from_pretrained(folder, **unused, **options)


def for_pictures(name: str) -> tuple[Any, dict[str, Any]]:
    """The processor class of this name, and what to give it in place of its parts for video and sound."""
    module = f"transformers.{transformers._class_to_module[name]}"  # type: ignore[attr-defined]
    # A processor's file may import a helper from the torchvision backend, which the Pillow backend has too.
    backend, pillow = (module.replace(".processing_", f".image_processing_{kind}") for kind in ("", "pil_"))
    borrows = backend not in sys.modules and find_spec(pillow) and not is_torchvision_available()
    if borrows:
        sys.modules[backend] = import_module(pillow)
    try:
        stock = getattr(import_module(module), name)
    finally:
        if borrows:
            del sys.modules[backend]

    def check_argument_for_proper_class(self: Any, part: str, given: Any) -> Any:
        return None if part in _UNUSED_PARTS else stock.check_argument_for_proper_class(self, part, given)

    lenient = type(name, (stock,), {"check_argument_for_proper_class": check_argument_for_proper_class})
    return lenient, {part: "unused" for part in stock.get_attributes() if part in _UNUSED_PARTS}
