"""From a file's bytes to its text."""

import json
from pathlib import Path

from shotsmith.errors import InputError

_REMEDY = "Save it as UTF-8, or name its encoding with --encoding (such as cp1251, shift_jis or utf-16-le)."


def read_text(path: Path, encoding: str | None, notes: list[str]) -> str:
    text = _decode_as(path.read_bytes(), encoding) if encoding else _decode(path.read_bytes(), notes)
    if "\0" in text:
        raise InputError(f"it holds zero bytes, so it is not the text that its name promises. {_REMEDY}")
    # Files joined end to end have a byte-order mark at the start of each part.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")


def _decode(data: bytes, notes: list[str]) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # tells UTF-8, UTF-16 and UTF-32 apart
    except UnicodeError:
        notes.append("Read the text as windows-1252. If some letters look wrong, give --encoding.")
        return _decode_as(data, "windows-1252")


def _decode_as(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise InputError(f"there is no text encoding named {encoding!r}. {_REMEDY}") from None
    except UnicodeError as error:
        raise InputError(f"it is not {encoding} text ({error}). {_REMEDY}") from None
