"""What an engine's loader works with, built in or not.

A loader takes `(settings: ModelSettings, share: Share)` and returns one of:

    TextModel       tokens in, logits out. inferq adds prompts, scheduling, sampling and parsing.
    EmbeddingModel  tokens in, a vector or a score out. inferq adds prompts, truncation and batching.
    ImageModel      one drawing at a time.
    Runner          whole jobs, of any kind.
"""

from inferq_shared.protocol.usage import Usage
from inferq_shared.settings import ModelSettings
from inferq_worker.embedding.model import EmbeddingModel, Encoded, Frame
from inferq_worker.image.model import Drawing, Family, ImageModel, Progress
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.jobs.runner import PreparedJob, Resumable, RunContext, Runner
from inferq_worker.machine.placement import Share
from inferq_worker.text.model import DEFAULT_CONTEXT_TOKENS, Engine, Feed, Logits, Rows, TextModel, Vision, Vocabulary
from inferq_worker.text.picture import Picture, Tile

__all__ = [
    "DEFAULT_CONTEXT_TOKENS",
    "Attempt",
    "Drawing",
    "EmbeddingModel",
    "Encoded",
    "Engine",
    "Family",
    "Feed",
    "Frame",
    "ImageModel",
    "Logits",
    "ModelSettings",
    "Picture",
    "PreparedJob",
    "Progress",
    "Resumable",
    "Rows",
    "RunContext",
    "Runner",
    "Share",
    "TextModel",
    "Tile",
    "Usage",
    "Vision",
    "Vocabulary",
]
