"""What the World models share: a vocabulary, a chat format and sampling settings."""

from ast import literal_eval
from importlib.resources import files

from inferq_worker.engines.base import Vocabulary

_END_OF_TEXT = 0

# A blank line is all that separates turns, so a message may not hold one.
CHAT_TEMPLATE = r"""
{%- for message in messages %}
    {{- message.role | capitalize }}:
    {%- for line in message.content.replace('\r\n', '\n').strip().split('\n') if line.strip() %}
        {{- (' ' if loop.first else '\n') + line }}
    {%- endfor %}
    {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant: <think' if enable_thinking else 'Assistant:' }}
{%- endif %}"""

DEFAULTS = {
    "temperature": 1.0,
    "top_p": 0.3,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "penalty_decay": 0.996,
    "stop": ["\n\n"],
}


class WorldVocabulary(Vocabulary):
    """Takes the longest piece that matches, as the package's tokenizer does, without that one's 300 MB trie."""

    def __init__(self) -> None:
        with (files("rwkv") / "rwkv_vocab_v20230424.txt").open(encoding="utf-8") as lines:
            # A line is a token, counted from 1, its piece as a Python literal, and the piece's length.
            spellings = [literal_eval(line[line.index(" ") + 1 : line.rindex(" ")]) for line in lines]
        pieces = [b"", *(piece.encode() if isinstance(piece, str) else piece for piece in spellings)]
        super().__init__(pieces, controls=[_END_OF_TEXT], end_tokens=[_END_OF_TEXT], pads_first_word=True)
        self._tokens = {piece: token for token, piece in enumerate(pieces)}
        self._prefixes = {piece[:end] for piece in pieces for end in range(1, len(piece) + 1)}

    def encode(self, text: str, *, controls: bool) -> list[int]:
        data = text.encode()
        tokens = []
        start = 0
        while start < len(data):
            end = start + 1
            while end < len(data) and data[start : end + 1] in self._prefixes:
                end += 1
            # Every single byte is a piece.
            while data[start:end] not in self._tokens:
                end -= 1
            tokens.append(self._tokens[data[start:end]])
            start = end
        return tokens
