"""Keeps users' text from becoming control tokens, which servers find anywhere in a rendered chat."""

import re
from collections.abc import Iterator
from typing import Any

from cachetools import LRUCache

from inferq_shared.protocol.jobs import Json
from inferq_worker.engines.server.dialects import Dialect
from inferq_worker.engines.server.upstream import Upstream

# Anything in brackets, with a letter and no white space. The lookahead finds those that overlap.
_CANDIDATE = re.compile(r"(?=([<\[◁\]](?=\S{0,3}[^\W\d])[^\s<>\[\]◁▷]{1,48}[>\]▷\[]))")
# For a server that does not show its tokens: the spellings of the common families.
_LIKELY_MARKER = re.compile(
    r"<[|｜].*|.*[|｜]>|</?(s|think|tool_\w+)>|<(bos|eos|\w+_of_\w+)>|\[/?(INST|THINK|SYSTEM_PROMPT|\w*TOOL\w+)\]"  # noqa: RUF001
)
# Gemma has tokens for these, and was trained to read pages with them.
_HTML_TAG = re.compile(
    r"</?([abiu]|blockquote|body|caption|code|div|em|footer|h[1-6]|html|iframe|li|[ou]l|span|strong|su[bp]"
    r"|table|t[dhr]|tbody|tfoot|thead)>"
)
_ZERO_WIDTH_SPACE = "\u200b"
_USERS_FIELDS = ("messages", "tools", "chat_template_kwargs")


class MarkerGuard:
    """A marker's spelling gets a zero-width space after its first character."""

    def __init__(self, upstream: Upstream, dialect: Dialect, model: str) -> None:
        self._upstream = upstream
        self._dialect = dialect
        self._model = model
        self._known: LRUCache[str, bool] = LRUCache(10_000)

    async def escaped(self, body: Json) -> Json:
        fields = {name: body[name] for name in _USERS_FIELDS if name in body}
        candidates = {found for text in _strings(fields) for found in _CANDIDATE.findall(text)}
        markers = {text for text in candidates if self._known.get(text)}
        if unknown := {text for text in candidates if text not in self._known}:
            markers |= await self._markers_among(unknown)
            self._known.update({text: text in markers for text in unknown})
        return body | _escaped(fields, markers) if markers else body

    async def _markers_among(self, candidates: set[str]) -> set[str]:
        text = " x ".join(candidates)
        if self._dialect.tokenizer == "vllm":
            body = {"model": self._model, "prompt": text, "return_token_strs": True, "add_special_tokens": False}
            pieces = (await self._upstream.ask("../tokenize", body))["token_strs"]
        elif self._dialect.tokenizer == "llama-server":
            reply = await self._upstream.ask(
                "../tokenize", {"model": self._model, "content": text, "with_pieces": True}
            )
            pieces = [token["piece"] for token in reply["tokens"]]
        else:
            pieces = filter(_LIKELY_MARKER.fullmatch, candidates)
        return {text for text in candidates.intersection(map(str, pieces)) if not _HTML_TAG.fullmatch(text)}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict) and not _is_picture(value):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def _is_picture(value: Any) -> bool:
    """Its megabytes are inferq's own base64."""
    return (
        isinstance(value, dict)
        and value.keys() == {"url"}
        and bool(re.fullmatch(r"data:[\w/;,+=]+", str(value["url"])))
    )


def _escaped(value: Any, markers: set[str]) -> Any:
    if isinstance(value, str):
        cuts = [found.start() + 1 for found in _CANDIDATE.finditer(value) if found[1] in markers]
        return _ZERO_WIDTH_SPACE.join(value[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
    if isinstance(value, dict):
        return {_escaped(name, markers): _escaped(item, markers) for name, item in value.items()}
    return [_escaped(item, markers) for item in value] if isinstance(value, list) else value
