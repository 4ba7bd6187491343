"""The body of /v1/images/generations. What it leaves out comes from the model's defaults."""

from typing import ClassVar, Literal

from pydantic import Field

from inferq_shared.body import Body


class ImageRequest(Body):
    ignored = frozenset({"moderation", "user"})
    neutral: ClassVar = {
        "background": ["auto", "opaque"],
        "output_format": ["png"],
        "partial_images": [0],
        "quality": ["auto", "standard"],
        "size": ["auto"],
        "stream": [False],
    }

    model: str | None = None
    prompt: str = Field(min_length=1, max_length=32_000)
    negative_prompt: str | None = Field(None, max_length=32_000)
    size: str | None = Field(None, pattern=r"^[0-9]{1,6}x[0-9]{1,6}$")
    steps: int | None = Field(None, ge=1, le=500)
    guidance: float | None = Field(None, ge=0, le=50)
    seed: int | None = Field(None, ge=0, lt=2**62)
    sampler: str | None = None
    n: int = Field(1, ge=1, le=10)
    response_format: Literal["b64_json", "url"] = "b64_json"
