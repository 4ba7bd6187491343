"""The text that a number format gives a value."""

import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferq_shared.tables.formats.workbook.number_formats import NumberFormat

ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'
PHONE = r"[<=9999999]###\-####;\(###\)\ ###\-####"
SCALED = '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0'


@pytest.mark.parametrize(
    ("code", "number", "text"),
    [
        ("General", 0.1 + 0.2, "0.3"),
        ("General", 12.0, "12"),
        ("General", -0.00001234, "-0.00001234"),
        ("General", 123456789012, "123456789012"),
        ("General", 1.5e21, "1.5E+21"),
        ('General" kg";(General)', -2.5, "(2.5)"),
        ("@", 7, "7"),
        ("0", 2.5, "3"),
        ("0.00", 1.005, "1.01"),
        ("0.00", -0.001, "0.00"),
        ("#.##", 0.5, ".5"),
        (".00", 12.5, "12.50"),
        ("#,##0", -1234567.5, "-1,234,568"),
        ("0,000", 12, "0,012"),
        ('#,##0.0,,"M"', 1234567890, "1,234.6M"),
        ("0.0%;(0.0%)", -0.075, "(7.5%)"),
        ('0.0"%"', 7.5, "7.5%"),
        ('"$"#,##0.00', -1234.5, "-$1,234.50"),
        ("[Red][$£-809]#,##0", 1234, "£1,234"),
        ("0.0 ms", 1.25, "1.3 ms"),
        (ACCOUNTING, -1234.5, "$(1,234.50)"),
        (ACCOUNTING, 0, "$-"),
        (PHONE, 5551234, "555-1234"),
        (PHONE, 2125551234, "(212) 555-1234"),
        (SCALED, 1250, "1.3K"),
        (SCALED, -5, "-5"),
        ("[<1]0.00;0", -2, "-2.00"),
        ('"Yes";"Yes";"No"', 0, "No"),
        ('0" a;b"', 1, "1 a;b"),
        (";;;", 1, ""),
        ("0.00E+00", 0.000123456, "1.23E-04"),
        ("0.0E+0", 99999, "1.0E+5"),
        ("##0.0E+0", 12345, "12.3E+3"),
        ("# ?/?", 2.75, "2 3/4"),
        ("# ?/?", 0.999, "1"),
        ("# ??/??", 0.3125, "5/16"),
        ("?/?", 1.5, "3/2"),
        ("0 ?/8", 0.5, "0 4/8"),
        ("dd.mm.yy", 45352, "01.03.24"),
        ("DD/MM/YYYY HH:MM", 45352.75, "01/03/2024 18:00"),
        ("[$-409]ddd, mmmm d, yyyy;@", 45352, "Fri, March 1, 2024"),
        ("[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", 45352, "Friday, March 1, 2024"),
        ('yyyy"年"m"月"d"日"', 45352, "2024年3月1日"),
        ("yyyy-mm-dd", 59, "1900-02-28"),
        ("yyyy-mm-dd", 61, "1900-03-01"),
        ("yyyy-mm-dd", 1e9, "1000000000"),
        ("yyyy-mm-dd hh:mm:ss", 45657.999999, "2025-01-01 00:00:00"),
        ("h:mm AM/PM", 0.5, "12:00 PM"),
        ("mm:ss.00", 61.25 / 86400, "01:01.25"),
        ("[h]:mm", -1.5, "-36:00"),
        ("[mm]:ss", 1.5, "2160:00"),
    ],
)
def test_a_number_is_shown_as_a_spreadsheet_shows_it(code, number, text):
    assert NumberFormat(code).show_number(number)[1] == text


@pytest.mark.parametrize(("code", "text"), [('"Dr "@', "Dr No"), (ACCOUNTING, "No"), ("0.0", "No"), (";;;", "")])
def test_only_a_text_section_changes_text(code, text):
    assert NumberFormat(code).show_text("No") == text


@pytest.mark.parametrize(
    ("code", "number", "value"),
    [
        ("$#,##0", 1234.5, 1234.5),
        ("0.0%", 0.075, 0.075),
        ("# ??/100", 1.5, 1.5),
        ("00000", 501, "00501"),
        (PHONE, 5551234, "555-1234"),
        ("mmm yy", 45352.5, datetime.datetime(2024, 3, 1, 12)),
        ("h:mm", 0.5, datetime.time(12)),
        ("[h]:mm", 1.5, "36:00"),
    ],
)
def test_a_format_tells_quantities_from_codes_and_dates(code, number, value):
    assert NumberFormat(code).show_number(number)[0] == value


@given(
    st.lists(st.sampled_from([*'0#?.,%/ ;@"\\_*[]18ymdhseEab', "E+", "[h]", "[<1]", "AM/PM", "General"])).map("".join),
    st.floats(allow_nan=False, allow_infinity=False),
)
def test_any_code_gives_text_for_any_number(code, number):
    assert isinstance(NumberFormat(code).show_number(number)[1], str)
