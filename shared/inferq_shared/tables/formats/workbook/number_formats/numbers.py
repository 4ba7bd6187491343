"""Shows a number in decimal, scientific or fraction notation. The sign is the caller's concern."""

import re
from collections.abc import Callable, Sequence
from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

from inferq_shared.tables.formats.workbook.number_formats.tokens import Token

# What each digit placeholder shows where the number has no digit for it.
_PLACEHOLDERS = {"0": "0", "#": "", "?": " "}
_ROUNDING = Context(prec=MAX_PREC, rounding=ROUND_HALF_UP)
_FRACTION = re.compile(r"([0#?]+)( *)/( *)([1-9][0-9]*|[0#?]+)")


def general(number: float) -> str:
    """All of Excel's 15 digits, as in a column that is wide enough. A narrow one would turn an id into 1.23E+11."""
    if isinstance(number, int):
        return str(number)
    text = f"{number or 0:.15G}"
    return f"{Decimal(text):f}" if 1e-9 <= abs(number) < 1 else text


def renderer(tokens: list[Token]) -> Callable[[float], str]:
    shape = _shape(tokens)
    if any(token.code in ("general", "@") for token in tokens):
        return lambda number: "".join(general(number) if t.code in ("general", "@") else t.text for t in tokens)
    if fraction := _FRACTION.search(shape):
        return _fraction(tokens, fraction)
    if scientific := re.search("[0#?.]E", shape):
        return _scientific(tokens[: scientific.end() - 1], tokens[scientific.end() - 1], tokens[scientific.end() :])
    return _Digits(tokens).render


def is_identifier(tokens: list[Token]) -> bool:
    """Whether it pads with zeros or sets digits apart, as for a postal code or a phone number."""
    shape = _shape([token for token in tokens if token.text != ","])
    return not re.search("[.%E]", shape) and not _FRACTION.search(shape) and bool(re.search("00|[0#] +[0#]", shape))


def _shape(tokens: list[Token]) -> str:
    """A character for each token, so that a pattern can find its parts. Text is a space."""
    return "".join(
        "E" if code in ("e+", "e-") else code if len(code) == 1 and code in "0123456789#?.,/%" else " "
        for code, _ in tokens
    )


def _decimal(number: float) -> Decimal:
    """Rounding starts from 15 digits, as in Excel, where 1.005 rounds up."""
    return Decimal(number if isinstance(number, int) else f"{number:.15g}")


class _Digits:
    """Placeholders on either side of a decimal point, with any text among them."""

    def __init__(self, tokens: list[Token]) -> None:
        shape = _shape(tokens)
        # After a placeholder, a comma groups thousands if another follows, and otherwise divides by 1,000.
        commas = list(re.finditer(r"(?<=[0#?]),+(?=([0#?])?)", shape))
        self._grouped = any(found[1] for found in commas)
        self._scale = 2 * shape.count("%") - 3 * sum(len(found[0]) for found in commas if not found[1])
        dropped = {index for found in commas for index in range(*found.span())}
        tokens = [token for index, token in enumerate(tokens) if index not in dropped]
        shape = _shape(tokens)
        point = shape.index(".") if "." in shape and re.search("[0#?]", shape) else len(tokens)
        self._whole, self._decimals = tokens[:point], tokens[point:]
        self.whole_places = _places(self._whole)
        self._step = Decimal(1).scaleb(-_places(self._decimals))
        if self._decimals and not self.whole_places:
            self._whole.append(Token("#", "#"))

    def render(self, number: float) -> str:
        return self.fill(self.rounded(_decimal(number).scaleb(self._scale, _ROUNDING)))

    def rounded(self, number: Decimal) -> Decimal:
        return _ROUNDING.quantize(number, self._step)

    def fill(self, number: Decimal) -> str:
        whole, _, decimals = f"{number:f}".partition(".")
        digits = iter(decimals.rstrip("0"))
        tail = (next(digits, _PLACEHOLDERS[code]) if code in _PLACEHOLDERS else text for code, text in self._decimals)
        return _fill_whole(self._whole, whole.lstrip("0"), self._grouped) + "".join(tail)


def _places(tokens: Sequence[Token]) -> int:
    return sum(token.code in _PLACEHOLDERS for token in tokens)


def _fill_whole(tokens: Sequence[Token], digits: str, grouped: bool = False) -> str:
    """Fills from the right. The first placeholder takes all the digits that remain."""
    parts, places, position = [], _places(tokens), 0
    for code, text in reversed(tokens):
        if code not in _PLACEHOLDERS:
            parts.append(text)
            continue
        places -= 1
        taken, digits = (digits[-1:], digits[:-1]) if places else (digits, "")
        for digit in reversed(taken or _PLACEHOLDERS[code]):
            parts.append(f"{digit}," if grouped and position and position % 3 == 0 and digit != " " else digit)
            position += 1
    return "".join(reversed(parts))


def _scientific(before: list[Token], marker: Token, after: list[Token]) -> Callable[[float], str]:
    mantissa = _Digits(before)
    # In ##0.0E+0, engineering notation, the exponent is a multiple of three.
    step = max(mantissa.whole_places, 1)

    def render(number: float) -> str:
        exact = _decimal(number)
        exponent = exact.adjusted() // step * step if exact else 0
        if mantissa.rounded(exact.scaleb(-exponent)) >= 10**step:
            exponent += step
        sign = "-" if exponent < 0 else "+" if marker.code == "e+" else ""
        digits = mantissa.fill(mantissa.rounded(exact.scaleb(-exponent)))
        return f"{digits}{marker.text[0]}{sign}{_fill_whole(after, str(abs(exponent)))}"

    return render


def _fraction(tokens: list[Token], found: re.Match[str]) -> Callable[[float], str]:
    before = tokens[: found.start()]
    whole, is_mixed = _Digits(before), bool(_places(before))
    after = "".join(token.text for token in tokens[found.end() :])
    fixed = int(found[4]) if found[4][0] not in _PLACEHOLDERS else None

    def render(number: float) -> str:
        exact = Fraction(_decimal(number))
        denominator = fixed or exact.limit_denominator(10 ** len(found[4]) - 1).denominator
        numerator = int(exact * denominator + Fraction(1, 2))
        units, numerator = divmod(numerator, denominator) if is_mixed else (0, numerator)
        if is_mixed and not numerator:
            return (whole.fill(Decimal(units)).rstrip() or "0") + after
        return f"{whole.fill(Decimal(units))}{numerator}{found[2]}/{found[3]}{denominator}{after}"

    return render
