"""Shows a serial number, which counts days, as a date, a time or a duration."""

import datetime
import re

from inferq_shared.tables.formats.workbook.number_formats.tokens import Token

# The calendar module would name them in this computer's language.
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
_DAY_SECONDS = 86_400
_PART = re.compile(r"\[?(y+|m+|d+|h+|s+)\]?|a{3,}|e+")
_EPOCH_1900 = datetime.date(1899, 12, 30).toordinal()
_EPOCH_1904 = datetime.date(1904, 1, 1).toordinal()
# Excel's 1900 date system counts a 29 February 1900, which never was.
_FALSE_LEAP_DAY = 60


def is_date(tokens: list[Token]) -> bool:
    """Beside digit placeholders, letters are a unit that was left without quotes, as in 0.0 ms."""
    codes = [token.code for token in _with_subseconds(tokens)]
    return any(map(_PART.fullmatch, codes)) and not {"0", "#", "?", "general"}.intersection(codes)


class DateFormat:
    def __init__(self, tokens: list[Token], date1904: bool) -> None:
        self._tokens = _with_minutes(_with_subseconds(tokens))
        self._date1904 = date1904
        codes = [token.code for token in self._tokens if token.code]
        self._decimals = max((len(code) - 1 for code in codes if code.startswith(".0")), default=0)
        self._twelve_hours = "am/pm" in codes or "a/p" in codes
        self._has_date = any(_PART.fullmatch(code) and code[0] in "ymdae" for code in codes)
        self._is_duration = any(code[0] == "[" for code in codes)

    def render(self, serial: float) -> str:
        """Raises ValueError or OverflowError for a day that is not in the calendar."""
        ticks = int(abs(serial) * _DAY_SECONDS * 10**self._decimals + 0.5)
        seconds, subseconds = divmod(ticks, 10**self._decimals)
        if serial < 0 and self._has_date:
            seconds = -seconds
        date = self._date(seconds // _DAY_SECONDS) if self._has_date else (0, 0, 0, 0)
        text = "".join(self._part(token, date, seconds, subseconds) for token in self._tokens)
        return f"-{text}" if serial < 0 and ticks and not self._has_date else text

    def value(self, serial: float) -> datetime.datetime | datetime.time | None:
        """None for a duration, which only its text states."""
        if self._is_duration or (not self._has_date and not 0 <= serial < 1):
            return None
        days, milliseconds = divmod(round(serial * _DAY_SECONDS * 1000), _DAY_SECONDS * 1000)
        time = (datetime.datetime.min + datetime.timedelta(milliseconds=milliseconds)).time()
        if not self._has_date:
            return time
        if not self._date1904 and days in (0, _FALSE_LEAP_DAY):
            return None
        return datetime.datetime.combine(datetime.date(*self._date(days)[:3]), time)

    def _date(self, days: int) -> tuple[int, int, int, int]:
        """The year, month, day and weekday."""
        date = datetime.date.fromordinal(days + (_EPOCH_1904 if self._date1904 else _EPOCH_1900))
        if not self._date1904 and 0 <= days <= _FALSE_LEAP_DAY:
            return (1900, 1, days, date.weekday()) if days <= 31 else (1900, 2, days - 31, date.weekday())
        return date.year, date.month, date.day, date.weekday()

    def _part(self, token: Token, date: tuple[int, int, int, int], seconds: int, subseconds: int) -> str:
        year, month, day, weekday = date
        code, size = token.code, len(token.code)
        hour = seconds // 3600 % 24
        match code[:1]:
            case "y" if size <= 2:
                return f"{year % 100:02}"
            case "y" | "e":
                return str(year)
            case "m" if size <= 2:
                return f"{month:0{size}}"
            case "m":
                return _MONTHS[month - 1][: {3: 3, 5: 1}.get(size)]
            case "d" if size <= 2:
                return f"{day:0{size}}"
            case "a" if code == "am/pm":
                return "AM" if hour < 12 else "PM"
            case "a" if code == "a/p":
                return token.text[0 if hour < 12 else 2]
            case "d" | "a" if size >= 3:
                return _WEEKDAYS[weekday][: 3 if size == 3 else None]
            case "h":
                return f"{(hour % 12 or 12) if self._twelve_hours else hour:0{min(size, 2)}}"
            case "M":
                return f"{seconds // 60 % 60:0{size}}"
            case "s":
                return f"{seconds % 60:0{min(size, 2)}}"
            case "[":
                return f"{seconds // _UNIT_SECONDS[code[1]]:0{size - 2}}"
            case "." if size > 1:
                return f".{subseconds:0{self._decimals}}"[:size]
            case "b" if code in ("bb", "bbbb"):
                # The Buddhist year.
                return str(year + 543)[-size:]
            case "g" | "b":
                # An era's name, or a choice of calendar. The year is given in full instead.
                return ""
        return token.text


def _with_subseconds(tokens: list[Token]) -> list[Token]:
    """Makes one token of the .00 in ss.00."""
    joined: list[Token] = []
    for token in tokens:
        if token.code == "0" and len(joined) > 1 and joined[-1].code[:1] == "." and "s" in joined[-2].code:
            joined[-1] = Token(f"{joined[-1].code}0", "")
        else:
            joined.append(token)
    return joined


def _with_minutes(tokens: list[Token]) -> list[Token]:
    """After hours or before seconds, m and mm are minutes and not the month. They become M and MM."""
    places = [index for index, token in enumerate(tokens) if _PART.fullmatch(token.code)]
    units = ["", *(tokens[index].code.lstrip("[")[0] for index in places), ""]
    minutes = {index for n, index in enumerate(places) if units[n] == "h" or units[n + 2] == "s"}
    return [
        Token(token.code.upper(), "") if index in minutes and token.code in ("m", "mm") else token
        for index, token in enumerate(tokens)
    ]
