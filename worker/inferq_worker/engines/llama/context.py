"""A llama.cpp context: one memory for all slots, and passes over it. It counts in the model's positions."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from inferq_shared.errors import InferqError
from inferq_worker.engines.base import Feed, Logits, Rows
from inferq_worker.engines.llama.native import Handle, take_reason

# With fewer prompt tokens than this, a pass's time goes on reading the weights.
_WORTH_A_PASS_TOKENS = 64


class Context:
    def __init__(self, model: Handle, *, slots: int, capacity: int, batch_tokens: int, threads: int, gpu: bool) -> None:
        # llama.cpp aborts unless a batch has room for a token of every slot, and cuts batches to the memory's size.
        self.batch_tokens = max(batch_tokens, slots)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(capacity, self.batch_tokens)
        params.n_batch = params.n_ubatch = self.batch_tokens
        params.n_seq_max = slots
        params.n_threads = params.n_threads_batch = threads
        params.kv_unified = True
        # The smaller cache for window layers can fill up with shared prefixes while the main one has room.
        params.swa_full = True
        # On wherever the device implements it for this model.
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO
        params.offload_kqv = params.op_offload = gpu
        if not (pointer := llama_cpp.llama_init_from_model(model.pointer, params)):
            raise InferqError(f"llama.cpp cannot set up a KV cache of {capacity} tokens: {take_reason()}")
        self.handle = Handle(pointer, llama_cpp.llama_free, model)
        if not (memory := llama_cpp.llama_get_memory(pointer)):
            raise InferqError("This model does not generate text.")
        self._memory = memory
        self._gpu = gpu
        vocab: Any = llama_cpp.llama_model_get_vocab(model.pointer)
        self._width = llama_cpp.llama_vocab_n_tokens(vocab)
        self._batch = Batch(self.batch_tokens, slots)
        self._needs_every_row = False

    def check_rows(self) -> None:
        """Some of llama.cpp's designs, such as CogVLM, return a pass's first rows of logits whichever are asked for.

        Such a model is then asked for every row. Slot 0 must be empty.
        """
        both = self._decode([Feed(0, 0, [0, 1], logits=2)]).copy()
        self.remove(0)
        last = self._decode([Feed(0, 0, [0, 1], logits=1)])
        self.remove(0)
        from_first, from_last = np.linalg.norm(both - last, axis=1)
        self._needs_every_row = bool(from_first < from_last)

    def decode(self, feeds: Sequence[Feed]) -> Logits:
        """Append text tokens. The result may be llama.cpp's own buffer, which lasts until the next pass."""
        singles, longer = ([feed for feed in feeds if (len(feed.tokens) == 1) == one] for one in (True, False))
        if self._gpu or not singles or sum(len(feed.tokens) for feed in longer) < _WORTH_A_PASS_TOKENS:
            return self._decode(feeds)
        # In a pass of unequal feeds, every token reads past the cells of all the pass's slots.
        logits = np.empty((sum(feed.logits for feed in feeds), self._width), np.float32)
        single = np.repeat([len(feed.tokens) == 1 for feed in feeds], [feed.logits for feed in feeds])
        logits[~single] = self._decode(longer)
        logits[single] = self._decode(singles)
        return logits

    def _decode(self, feeds: Sequence[Feed]) -> Logits:
        tokens, positions, slots, wanted = Rows.of(feeds)
        outputs = np.zeros(len(tokens), np.int8)
        outputs[wanted] = 1
        if len(tokens) <= self.batch_tokens:
            return self._pass(tokens, positions, slots, outputs)
        parts = [slice(start, start + self.batch_tokens) for start in range(0, len(tokens), self.batch_tokens)]
        return np.concatenate([self._pass(tokens[p], positions[p], slots[p], outputs[p]).copy() for p in parts])

    def copy(self, source: int, target: int, end: int = -1) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, end)

    def remove(self, slot: int, start: int = 0) -> bool:
        """False if the memory cannot go back to `start`. It can always go back to 0."""
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, slot, start, -1))

    def end(self, slot: int) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, slot)) + 1

    def size_bytes(self, slot: int) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self.handle.pointer, slot))

    def _pass(self, tokens: list[int], positions: list[int], slots: list[int], outputs: NDArray[np.int8]) -> Logits:
        asked = np.ones_like(outputs) if self._needs_every_row and outputs.any() else outputs
        if tokens:
            batch = self._batch.fill(tokens, positions, slots, asked)
            if status := llama_cpp.llama_decode(self.handle.pointer, batch):
                raise RuntimeError(f"llama_decode returned {status}: {take_reason()}")
        if not (rows := np.count_nonzero(asked)):
            return np.empty((0, self._width), np.float32)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.handle.pointer), (int(rows), self._width))
        return logits if asked is outputs else logits[outputs == 1]


class Batch:
    """A llama_batch over numpy arrays, so that filling it takes no call for each token."""

    def __init__(self, size: int, slots: int) -> None:
        self._tokens = np.zeros(size, np.int32)
        self._positions = np.zeros(size, np.int32)
        self._outputs = np.zeros(size, np.int8)
        # Each token has a list of slots, given by its length and its address. Here every list has one slot.
        self._list_lengths = np.ones(size, np.int32)
        self._list_addresses = np.zeros(size, np.uintp)
        self._lists = np.arange(slots, dtype=np.int32)
        self._address_of_slot = (self._lists.ctypes.data + self._lists.itemsize * np.arange(slots)).astype(np.uintp)
        integers = ctypes.POINTER(ctypes.c_int32)
        self._struct = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(integers),
            pos=self._positions.ctypes.data_as(integers),
            n_seq_id=self._list_lengths.ctypes.data_as(integers),
            seq_id=self._list_addresses.ctypes.data_as(ctypes.POINTER(integers)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(
        self, tokens: list[int], positions: list[int], slots: list[int], outputs: NDArray[np.int8]
    ) -> llama_cpp.llama_batch:
        count = self._struct.n_tokens = len(tokens)
        self._tokens[:count] = tokens
        self._positions[:count] = positions
        self._list_addresses[:count] = self._address_of_slot[slots]
        self._outputs[:count] = outputs
        return self._struct
