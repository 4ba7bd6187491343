"""How each family of models writes tool calls."""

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


HERMES = ToolFormat(
    "<tool_call>",
    "</tool_call>",
    first="<tool_call>",
    head='\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    between="\n<tool_call>",
)
LLAMA_3 = ToolFormat("<|python_tag|>", "", "", '{"name": "NAME", "parameters": ', "}", "; ", bare=True)
MISTRAL_LIST = ToolFormat(
    "[TOOL_CALLS]", "", "[TOOL_CALLS][", '{"name": "NAME", "arguments": ', "}", ", ", last="]", short_ids=True
)
MISTRAL = ToolFormat("[TOOL_CALLS]", "", "[TOOL_CALLS]", "NAME[ARGS]", "", "[TOOL_CALLS]", short_ids=True)

# Some vocabularies make these control tokens. They are text to the parsers and to grammars.
TOOL_MARKERS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")


def format_of(template: str) -> ToolFormat | None:
    """None for a template that knows no tools, or knows them in a format that is not parsed here."""
    if "tools" not in template:
        return None
    if "[TOOL_CALLS]" in template:
        return MISTRAL if "[ARGS]" in template else MISTRAL_LIST
    if "<tool_call>" in template and '"arguments"' in template.replace('\\"', '"'):
        return HERMES
    return LLAMA_3 if "ipython" in template else None
