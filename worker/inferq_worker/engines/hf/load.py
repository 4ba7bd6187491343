"""Loads a causal or image-text-to-text model, an embedder or a cross-encoder."""

import torch

from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import EmbeddingModel, TextModel
from inferq_worker.engines.hf.build import build_engine
from inferq_worker.engines.hf.checkpoint import Checkpoint
from inferq_worker.engines.hf.pooling.load import load_pooling
from inferq_worker.engines.hf.processor import load_processor
from inferq_worker.engines.hf.tokenizer import load_tokenizer
from inferq_worker.engines.hf.vocabulary import HfVocabulary
from inferq_worker.engines.weights.modules import pooling_kind
from inferq_worker.engines.weights.sampling import sampling_defaults
from inferq_worker.machine.placement import Share


def load(settings: ModelSettings, share: Share) -> TextModel | EmbeddingModel:
    torch.set_num_threads(share.threads)
    checkpoint = Checkpoint(settings)
    if kind := pooling_kind(settings, checkpoint.folder):
        return load_pooling(kind, checkpoint, settings)
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.options)
    processor = load_processor(checkpoint.folder, checkpoint.options) if checkpoint.has_vision else None
    vocabulary = HfVocabulary(tokenizer, {*checkpoint.end_tokens, tokenizer.eos_token_id} - {None})
    engine, vision = build_engine(checkpoint, processor, vocabulary, settings, share)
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
    )
