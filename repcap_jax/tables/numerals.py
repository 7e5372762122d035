"""Numbers as people write them: decimal commas, grouped thousands, percentages."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

_OTHER = {".": ",", ",": "."}
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?")
_TWO_READINGS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}%?")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ '’_](?=\d{3}(?!\d))")


def decimal_mark(fields: Iterable[str]) -> str | None:
    """The decimal mark that these numbers show, or None if they show none or both."""
    marks = set()
    for field in map(_tidy, fields):
        readings = {mark for mark in _OTHER if _read(field, mark) is not None}
        if len(readings) == 1:
            marks |= readings
    return marks.pop() if len(marks) == 1 else None


def is_number(field: str) -> bool:
    return any(_read(_tidy(field), mark) is not None for mark in _OTHER)


def parse_number(field: str, mark: str | None) -> Decimal:
    """Reads one number. `mark` settles forms such as 2.000; a ValueError says what is wrong."""
    typed, field = field, _tidy(field)
    if not field:
        raise ValueError("is empty. Fill it in or remove the row")
    if mark is None and _TWO_READINGS.fullmatch(field):
        raise ValueError(
            f"is {field!r}, which could be {re.sub('[.,]', '', field)} or a decimal fraction. "
            "Write it without a thousands separator or trailing zeros"
        )
    for reading in (mark or ".", _OTHER[mark or "."]):
        if (number := _read(field, reading)) is not None:
            return number
    raise ValueError(f"is {typed[:40]!r}, which is not a number. Correct it or remove the row")


def _tidy(field: str) -> str:
    # NFKC would turn 10³ into 103, so only spaces and full-width forms are folded.
    field = re.sub(r"[\s\uff01-\uff5e]", lambda c: unicodedata.normalize("NFKC", c[0]), field)
    field = field.strip().lower().replace("−", "-").replace(" %", "%")
    # A spreadsheet keeps a number as text with '2000 or ="2000".
    return _SPACED_THOUSANDS.sub("", field.removeprefix("=").strip("'\""))


def _read(field: str, mark: str) -> Decimal | None:
    digits = field.removesuffix("%")
    group = _OTHER[mark]
    if group in digits:
        if not re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{mark}\d*)?", digits):
            return None
        digits = digits.replace(group, "")
    if not _PLAIN.fullmatch(digits := digits.replace(mark, ".")):
        return None
    return Decimal(digits).scaleb(-2) if field.endswith("%") else Decimal(digits)
