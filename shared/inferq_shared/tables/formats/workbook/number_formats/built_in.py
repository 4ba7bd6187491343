"""The format codes that a workbook names by number alone."""

# A short date follows the settings of the reader's computer, which the file does not record. This one is unambiguous.
SHORT_DATE = "yyyy-mm-dd"
LONG_DATE = "dddd, mmmm d, yyyy"
LONG_TIME = "h:mm:ss AM/PM"

CODES = {
    1: "0",
    2: "0.00",
    3: "#,##0",
    4: "#,##0.00",
    5: "$#,##0;($#,##0)",
    6: "$#,##0;($#,##0)",
    7: "$#,##0.00;($#,##0.00)",
    8: "$#,##0.00;($#,##0.00)",
    9: "0%",
    10: "0.00%",
    11: "0.00E+00",
    12: "# ?/?",
    13: "# ??/??",
    14: SHORT_DATE,
    15: "d-mmm-yy",
    16: "d-mmm",
    17: "mmm-yy",
    18: "h:mm AM/PM",
    19: LONG_TIME,
    20: "h:mm",
    21: "h:mm:ss",
    22: f"{SHORT_DATE} h:mm",
    37: "#,##0;(#,##0)",
    38: "#,##0;(#,##0)",
    39: "#,##0.00;(#,##0.00)",
    40: "#,##0.00;(#,##0.00)",
    41: "#,##0;(#,##0);-",
    42: "$#,##0;($#,##0);$-",
    43: "#,##0.00;(#,##0.00);-",
    44: "$#,##0.00;($#,##0.00);$-",
    45: "mm:ss",
    46: "[h]:mm:ss",
    47: "mm:ss.0",
    48: "##0.0E+0",
    49: "@",
    # Chinese, Japanese, Korean and Thai versions of Excel each spell these in their own way.
    **dict.fromkeys([*range(27, 32), 36, *range(50, 59), 71, 72, 73, 74, 81], SHORT_DATE),
    **dict.fromkeys([32, 34, 75], "h:mm"),
    **dict.fromkeys([33, 35, 76], "h:mm:ss"),
}
