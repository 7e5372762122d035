"""A saved or typed file becomes text, whichever program wrote it."""

import codecs
from pathlib import Path

from repcap_jax.errors import InputError, SourceError

LARGEST_FILE = 64 * 2**20

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1": "a Parquet file",
    b"\x93NUMPY": "a NumPy array",
}


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with `\\n` at the end of each line."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    for signature, kind in _NOT_TEXT.items():
        if content.startswith(signature):
            raise InputError(f"{path} is {kind}. Save the table as plain CSV.")
    if len(content) > LARGEST_FILE:
        raise InputError(f"{path} is over {LARGEST_FILE >> 20} MiB. Keep fewer rows or columns.")
    encoding = _encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        # Excel's plain "CSV" on Windows, unless the file was cut off inside a UTF-16 character.
        text = content.decode("cp1252", "replace") if encoding == "utf-8" else "\0"
    if "\0" in text:
        raise InputError(f"{path} is not text, or is cut off. Save the table as CSV in UTF-8.")
    # Joined files carry marks in the middle, and DOS programs end theirs with Ctrl-Z.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _encoding(content: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte beside every ASCII character.
    even, odd = content[0:400:2].count(0), content[1:400:2].count(0)
    if max(even, odd) > len(content[:400]) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
