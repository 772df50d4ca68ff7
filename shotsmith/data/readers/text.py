"""From a file's bytes to its text."""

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
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    if decoded.unicode_markup is None or decoded.contains_replacement_characters:
        raise InputError(f"its text encoding is not one that can be recognised. {_REMEDY}")
    if not str(decoded.original_encoding).startswith("utf"):
        notes.append(f"Read the text as {decoded.original_encoding}. If some letters look wrong, give --encoding.")
    return decoded.unicode_markup


def _decode_as(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise InputError(f"there is no text encoding named {encoding!r}. {_REMEDY}") from None
    except UnicodeError as error:
        raise InputError(f"it is not {encoding} text ({error}). {_REMEDY}") from None
