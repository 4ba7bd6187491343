"""A GGUF file's tokenizer as a Vocabulary."""

import ctypes

import llama_cpp

from inferq_worker.engines.base import Vocabulary
from inferq_worker.engines.llama.native import Handle

# The tokens whose spelling llama.cpp reads as ordinary text unless it is told otherwise.
_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN


class LlamaVocabulary(Vocabulary):
    def __init__(self, model: Handle) -> None:
        # The model owns the vocabulary's memory.
        self._model = model
        vocab = llama_cpp.llama_model_get_vocab(model.pointer)
        assert vocab
        self._vocab = vocab
        tokens = range(llama_cpp.llama_vocab_n_tokens(vocab))
        pieces = [self._piece(token) for token in tokens]
        bos, eos = llama_cpp.llama_vocab_bos(vocab), llama_cpp.llama_vocab_eos(vocab)
        super().__init__(
            pieces,
            controls=[token for token in tokens if llama_cpp.llama_vocab_get_attr(vocab, token) & _CONTROL],
            end_tokens=[token for token in tokens if llama_cpp.llama_vocab_is_eog(vocab, token)],
            start_token=bos if bos >= 0 and llama_cpp.llama_vocab_get_add_bos(vocab) else None,
            pads_first_word=pieces[self.encode("a", controls=False)[0]].startswith(b" "),
        )
        self.template_variables = {
            name: pieces[token].decode(errors="replace") if token >= 0 else ""
            for name, token in {"bos_token": bos, "eos_token": eos}.items()
        }

    def encode(self, text: str, *, controls: bool) -> list[int]:
        data = text.encode(errors="replace")
        room = len(data) + 1
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(self._vocab, data, len(data), tokens, room, False, controls)
            if count >= 0:
                return tokens[:count]
            room = -count

    def _piece(self, token: int, room: int = 32) -> bytes:
        buffer = ctypes.create_string_buffer(room)
        length = llama_cpp.llama_token_to_piece(self._vocab, llama_cpp.llama_token(token), buffer, room, 0, True)
        return buffer.raw[:length] if length >= 0 else self._piece(token, -length)
