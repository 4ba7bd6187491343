"""Text from models and users, made safe to show."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS} | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def for_terminal(text: str) -> str:
    """Control characters spelled out, so that a terminal acts on none but newline and tab.

    It works a character at a time, so a stream may be split anywhere. Rich needs `markup=False` as well.
    """
    return text.translate(_VISIBLE)
