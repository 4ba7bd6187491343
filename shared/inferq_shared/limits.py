"""Sizes past which input is refused."""

from inferq_shared.errors import InferqError

MAX_FILE_BYTES = 200 * 2**20
# One request, whether it is an HTTP body or a line of a batch.
MAX_REQUEST_BYTES = 32 * 2**20
MAX_BATCH_LINES = 50_000
MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGES = 32
MAX_CHOICES = 128


def too_large(what: str, limit_bytes: int) -> InferqError:
    return InferqError(f"The {what} is larger than {limit_bytes // 2**20} MB.", "too_large")
