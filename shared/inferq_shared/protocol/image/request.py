"""The body of /v1/images/generations. What it leaves out comes from the model's defaults."""

from typing import ClassVar, Literal

from pydantic import Field

from inferq_shared.protocol.body import RequestBody

# Text encoders read a few hundred tokens, and stable-diffusion.cpp crashes on a prompt of tens of thousands of bytes.
_MAX_PROMPT_CHARS = 4000


class ImageRequest(RequestBody):
    ignored = frozenset({"moderation", "user"})
    neutral: ClassVar = {
        "background": ["auto", "opaque"],
        "output_format": ["png"],
        "partial_images": [0],
        "quality": ["auto", "standard"],
        "size": ["auto"],
        "stream": [False],
    }

    prompt: str = Field(min_length=1, max_length=_MAX_PROMPT_CHARS)
    negative_prompt: str | None = Field(None, max_length=_MAX_PROMPT_CHARS)
    size: str | None = Field(None, pattern=r"^[0-9]{1,6}x[0-9]{1,6}$")
    steps: int | None = Field(None, ge=1, le=500)
    guidance: float | None = Field(None, ge=0, le=50)
    seed: int | None = Field(None, ge=0, lt=2**62)
    sampler: str | None = None
    n: int = Field(1, ge=1, le=10)
    response_format: Literal["b64_json", "url"] = "b64_json"
