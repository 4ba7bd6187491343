"""A GGUF embedder or cross-encoder."""

import logging

import llama_cpp
import numpy as np

from inferq_shared.errors import InferqError
from inferq_shared.protocol.embedding.vectors import Vectors
from inferq_shared.protocol.jobs import Kind
from inferq_shared.settings import ModelSettings
from inferq_worker.embedding.limits import context_for, refuse_settings, step_tokens_for
from inferq_worker.engines.base import EmbeddingModel, Encoded, Frame
from inferq_worker.engines.llama.context import Batch
from inferq_worker.engines.llama.metadata import chat_template, is_two_way, metadata, of_architecture
from inferq_worker.engines.llama.native import Handle, take_reason
from inferq_worker.engines.llama.vocabulary import LlamaVocabulary

log = logging.getLogger(__name__)

_NONE, _RANK = llama_cpp.LLAMA_POOLING_TYPE_NONE, llama_cpp.LLAMA_POOLING_TYPE_RANK
_INPUTS_A_PASS = 64
# An encoder's pass scores every token against every other, whichever inputs they are of.
_GPU_STEP_TOKENS = 2048


def pooling_kind(model: Handle, settings: ModelSettings) -> Kind | None:
    """None for a model that writes text."""
    if settings.kinds:
        return settings.pooling_kind
    if not (kind := _stated_kind(model)):
        return None
    if chat_template(model) and not is_two_way(model):
        log.info('This chat model states a way to pool too. For that, set kinds = ["%s"].', kind)
        return None
    return kind


def load_pooling(kind: Kind, model: Handle, settings: ModelSettings, threads: int, device: str) -> EmbeddingModel:
    refuse_settings(settings, "mmproj")
    vocabulary = LlamaVocabulary(model)
    pooling = _pooling(kind, model)
    frame = _pair_frame(model) if kind == "rerank" else vocabulary.frame()
    trained = llama_cpp.llama_model_n_ctx_train(model.pointer)
    context_tokens = context_for(settings, trained, trained, frame)
    step_tokens = min(step_tokens_for(settings, gpu=device != "cpu"), max(_GPU_STEP_TOKENS, settings.step_tokens))
    context = _Context(model, pooling, max(context_tokens, step_tokens), threads, gpu=device != "cpu")
    return EmbeddingModel(
        kind,
        lambda texts: [vocabulary.encode(text, controls=True) for text in texts],
        frame,
        len(vocabulary.pieces),
        context_tokens,
        context.compute,
        context.dimensions,
        step_tokens,
        device,
        path="batched",
        # A GGUF file does not say. This is what llama.cpp's own server does.
        normalizes=kind == "embedding",
        set_threads=lambda count: llama_cpp.llama_set_n_threads(context.handle.pointer, count, count),
    )


def _stated_pooling(model: Handle) -> int:
    return int(of_architecture(model, "pooling_type") or _NONE)


def _stated_kind(model: Handle) -> Kind | None:
    if (pooling := _stated_pooling(model)) > _NONE:
        return "rerank" if pooling == _RANK else "embedding"
    return "rerank" if llama_cpp.llama_model_cls_label(model.pointer, 0) else None


def _pooling(kind: Kind, model: Handle) -> int:
    if kind == "embedding":
        default = llama_cpp.LLAMA_POOLING_TYPE_MEAN if is_two_way(model) else llama_cpp.LLAMA_POOLING_TYPE_LAST
        return default if (stated := _stated_pooling(model)) in (_NONE, _RANK) else stated
    templated = llama_cpp.llama_model_chat_template(model.pointer, b"rerank")
    if templated or not is_two_way(model) or llama_cpp.llama_model_n_cls_out(model.pointer) != 1:
        raise InferqError("A reranker must be a cross-encoder with one label. Serve another with the engine server.")
    if _stated_kind(model) == "embedding":
        raise InferqError("This model is an embedder, and has no head to score documents with.")
    if int(metadata(model, "tokenizer.ggml.token_type_count") or 1) > 1:
        raise InferqError(
            "This cross-encoder tells a query from a document by token types, which llama.cpp does not apply. "
            "Use its original with the transformers engine."
        )
    return _RANK


def _pair_frame(model: Handle) -> Frame:
    """As llama.cpp's server arranges a pair."""
    vocab = llama_cpp.llama_model_get_vocab(model.pointer)
    assert vocab
    start, end, separator = (
        find(vocab) for find in (llama_cpp.llama_vocab_bos, llama_cpp.llama_vocab_eos, llama_cpp.llama_vocab_sep)
    )
    after = [separator if end < 0 else end] if llama_cpp.llama_vocab_get_add_eos(vocab) else []
    between = [*after, *([separator] if llama_cpp.llama_vocab_get_add_sep(vocab) else [])]
    if llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_WPM:
        # Its tokenizer always ends a text so, whatever the file's flags say.
        between = after = [separator]
    return Frame([start] if llama_cpp.llama_vocab_get_add_bos(vocab) else [], between, after)


class _Context:
    def __init__(self, model: Handle, pooling: int, tokens: int, threads: int, gpu: bool) -> None:
        params = llama_cpp.llama_context_default_params()
        # An input is pooled within one pass.
        params.n_ctx = params.n_batch = params.n_ubatch = self._tokens = max(tokens, _INPUTS_A_PASS)
        params.n_seq_max = _INPUTS_A_PASS
        params.n_threads = params.n_threads_batch = threads
        params.embeddings, params.pooling_type, params.kv_unified = True, pooling, True
        params.offload_kqv = params.op_offload = gpu
        if not (pointer := llama_cpp.llama_init_from_model(model.pointer, params)):
            raise InferqError(f"llama.cpp cannot set up a pass of {tokens} tokens: {take_reason()}")
        self.handle = Handle(pointer, llama_cpp.llama_free, model)
        self.dimensions = 1 if pooling == _RANK else llama_cpp.llama_model_n_embd_out(model.pointer)
        self._batch = Batch(self._tokens, _INPUTS_A_PASS)

    def compute(self, inputs: list[Encoded]) -> Vectors:
        starts = range(0, len(inputs), _INPUTS_A_PASS)
        return np.concatenate([self._pass(inputs[start : start + _INPUTS_A_PASS]) for start in starts])

    def _pass(self, inputs: list[Encoded]) -> Vectors:
        pointer, lengths = self.handle.pointer, [len(item.tokens) for item in inputs]
        if memory := llama_cpp.llama_get_memory(pointer):
            llama_cpp.llama_memory_clear(memory, False)
        batch = self._batch.fill(
            np.concatenate([item.tokens for item in inputs]).tolist(),
            [position for length in lengths for position in range(length)],
            np.repeat(np.arange(len(inputs)), lengths).tolist(),
            np.ones(sum(lengths), np.int8),
        )
        if status := llama_cpp.llama_decode(pointer, batch):
            raise RuntimeError(f"llama_decode returned {status}: {take_reason()}")
        pooled = (llama_cpp.llama_get_embeddings_seq(pointer, slot) for slot in range(len(inputs)))
        return np.stack([np.ctypeslib.as_array(vector, (self.dimensions,)) for vector in pooled])
