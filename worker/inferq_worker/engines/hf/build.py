"""Chooses the fastest engine that gives a model's own logits, and sizes it."""

import gc
import logging
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from inferq_shared.errors import InferqError, describe
from inferq_shared.settings import ModelSettings
from inferq_worker.engines import kernels
from inferq_worker.engines.base import Engine, Feed, Vocabulary
from inferq_worker.engines.common import torch_devices
from inferq_worker.engines.common.sizing import fitted_context, kv_budget_bytes, wanted_context
from inferq_worker.engines.hf import attention, tower
from inferq_worker.engines.hf.checkpoint import Checkpoint
from inferq_worker.engines.hf.longrope import rotate_by_sequence
from inferq_worker.engines.hf.mixers import find_mixers, run_in_groups
from inferq_worker.engines.hf.on_gpu import speed_up
from inferq_worker.engines.hf.packed import PackedEngine
from inferq_worker.engines.hf.plain import PlainEngine
from inferq_worker.engines.hf.precision import is_packed
from inferq_worker.engines.hf.step import AttentionCall, Memory, Unsupported
from inferq_worker.engines.hf.survey import Survey, set_text_attention
from inferq_worker.engines.hf.vision import HfVision
from inferq_worker.machine.placement import Share

log = logging.getLogger(__name__)

# The engine's own record of a token, which matters only for a model with no attention.
_RECORD_BYTES = 64


class _Sizes(NamedTuple):
    slots: int
    capacity: int
    context_tokens: int


def build_engine(
    checkpoint: Checkpoint, processor: Any, vocabulary: Vocabulary, settings: ModelSettings, share: Share
) -> tuple[Engine, HfVision | None]:
    model, vision, survey = _read(checkpoint, processor)
    wanted = wanted_context(settings, getattr(model.config.get_text_config(), "max_position_embeddings", None))
    sizes = partial(_sizes, model, settings, share, wanted)
    try:
        calls, probed = _pack(model, vision, survey, wanted)
    except Exception as error:
        reason = str(error) if isinstance(error, Unsupported) else describe(error)
        if settings.int8:
            raise InferqError(f"int8 needs a model whose jobs can be batched, and {reason}.") from None
        log.warning("This model's jobs cannot be batched, and take turns instead: %s", reason)
        for mixer in find_mixers(model):
            vars(mixer).pop("forward", None)
        set_text_attention(model, survey.implementation if survey.has_plain_scores else "eager")
        trial = partial(PlainEngine, model, vision, 2, wanted, wanted)
        takes_chunks = False
        with suppress(Exception):
            takes_chunks = survey.caches_only_keys_and_values and survey.agrees_with(trial(True), pictures=False)
        plain = PlainEngine(model, vision, *sizes(*trial(takes_chunks=False).measure(4)), takes_chunks)
        plain.path = f"takes turns, because {reason}"
        return plain, vision
    # The trial's keys and values were float32.
    rounds = is_packed(model) and not kernels.exact.get()
    slots, capacity, context_tokens = sizes(probed.bytes_per_token // (2 if rounds else 1), probed.bytes_per_slot)
    memory = Memory(capacity, slots, rounds)
    engine = PackedEngine(model, vision, calls, memory, context_tokens, rewinds=not survey.states)
    engine.path = f"batched, with {'compiled kernels' if _compiles(model) else 'portable attention'}"
    if torch_devices.is_gpu(model.device):
        speed_up(engine, model, calls)
    elif _compiles(model) and is_packed(model):
        _speed_up_on_cpu(engine, model, calls, checkpoint, vocabulary if settings.int8 else None)
    elif settings.int8:
        raise InferqError("int8 needs the compiled kernels, and the log says why they are not used.")
    return engine, vision


def _speed_up_on_cpu(
    engine: PackedEngine, model: Any, calls: list[AttentionCall], checkpoint: Checkpoint, for_int8: Vocabulary | None
) -> None:
    from inferq_worker.engines.hf.fused import can_fuse, fuse_layers
    from inferq_worker.engines.hf.int8 import quantize_linears
    from inferq_worker.engines.kernels.logits import shortlists

    # Only 16-bit weights can be compared exactly.
    fusable = can_fuse(model, calls, engine.context_tokens)
    if for_int8:
        quantize_linears(model, engine, for_int8, checkpoint.packed_files)
        engine.memory.layers.clear()
    if fusable:
        fuse_layers(model, calls)
    engine.shortlist = lambda feeds, temperatures: shortlists(engine.feed(feeds), temperatures)
    # Kernels compile at their first call, which should not be a job's.
    engine.shortlist([Feed(0, 0, [10], 1)], [1])
    engine.free(0)


def _read(checkpoint: Checkpoint, processor: Any) -> tuple[Any, HfVision | None, Survey]:
    def read(pack: bool) -> tuple[Any, HfVision | None, Survey]:
        model = checkpoint.read(pack=pack)
        vision = HfVision(model, processor) if processor else None
        return model, vision, Survey(model, vision)

    if checkpoint.packs:
        try:
            return read(pack=True)
        except (AttributeError, TypeError, RuntimeError) as error:
            log.warning("This model does not run on 16-bit weights, so they take 32: %s", describe(error))
        gc.collect()
    return read(pack=False)


def _compiles(model: Any) -> bool:
    return model.device.type == "cpu" and model.dtype == torch.float32 and kernels.usable("attention")


def _pack(model: Any, vision: HfVision | None, survey: Survey, wanted: int) -> tuple[list[AttentionCall], Memory]:
    """Make the model take packed batches, or raise. Returns its attention calls, and the memory of a trial."""
    calls = survey.attention_calls(wanted)
    set_text_attention(model, attention.IMPLEMENTATION)
    if vision and _compiles(model):
        tower.speed_up(model)
    rotate_by_sequence(model)

    def trial() -> Memory:
        memory = Memory(sum(map(len, survey.prompts)), 2)
        agrees = survey.agrees_with(PackedEngine(model, vision, calls, memory, memory.capacity, not survey.states))
        # A state that is left out may change the logits of so short a prompt too little to show.
        if not agrees or len(memory.states) != survey.states:
            raise Unsupported("packing changes its logits")
        return memory

    if survey.states:
        mixers = find_mixers(model)
        if _compiles(model):
            try:
                from inferq_worker.engines.hf.compiled_mixers import run_compiled

                run_compiled(mixers)
                return calls, trial()
            except Exception as error:
                log.info("This model's recurrent layers run without kernels: %s", describe(error))
        run_in_groups(model, mixers)
    return calls, trial()


def _sizes(model: Any, settings: ModelSettings, share: Share, wanted: int, per_token: int, per_slot: int) -> _Sizes:
    """Recurrent states may take all of the cache's memory that two whole contexts leave, and at least half."""
    budget, per_token = (
        kv_budget_bytes(settings, share, torch_devices.free_vram_bytes(model.device)),
        max(per_token, _RECORD_BYTES),
    )
    for_states = max(budget // 2, budget - 2 * wanted * per_token)
    slots = 2 * min(settings.slots, max(1, for_states // max(1, 2 * per_slot)))
    if slots < 2 * settings.slots:
        log.info(
            "The recurrent states' memory limits this model to %d jobs at once. kv_cache_mb raises it.", slots // 2
        )
    capacity = max(0, min((budget - slots * per_slot) // per_token, slots * wanted))
    return _Sizes(slots, capacity, fitted_context(settings, wanted, capacity))
