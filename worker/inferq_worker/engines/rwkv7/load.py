"""Loads an RWKV-7 World checkpoint."""

import logging

import torch

from inferq_shared.errors import InferqError, describe
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import DEFAULT_CONTEXT_TOKENS, Feed, TextModel
from inferq_worker.engines.common.sizing import kv_budget_bytes
from inferq_worker.engines.common.torch_devices import default_device, existing_device, free_vram_bytes
from inferq_worker.engines.rwkv7.checkpoint import Checkpoint
from inferq_worker.engines.rwkv7.engine import RwkvEngine
from inferq_worker.engines.rwkv7.network import Network
from inferq_worker.engines.rwkv7.world import CHAT_TEMPLATE, DEFAULTS, WorldVocabulary
from inferq_worker.engines.weights import find_weights
from inferq_worker.engines.weights.files import identify
from inferq_worker.machine.placement import Share

log = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def load(settings: ModelSettings, share: Share) -> TextModel:
    torch.set_num_threads(share.threads)
    device, dtype = _strategy(settings)
    vocabulary = WorldVocabulary()
    path = find_weights(settings)["model"]
    network = Network(Checkpoint(path, device, dtype, packs=device.type == "cpu" and not settings.strategy))
    if network.vocabulary_size < len(vocabulary.pieces):
        raise InferqError(f"{path.name} is not a World model: its vocabulary has {network.vocabulary_size} tokens.")
    context_tokens = settings.context_tokens or DEFAULT_CONTEXT_TOKENS
    engine = RwkvEngine(network, _slots(network, settings, share), context_tokens, settings.step_tokens)
    try:
        # Weights of the wrong shape should fail the load, and not the first job.
        engine.feed([Feed(0, 0, [0, 0], logits=1)])
    except RuntimeError as error:
        raise InferqError(f"{path.name} cannot be run. {describe(error)}") from None
    engine.free(0)
    return TextModel(
        engine,
        vocabulary,
        str(device),
        CHAT_TEMPLATE,
        defaults=DEFAULTS,
        weights_id=identify([path]),
        set_threads=torch.set_num_threads,
        vram_bytes=torch.cuda.memory_reserved if device.type == "cuda" else None,
    )


def _strategy(settings: ModelSettings) -> tuple[torch.device, torch.dtype]:
    wanted = settings.device_of()
    default = wanted or default_device()
    name, precision = (settings.strategy or f"{default} {'fp32' if default == 'cpu' else 'fp16'}").split()
    if wanted and wanted.removesuffix(":0") != name.removesuffix(":0"):
        raise InferqError(f"device is {wanted}, but strategy is {settings.strategy}. Set only one of them.")
    return existing_device(name), _DTYPES[precision]


def _slots(network: Network, settings: ModelSettings, share: Share) -> int:
    state_bytes = sum(part.nbytes for part in network.empty_state(1))
    budget = kv_budget_bytes(settings, share, free_vram_bytes(network.device))
    jobs = min(settings.slots, budget // (2 * state_bytes))
    if not jobs:
        raise InferqError(f"A job and its cached prefix need {2 * state_bytes / 2**20:.1f} MB. Raise kv_cache_mb.")
    if jobs < settings.slots:
        log.info("Memory for states limits the jobs at once to %d. kv_cache_mb raises it.", jobs)
    return 2 * jobs
