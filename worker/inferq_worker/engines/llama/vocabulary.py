"""A GGUF file's tokenizer as a Vocabulary."""

import ctypes
import itertools
import re

import llama_cpp

from inferq_worker.engines.base import Frame, Vocabulary
from inferq_worker.engines.llama.native import Handle

# The tokens whose spelling llama.cpp reads as ordinary text unless it is told otherwise.
_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
# For many BPE vocabularies llama.cpp finds words by std::regex, which recurses for each character of a word and
# overflows the stack on a very long one. So a longer run of letters, of symbols or of spaces is encoded in parts.
_MAX_RUN_CHARS = 2048
_RUNS = [
    re.compile(rf"(?<!{kind}){kind}{{{_MAX_RUN_CHARS},}}")
    for kind in (r"[^\s!-/:-@\[-`{-~]", r"[^\sA-Za-z0-9]", r"[\s/]")
]


class LlamaVocabulary(Vocabulary):
    def __init__(self, model: Handle) -> None:
        # The model owns the vocabulary's memory.
        self._model = model
        vocab = llama_cpp.llama_model_get_vocab(model.pointer)
        assert vocab
        self._vocab = vocab
        self._runs = _RUNS if llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_BPE else []
        tokens = range(llama_cpp.llama_vocab_n_tokens(vocab))
        pieces = [self._piece(token) for token in tokens]
        attributes = [llama_cpp.llama_vocab_get_attr(vocab, token) for token in tokens]
        bos, eos = llama_cpp.llama_vocab_bos(vocab), llama_cpp.llama_vocab_eos(vocab)
        super().__init__(
            pieces,
            controls=[token for token in tokens if attributes[token] & _CONTROL],
            end_tokens=[token for token in tokens if llama_cpp.llama_vocab_is_eog(vocab, token)],
            start_token=bos if bos >= 0 and llama_cpp.llama_vocab_get_add_bos(vocab) else None,
            pads_first_word=pieces[self.encode("a", controls=False)[0]].startswith(b" "),
            added=[token for token in tokens if attributes[token] & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED],
        )
        self.template_variables = {
            name: pieces[token].decode(errors="replace") if token >= 0 else ""
            for name, token in {"bos_token": bos, "eos_token": eos}.items()
        }

    def encode(self, text: str, *, controls: bool) -> list[int]:
        # No cut is near a run's end, where a control token's spelling may begin.
        step = _MAX_RUN_CHARS // 2
        runs = (run for pattern in self._runs for run in pattern.finditer(text))
        cuts = sorted({cut for run in runs for cut in range(run.start() + step, run.end() - step + 1, step)})
        parts = (text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)]))
        return [token for part in parts for token in self._tokenize(part.encode(errors="replace"), controls)]

    def frame(self) -> Frame:
        """The special tokens that the file asks for around a text."""
        bare, framed = (self._tokenize(b"a", False, special) for special in (False, True))
        start = framed.index(bare[0])
        return Frame(before=framed[:start], after=framed[start + len(bare) :])

    def _tokenize(self, data: bytes, controls: bool, special: bool = False) -> list[int]:
        room = len(data) + 1
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(self._vocab, data, len(data), tokens, room, special, controls)
            if count >= 0:
                return tokens[:count]
            room = -count

    def _piece(self, token: int, room: int = 32) -> bytes:
        buffer = ctypes.create_string_buffer(room)
        length = llama_cpp.llama_token_to_piece(self._vocab, llama_cpp.llama_token(token), buffer, room, 0, True)
        return buffer.raw[:length] if length >= 0 else self._piece(token, -length)
