"""Which settings are secret, and text without them."""

import base64
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

_KEY_NAME = re.compile(
    r"(^|[-_.]|api|access|auth)(key|token|secret|password|passwd|pwd|authorization|authentication|auth|credentials?"
    r"|signature|sig|cookie|jwt)([-_]id)?$",
    re.IGNORECASE,
)
# These end as a key's name does, but choose the model or shape its reply.
_NOT_A_KEY = re.compile(
    r"model|rout|virtual|deployment|adapter|cache|(eos|bos|pad|stop|start|end)_token", re.IGNORECASE
)
_MAY_BE_SECRET = re.compile(r"key|token(?!s|iz)|secret|passw|auth(?!or\b)|credential", re.IGNORECASE)
_PASSED_ON = ("headers", "extra_headers", "default_headers", "extra_query", "extra_body")
_USER_INFO = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY_VALUE = re.compile(r"[?&][\w.-]+=([^&#\s]+)")
_LOOKS_SECRET = re.compile(rf"{_USER_INFO.pattern}|(?<=key=)[^&\s]+|(?<=Bearer )\S+|\bsk-[\w*-]{{6,}}")
_SHORTEST = 6  # a shorter value is hidden only as a whole word, and only where it is surely a secret


def names_a_key(name: str) -> bool:
    """Whether a setting, header or query parameter is surely a credential, and so says nothing of the model."""
    return bool(_KEY_NAME.search(name)) and not _NOT_A_KEY.search(name)


def address_without_keys(address: str) -> str:
    base, _, query = re.sub(rf"{_USER_INFO.pattern}@", "", address).partition("?")
    kept = "&".join(pair for pair in query.split("&") if not names_a_key(pair.partition("=")[0]))
    return f"{base}?{kept}" if kept else base


def without_secrets(text: str, settings: Mapping[str, Any]) -> str:
    """Hides whatever in the settings or the environment may be secret. A header of any name may be."""
    secrets = {*_secrets_in(settings), *(value for value in _secrets_in(os.environ) if len(value) >= _SHORTEST)}
    spellings = {spelt for secret in secrets for spelt in _spellings(secret)}
    for spelt in sorted(spellings, key=len, reverse=True):
        if len(spelt) >= _SHORTEST:
            text = text.replace(spelt, "[hidden]")
        elif len(spelt) > 2 and spelt != "none":
            text = re.sub(rf"\b{re.escape(spelt)}\b", "[hidden]", text)
    return _LOOKS_SECRET.sub("[hidden]", text)


def _secrets_in(value: Any, name: str = "", passed_on: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for inner, item in value.items():
            yield from _secrets_in(item, str(inner), passed_on or name in _PASSED_ON or names_a_key(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, name, passed_on or name in _PASSED_ON)
    elif isinstance(value, str):
        if _MAY_BE_SECRET.search(name) or (passed_on and len(value) >= _SHORTEST):
            yield value
            # "Bearer x" and "session=x; theme=y" may be echoed in part.
            parts = (*value.split()[1:], *re.findall(r"=([^\s;]+)", value))
            yield from (part for part in parts if len(part) >= _SHORTEST)
        for user_info in _USER_INFO.findall(value):
            yield from (user_info, user_info.split(":", 1)[-1], base64.b64encode(unquote(user_info).encode()).decode())
        yield from (found for found in _QUERY_VALUE.findall(value) if len(found) >= _SHORTEST)


def _spellings(secret: str) -> set[str]:
    """As a server or a client may echo it: in an address, in JSON, or as a host's name."""
    plain = unquote(secret)
    quoted = {quote(secret, safe="", errors="replace"), quote_plus(secret, errors="replace")}
    return {secret, plain, secret.lower(), json.dumps(secret)[1:-1], *quoted}
