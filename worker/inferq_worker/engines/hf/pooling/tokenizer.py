"""A checkpoint's tokenizer, split into the tokens of a text and the special tokens around them."""

from typing import Any

from tokenizers import Tokenizer, normalizers

from inferq_shared.errors import InferqError
from inferq_worker.engines.base import Frame


class PoolingTokenizer:
    def __init__(self, tokenizer: Any, lower_case: bool) -> None:
        self._takes_types = "token_type_ids" in tokenizer.model_input_names
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        # A tokenizer's file may hold the lengths that it was trained with.
        self._backend.no_padding()
        self._backend.no_truncation()
        if lower_case:
            own = self._backend.normalizer
            self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *([own] if own else [])])

    def __call__(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def frame(self, pair: bool) -> Frame:
        """Read off an example, and then checked against it."""
        example = self._backend.encode("a", "b" if pair else None)
        ids, types = example.ids, example.type_ids if self._takes_types else []
        first, second = ([n for n, part in enumerate(example.sequence_ids) if part == own] for own in (0, 1))
        end = first[-1] + 1
        between = ids[end : second[0]] if pair else []
        frame = Frame(ids[: first[0]], between, ids[(second or first)[-1] + 1 :])
        if any(types):
            frame = frame._replace(first_type_between=next(n for n, kind in enumerate(types) if kind) - end)
        made = frame.around(self(["a"])[0], self(["b"])[0] if pair else ())
        split = len(ids) if made.second_type_at is None else made.second_type_at
        if made.tokens.tolist() != ids or types not in ([], [int(n >= split) for n in range(len(ids))]):
            raise InferqError("The model's tokenizer arranges its special tokens in a way that inferq does not apply.")
        return frame
