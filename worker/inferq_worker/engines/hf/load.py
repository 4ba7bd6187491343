"""Loads a causal or image-text-to-text model, an embedder or a cross-encoder."""

import torch

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines import kernels
from inferq_worker.engines.base import EmbeddingModel, Engine, TextModel, Vocabulary
from inferq_worker.engines.hf.build import build_engine
from inferq_worker.engines.hf.checkpoint import Checkpoint
from inferq_worker.engines.hf.pooling.load import load_pooling
from inferq_worker.engines.hf.processor import load_processor
from inferq_worker.engines.hf.tokenizer import load_tokenizer
from inferq_worker.engines.hf.vocabulary import HfVocabulary
from inferq_worker.engines.weights.modules import pooling_kind
from inferq_worker.engines.weights.sampling import sampling_defaults
from inferq_worker.machine.placement import Share

# A longer sequence than this holds runs without the draft model.
_DRAFT_CACHE_MB = 512


def load(settings: ModelSettings, share: Share) -> TextModel | EmbeddingModel:
    torch.set_num_threads(share.threads)
    checkpoint = Checkpoint(settings)
    if kind := pooling_kind(settings, checkpoint.folder):
        if settings.draft_model:
            raise InferqError("draft_model is for a model that writes text.")
        return load_pooling(kind, checkpoint, settings)
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.options)
    processor = load_processor(checkpoint.folder, checkpoint.options) if checkpoint.has_vision else None
    vocabulary = HfVocabulary(tokenizer, {*checkpoint.end_tokens, tokenizer.eos_token_id} - {None})
    draft_engine = _load_draft(settings, share, vocabulary, checkpoint.packs) if settings.draft_model else None
    engine, vision = build_engine(checkpoint, processor, vocabulary, settings, share)
    if draft_engine and not engine.rewinds:
        raise InferqError("draft_model needs a batched model with no recurrent layers, which can take a guess back.")
    template = getattr(processor, "chat_template", None) or tokenizer.chat_template
    return TextModel(
        engine,
        vocabulary,
        str(checkpoint.device),
        template.get("default") if isinstance(template, dict) else template,
        tokenizer.special_tokens_map,
        defaults=sampling_defaults(checkpoint.generation_config, settings),
        response_template=getattr(tokenizer, "response_template", None),
        vision=vision,
        weights_id=checkpoint.weights_id,
        set_threads=torch.set_num_threads,
        vram_bytes=torch.cuda.memory_reserved if checkpoint.device.type == "cuda" else None,
        draft_engine=draft_engine,
    )


def _load_draft(settings: ModelSettings, share: Share, vocabulary: Vocabulary, packs: bool) -> Engine:
    """Its errors cost only speed, so it takes 8 bits where it can."""
    own = ModelSettings(
        **settings.model_dump(include={"device", "trust_remote_code"}),
        source=str(settings.draft_model),
        int8=packs and kernels.usable("products"),
        slots=1,
        kv_cache_mb=_DRAFT_CACHE_MB,
    )
    draft = load(own, share)
    if not isinstance(draft, TextModel) or not draft.engine.rewinds:
        raise InferqError("draft_model must be a batched text model with no recurrent layers.")
    if list(draft.vocabulary.pieces) != list(vocabulary.pieces):
        raise InferqError(f"draft_model has another vocabulary than {settings.source}. Take one of the same family.")
    return draft.engine
