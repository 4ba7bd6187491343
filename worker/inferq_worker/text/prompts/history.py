"""Earlier tool calls and their results, as a template can take them."""

import hashlib
import itertools
import json
from collections import defaultdict, deque

from inferq_shared.protocol.jobs import Json
from inferq_worker.text.discovery.conventions import Conventions


def native_calls(messages: list[Json], conventions: Conventions) -> list[Json]:
    if conventions.ids != "given":
        _rename_calls(messages, short=conventions.ids == "short")
    if conventions.beside_calls != "both":
        messages = [turn for message in messages for turn in _without_content(message, conventions)]
    return messages if conventions.several_calls else _separate_calls(messages)


def spelled_out_calls(messages: list[Json]) -> list[Json]:
    """Calls and their results become text in the Hermes format."""
    plain: list[Json] = []
    after_result = False
    for message in messages:
        parts = message["content"]
        for call in message.pop("tool_calls", ()):
            parts += [
                "\n" if any(parts) else "",
                f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>",
            ]
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": ["<tool_response>\n", *parts, "\n</tool_response>"]}
        # Many templates insist that turns alternate.
        if after_result and message["role"] == "user":
            plain[-1]["content"] += ["\n", *message["content"]]
        else:
            plain.append(message)
        after_result = is_result
    return plain


def _rename_calls(messages: list[Json], short: bool) -> None:
    def hashed(given: str) -> str:
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    named: dict[str, str] = {}
    numbers = itertools.count()
    for message in messages:
        for call in message.get("tool_calls", ()):
            renamed = hashed(call["id"]) if short else f"functions.{call['function']['name']}:{next(numbers)}"
            named[call["id"]] = call["id"] = renamed
        if message["role"] == "tool":
            given = message.get("tool_call_id", "")
            message["tool_call_id"] = hashed(given) if short else named.get(given, given)


def _without_content(message: Json, conventions: Conventions) -> list[Json]:
    """Content beside calls joins their reasoning, or else gets a turn of its own."""
    if "tool_calls" not in message or message["content"] in ([], [""]):
        return [message]
    if conventions.beside_calls == "reasoning" and all(isinstance(part, str) for part in message["content"]):
        texts = [message.get("reasoning_content", ""), "".join(message["content"])]
        return [{**message, "content": [], "reasoning_content": "\n\n".join(filter(None, texts))}]
    return [{"role": "assistant", "content": message["content"]}, {**message, "content": []}]


def _separate_calls(messages: list[Json]) -> list[Json]:
    """Each call gets a turn of its own, followed by its result: such templates show no ids to pair them by."""
    separate: list[Json] = []
    rest = deque(messages)
    while rest:
        message = rest.popleft()
        results: defaultdict[str, list[Json]] = defaultdict(list)
        while "tool_calls" in message and rest and rest[0]["role"] == "tool":
            results[rest[0].get("tool_call_id", "")].append(rest[0])
            rest.popleft()
        for n, call in enumerate(message.get("tool_calls", ())):
            separate.append({**(message if n == 0 else {"role": "assistant", "content": []}), "tool_calls": [call]})
            separate += results.pop(call["id"], ())
        separate += itertools.chain(*results.values()) if "tool_calls" in message else [message]
    return separate
