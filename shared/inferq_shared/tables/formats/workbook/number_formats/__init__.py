"""The text that a number format makes of a cell's value (ECMA-376, part 1, 18.8.31)."""

import re
from typing import Any

from inferq_shared.tables.formats.workbook.number_formats import built_in, dates, numbers
from inferq_shared.tables.formats.workbook.number_formats.tokens import Condition, Section, split

# Excel allows 255 characters. Every cell of that format would pay for a much longer one.
_MAX_CODE_CHARS = 1000
_SYSTEM_DATE = re.compile(r"\[\$-(F800|x-sysdate)\]", re.IGNORECASE)
_SYSTEM_TIME = re.compile(r"\[\$-(F400|x-systime)\]", re.IGNORECASE)
_PADDING = re.compile("  +")


class NumberFormat:
    def __init__(self, code: str, date1904: bool = False) -> None:
        if not code or len(code) > _MAX_CODE_CHARS:
            code = "General"
        elif _SYSTEM_DATE.match(code):
            code = built_in.LONG_DATE
        elif _SYSTEM_TIME.match(code):
            code = built_in.LONG_TIME
        self.is_general = code.lower() in ("general", "@")
        sections = split(code)[:4]
        self._text = sections.pop().tokens if len(sections) == 4 or sections[-1].has("@") else None
        self._sections = [
            _NumberSection(section, _implied_condition(sections, index), date1904)
            for index, section in enumerate(sections)
        ]
        self.is_date = any(section.date for section in self._sections)

    def show_text(self, text: str) -> str:
        if self._text is None:
            return text
        return "".join(text if code == "@" else literal for code, literal in self._text if code != "_")

    def show_number(self, number: float) -> tuple[Any, str]:
        """The value that the number stands for, such as a date or a postal code, and its text."""
        if not self.is_general:
            for section in self._sections:
                if section.condition is None or section.condition.holds(number):
                    try:
                        return section.show(number)
                    except (ValueError, OverflowError):
                        # Excel shows ##### for a date past the year 9999.
                        break
        return number, numbers.general(number)


def _implied_condition(sections: list[Section], index: int) -> Condition | None:
    """Unless they say otherwise, sections are for positive numbers, negative numbers and zero."""
    if index == len(sections) - 1 and (index != 1 or sections[0].condition):
        return None
    return Condition("<", 0) if index else Condition(">=" if len(sections) == 2 else ">", 0)


class _NumberSection:
    def __init__(self, section: Section, implied: Condition | None, date1904: bool) -> None:
        self.condition = section.condition or implied
        # A section for negative numbers spells out its own sign.
        self._signed = not (self.condition and self.condition.only_negative)
        self.date = dates.DateFormat(section.tokens, date1904) if dates.is_date(section.tokens) else None
        self._render = numbers.renderer(section.tokens)
        self._is_identifier = numbers.is_identifier(section.tokens)

    def show(self, number: float) -> tuple[Any, str]:
        if self.date:
            text = self.date.render(number if self._signed else abs(number)).strip()
            value = self.date.value(number)
            return text if value is None else value, text
        text = self._render(abs(number))
        # What rounds to zero has no sign.
        sign = "-" if number < 0 and self._signed and text != self._render(0) else ""
        text = sign + _PADDING.sub(" ", text).strip(" ")
        return text if self._is_identifier else number, text
