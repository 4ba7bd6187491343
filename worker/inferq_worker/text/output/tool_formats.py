"""How each family of models writes tool calls."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    # The marker that begins calls, and the one that ends a call, if any.
    opener: str
    closer: str
    # A grammar writes: first, head, the arguments, tail; then for each further call: between, head, …; then last.
    first: str
    head: str
    tail: str
    between: str
    last: str = ""
    # A message that begins with a JSON object may be a call, with no marker.
    bare: bool = False
    # The template insists on ids of nine letters and digits.
    short_ids: bool = False
    # The template refuses a message that holds several calls.
    one_call_a_turn: bool = False


HERMES = ToolFormat(
    "<tool_call>",
    "</tool_call>",
    first="<tool_call>",
    head='\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    between="\n<tool_call>",
)
LLAMA_3 = ToolFormat(
    "<|python_tag|>", "", "", '{"name": "NAME", "parameters": ', "}", "; ", bare=True, one_call_a_turn=True
)
MISTRAL_LIST = ToolFormat(
    "[TOOL_CALLS]", "", "[TOOL_CALLS][", '{"name": "NAME", "arguments": ', "}", ", ", last="]", short_ids=True
)
MISTRAL = ToolFormat("[TOOL_CALLS]", "", "[TOOL_CALLS]", "NAME[ARGS]", "", "[TOOL_CALLS]", short_ids=True)

# Some vocabularies make these control tokens. They are text to the parsers and to grammars.
TOOL_MARKERS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")


_CALL_STARTS = {
    HERMES: r'<tool_call>\s*\{"name": "NAME", "arguments": ',
    MISTRAL_LIST: r'\[TOOL_CALLS\]\s*\[\{"name": "NAME", "arguments": ',
    MISTRAL: r"\[TOOL_CALLS\]NAME(\[CALL_ID\]\w+)?\[ARGS\]",
    LLAMA_3: r'\{"name": "NAME", "parameters": ',
}


def format_of(text: str, name: str, arguments: str) -> ToolFormat | None:
    """The format in which a text holds this call. None if it is not one that is parsed here."""
    starts = ((form, start.replace("NAME", re.escape(name))) for form, start in _CALL_STARTS.items())
    return next((form for form, start in starts if re.search(start + re.escape(arguments), text)), None)
