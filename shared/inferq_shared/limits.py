"""Sizes past which input is refused."""

from inferq_shared.errors import InferqError

MAX_FILE_BYTES = 200 * 2**20
# One request, whether it is an HTTP body or a line of a batch.
MAX_REQUEST_BYTES = 32 * 2**20
MAX_BATCH_LINES = 50_000
MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 250_000_000
# A larger picture is reduced as it is decoded.
MAX_REDUCED_PIXELS = 16_000_000
MAX_DECODING_BYTES = 2**30
MAX_IMAGES = 32
MAX_CHOICES = 128
MAX_SCORED_CHOICES = 2048
# All the images that one job fetches by URL.
MAX_FETCHED_BYTES = 64 * 2**20
MAX_FETCH_S = 60
# Parsing holds the GIL, for a time that follows these counts and not the size.
MAX_JSON_CONTAINERS = 500_000
MAX_JSON_VALUES = 2_000_000
MAX_JSON_DEPTH = 100
MAX_MESSAGES = 10_000
# Content parts, or tool calls, in one message.
MAX_PARTS = 1024
MAX_TOOLS = 512
# Compiling takes more than linear time, and matching runs on the engine's thread.
MAX_SCHEMA_CHARS = 64 * 2**10
MAX_REGEX_CHARS = 8 * 2**10
# All of a request's schemas and choices together.
MAX_GRAMMAR_CHARS = 256 * 2**10
# The depths of a schema's distinct references, added up. llguidance follows a chain of references by recursion,
# and overflows an 8 MB stack at about twice this.
MAX_REFERENCE_DEPTH = 1024
# The counted repetitions of a pattern that needs backtracking, which the regex package unrolls as it compiles.
MAX_UNROLLED_REPEATS = 100_000
# Checking answers against a schema, in CPU time. Patterns and nested alternatives can take exponential time.
MAX_CHECK_S = 5
# How many times an answer is sampled, if it does not fit its schema.
MAX_SAMPLINGS = 4
MAX_STOP_TOKENS = 256


def too_large(what: str, limit_bytes: int) -> InferqError:
    return InferqError(f"The {what} is larger than {limit_bytes // 2**20} MB.", "too_large")
