"""Prompt-lookup speculative decoding: drafts are copied from where the last tokens came before, and verified."""

from array import array

# Longer matches than this are all alike.
_LONGEST_MATCH = 12
_SEARCHED_LENGTHS = (8, 4, 2)
_TOKEN_BYTES = array("q").itemsize
# A guessed token costs a row of the step whether or not it is right.
_WORTHWHILE_CHANCE = 0.45
_MEMORY = 0.99


class AcceptanceRates:
    """How often a guess has lately been right, by the length of the match behind it.

    Every guess is scored, sent to the model or not, so where text does not repeat, none is sent and nothing is lost.
    """

    def __init__(self) -> None:
        self._right = [0.0] * (_LONGEST_MATCH + 1)
        self._made = [1.0] * (_LONGEST_MATCH + 1)

    def chance(self, match: int) -> float:
        match = min(match, _LONGEST_MATCH)
        return self._right[match] / self._made[match]

    def score(self, match: int, right: bool) -> None:
        match = min(match, _LONGEST_MATCH)
        self._right[match] = self._right[match] * _MEMORY + right
        self._made[match] = self._made[match] * _MEMORY + 1


class Drafter:
    def __init__(self, tokens: list[int], acceptance: AcceptanceRates) -> None:
        """`tokens` is the sequence's own list, which goes on growing."""
        self._tokens = tokens
        self._acceptance = acceptance
        self._searchable = bytearray()
        self._read = len(tokens)
        # The `match` tokens before `source` equal the last ones read, so the token at `source` is the guess.
        self._source = 0
        self._match = 0

    def draft(self, limit: int) -> list[int]:
        tokens = self._tokens
        for token in tokens[self._read :]:
            if self._match:
                self._acceptance.score(self._match, right := tokens[self._source] == token)
                self._source, self._match = self._source + 1, (self._match + 1) * right
        self._read = len(tokens)
        if not self._match:
            self._search()
        draft: list[int] = []
        chance = 1.0
        for token in tokens[self._source : self._source + limit] if self._match else ():
            chance *= self._acceptance.chance(self._match + len(draft))
            if chance < _WORTHWHILE_CHANCE or token < 0:
                break
            draft.append(token)
        return draft

    def _search(self) -> None:
        text = self._searchable
        text += array("q", self._tokens[len(text) // _TOKEN_BYTES :]).tobytes()
        for length in _SEARCHED_LENGTHS:
            start = text.rfind(text[-length * _TOKEN_BYTES :], 0, len(text) - _TOKEN_BYTES)
            if start >= 0 and start % _TOKEN_BYTES == 0:
                self._source, self._match = start // _TOKEN_BYTES + length, length
                return
