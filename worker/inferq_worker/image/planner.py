"""Turns a request into a drawing: the request's fields, over the configured defaults, over the family's."""

import secrets

from inferq_shared.errors import InferqError
from inferq_shared.protocol.image.request import ImageRequest
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kinds import IMAGE
from inferq_worker.image.model import Drawing, ImageModel

# Attention's memory grows with the square of the area.
_MAX_SIDE_PX = 2048
_MAX_AREA_PX = 2048 * 1024
# Small enough for every JSON reader to hand back unchanged.
_RANDOM_SEEDS = 2**32


class Planner:
    def __init__(self, model: ImageModel, defaults: Json) -> None:
        self._family = model.family
        self._samplers = model.samplers
        try:
            self._defaults = _given({"prompt": "a check of the defaults", **defaults})
            self.plan(self._defaults)
        except InferqError as error:
            raise InferqError(f"Bad setting defaults.{error}") from None

    def plan(self, body: Json) -> Drawing:
        given, family = _given(body), self._family
        request = ImageRequest.model_validate(self._defaults | given)
        width, height = self._sides(request.size or family.size)
        guidance = family.guidance if request.guidance is None else request.guidance
        if given.get("negative_prompt"):
            self._require_second_pass(guidance)
        sampler = family.sampler if request.sampler is None else request.sampler
        if sampler not in self._samplers:
            raise _refusal("sampler", f"expected one of {', '.join(self._samplers)}")
        return Drawing(
            prompt=request.prompt,
            negative_prompt=request.negative_prompt or "",
            width=width,
            height=height,
            steps=request.steps or family.steps,
            guidance=guidance,
            sampler=sampler,
            seed=secrets.randbelow(_RANDOM_SEEDS) if request.seed is None else request.seed,
            count=request.n,
            as_urls=request.response_format == "url",
        )

    def _sides(self, size: str) -> tuple[int, int]:
        width, height = map(int, size.split("x"))
        grid = self._family.grid_px
        if width * height > _MAX_AREA_PX or not {width, height} <= set(range(grid, _MAX_SIDE_PX + 1, grid)):
            raise _refusal(
                "size",
                f"this model cannot draw {size}. Each side must be a multiple of {grid} from {grid} to {_MAX_SIDE_PX}, "
                f"and the area at most {_MAX_AREA_PX:,} pixels, such as {self._family.size}.",
            )
        return width, height

    def _require_second_pass(self, guidance: float) -> None:
        if self._family.embeds_guidance:
            raise _refusal("negative_prompt", "this model does not read one")
        if guidance <= 1:
            raise _refusal("negative_prompt", f"it is read only when guidance is above 1, and guidance is {guidance:g}")


def _given(body: Json) -> Json:
    return IMAGE.parse(body).model_dump(exclude_unset=True)


def _refusal(param: str, reason: str) -> InferqError:
    return InferqError(f"{param}: {reason}", param=param)
