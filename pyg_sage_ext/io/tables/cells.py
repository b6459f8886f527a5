"""Parsing and comparing cells, and escaping those that a spreadsheet would run as a formula."""

import math
import re
import unicodedata
from collections.abc import Mapping
from datetime import UTC, datetime
from fractions import Fraction

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})

# A cell that starts so is run as a formula. One that has quotes in front gets another, so that
# reading can always take one off again.
_FORMULA = r"'*[=+\-@\t\r]"
ESCAPED = rf"^'({_FORMULA})"
_NEEDS_ESCAPE = re.compile(rf"(?![+-]?\d+(\.\d+)?\Z){_FORMULA}")

ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")

# Numbers and dates as people format them: 1,234.5  12%  $3  (4)  5 kg  01/02/2024.
_FORMATTED = re.compile(
    r"[-+\u2212(]?\s*[$€£¥]?\s*[.,]?\d[\d.,'/:\s-]*([eE][-+]?\d+)?([%$€£¥)]|(?<= )[^\W\d]{1,3})?"
)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WORDED_DATE = re.compile(
    rf"(\d\d?\.?[ -]{_MONTH}\.?|{_MONTH}\.? \d\d?),?[ -]\d{{2,4}}", re.IGNORECASE
)


def escape_formula(cell: str) -> str:
    return "'" + cell if _NEEDS_ESCAPE.match(cell) else cell


def fold_text(text: str, decimal: str = ".") -> str:
    """Return the form in which labels and categories are compared.

    It ignores letter case, Unicode form, runs of spaces, a final full stop, and the notation of
    a number.
    """
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).replace("\u2212", "-")
    # A leading zero marks a code, such as 007, rather than a number.
    if len(text) < 100 and re.fullmatch(
        rf"[+-]?((0|[1-9][0-9]*)([{decimal}][0-9]*)?|[{decimal}][0-9]+)(e[+-]?[0-9]{{1,2}})?", text
    ):
        value = Fraction(text.replace(decimal, "."))
        return str(value) if value.denominator == 1 else f"{value.numerator}\0{value.denominator}"
    return text.rstrip(".") or text


def choose_spellings(counts: Mapping[str, int], decimal: str) -> dict[str, str]:
    """Map each text to the shortest, then commonest, of those that `fold_text` makes equal."""
    chosen: dict[str, str] = {}
    return {
        text: chosen.setdefault(fold_text(text, decimal), text)
        for text in sorted(counts, key=lambda text: (len(text), -counts[text], text.swapcase()))
    }


def parse_number(cell: str, decimal: str = ".") -> float | None:
    """Return a number, a bool, or an ISO date as days since 1970; NaN if missing, else `None`."""
    cell = cell.strip().replace("\u2212", "-")
    if cell.lower() in MISSING:
        return math.nan
    if cell.lower() in ("true", "false"):
        return float(cell.lower() == "true")
    try:
        if ISO_DATE.match(cell):
            moment = datetime.fromisoformat(cell)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400
        return float(cell if decimal == "." else cell.replace(".", "x").replace(",", "."))
    except ValueError:
        return None


def is_number_like(cell: str) -> bool:
    """Whether `cell` is a number or a date in any common format, parseable or not."""
    forms = _FORMATTED, _WORDED_DATE
    return parse_number(cell) is not None or any(form.fullmatch(cell.strip()) for form in forms)
