"""Each family's defaults.

The library tells which design it loaded only in its log. A distilled model has its parent's design, and so only its
name tells it apart.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from inferq_worker.image.model import Family


class _Row(NamedTuple):
    phrases: list[str]
    family: Family
    # Matched with the name's letters and digits, in lower case.
    name: str = ""


def _flow(steps: int, guidance: float, grid_px: int = 16, embeds_guidance: bool = False) -> Family:
    return Family("1024x1024", steps, guidance, "euler", grid_px, embeds_guidance)


# The first row applies whose phrases are all in the log, and whose pattern is in the name.
_FAMILIES = [
    _Row(["Version: SD 2.x", "v-prediction"], Family("768x768", 20, 7, "euler_a", grid_px=64)),
    _Row(["Version: SD"], Family("512x512", 4, 1, "euler_a", grid_px=64), name="(^|/)sd(xl)?turbo"),
    _Row(["Version: SD "], Family("512x512", 20, 7, "euler_a", grid_px=64)),
    _Row(["Version: SDXS"], Family("512x512", 1, 1, "euler_a", grid_px=64)),
    _Row(["Version: SDXL"], Family("1024x1024", 25, 7, "euler_a", grid_px=64)),
    _Row(["Version: SD3"], _flow(4, 1), name="turbo"),
    _Row(["Version: SD3"], _flow(28, 4.5)),
    _Row(["Version: Flux.2", "guidance_embed = true"], _flow(28, 4, embeds_guidance=True)),
    _Row(["Version: Flux.2"], _flow(20, 4), name=r"klein(\d+b)?base"),
    _Row(["Version: Flux.2"], _flow(4, 1)),
    # Chroma and FLUX.1-dev both call themselves Flux, as FLUX.1-schnell does.
    _Row(["Version: Flux", "(Chroma)"], _flow(26, 4, grid_px=8)),
    _Row(["Version: Flux", "guidance_embed = true"], _flow(28, 3.5, grid_px=8, embeds_guidance=True)),
    _Row(["Version: Flux"], _flow(4, 1, grid_px=8)),
    _Row(["Version: Z-Image"], _flow(8, 1), name="(?<!imagede)turbo"),
    _Row(["Version: Z-Image"], _flow(20, 5)),
    _Row(["Version: Ernie Image"], _flow(8, 1), name="turbo"),
    _Row(["Version: Ernie Image"], _flow(20, 5)),
    _Row(["Version: Qwen Image"], _flow(20, 2.5)),
    _Row(["Version: Ovis Image"], _flow(20, 5)),
    _Row(["Version: Anima"], _flow(20, 6)),
    # The library rounds no family's sides to more than 64.
    _Row([], _flow(20, 4, grid_px=64)),
]
# Lightning and Hyper models state their steps, as in sdxl_lightning_4step.
_STATED_STEPS = re.compile(r"(?<![\d.])([1-8])[-_]?steps?(?![a-z])", re.IGNORECASE)
# A file with such a name is told only by its folder or repository.
_GENERIC_FILE = re.compile(r"(diffusion_pytorch_|diffusion_)?model\b")


def recognise(load_log: str, name: str = "") -> Family:
    plain = re.sub(r"[^a-z0-9/]", "", name.lower())
    rows = (row for row in _FAMILIES if all(phrase in load_log for phrase in row.phrases))
    family = next(row.family for row in rows if re.search(row.name, plain))
    if stated := _STATED_STEPS.search(name):
        return replace(family, steps=int(stated[1]), guidance=family.guidance if family.embeds_guidance else 1)
    return family


def name_of(source: str, file: Path) -> str:
    return source if _GENERIC_FILE.match(file.name) else file.name
