"""Text from models and users, made safe to show."""

import logging
import sys

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS} | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def for_terminal(text: str) -> str:
    """Control characters spelled out, so that a terminal acts on none but newline and tab.

    It works a character at a time, so a stream may be split anywhere. Rich needs `markup=False` as well.
    """
    return text.translate(_VISIBLE)


def report(message: str) -> None:
    """A failure or a remark, kept out of the output that scripts read."""
    print(f"inferq: {for_terminal(message)}", file=sys.stderr)


class RemarkHandler(logging.Handler):
    """Shows what the libraries below the commands log for the user."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar redirects it.
        print(for_terminal(record.getMessage()), file=sys.stderr)
