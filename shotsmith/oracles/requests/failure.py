"""A failed request as the server told it. DSPy's clients guess from the wording, and drop the body and headers."""

import contextlib
import json
import re
import time
import traceback
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from dspy import LMError

from shotsmith._dspy import HttpResponse, finite_seconds, retry_after_seconds

_RATE_LIMIT_CODE = re.compile(r"rate_?limit|throttl|resource_exhausted|too_?many_?requests|overloaded", re.IGNORECASE)
_UNIT_SECONDS = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?(ms|mil|s|m|h)(?:(?:lisec|ec)(?:ond)?s?|in(?:ute)?s?|ours?)?(?![a-z])", re.I)
_STATED_SPAN = re.compile(rf'(?:try again in|retry in|retry after|wait|retryDelay":) "?((?:{_SPAN.pattern} ?)+)', re.I)
_EPOCH = 1e9  # a larger number of seconds is a date


class Failure(NamedTuple):
    """`status` is 0 where none is known. An error inside a 200 has the status that its code names, if any."""

    status: int
    code: str
    message: str
    headers: Mapping[str, str]
    body: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        status, headers, body = _http_reply(error)
        detail = _error_object(body)
        codes = [str(c) for c in (getattr(error, "provider_code", None), *map(detail.get, ("code", "type"))) if c]
        if status < 400:
            named = (int(code) for code in codes if re.fullmatch(r"[45]\d\d", code))
            status = next(named, getattr(error, "status", None) or status)
        if _RATE_LIMIT_CODE.search(" ".join(codes)) and status < 500:
            status = 429
        # The rest of a body can quote the prompt, so only these say what is wrong. A gateway's `raw` is its upstream's.
        metadata = detail.get("metadata")
        upstream = metadata.get("raw", "") if isinstance(metadata, dict) else ""
        message = detail.get("message") or str(error).partition("To fix:")[0]
        return cls(status, " ".join(codes), f"{message} {upstream}", headers, body)

    @property
    def wording(self) -> str:
        return f"{self.code} {self.message}"

    @property
    def billed_tokens(self) -> tuple[int, int]:
        """Input and output. Gemini bills a reply that it blocks, and states the usage beside the block."""
        usage = _error_object(self.body).get("usageMetadata") or {}
        read = usage.get("promptTokenCount", 0)
        return read, usage.get("totalTokenCount", read) - read

    @property
    def wait(self) -> float | None:
        """The longest wait that is stated, else the time until the limit that was met is reset."""
        stated = [_span(match[1]) for match in _STATED_SPAN.finditer(f"{self.message} {self.body}")]
        stated.append(retry_after_seconds(self.headers.get("retry-after")) or 0)
        stated += [(finite_seconds(v) or 0) / 1000 for k, v in self.headers.items() if k.endswith("retry-after-ms")]
        return max(stated) or (self._until_reset() if self.status == 429 else None)

    def _until_reset(self) -> float | None:
        by_remaining: dict[str | None, list[float]] = {}
        for name, value in self.headers.items():
            if re.search(r"rate-?limit.*reset", name):
                by_remaining.setdefault(self.headers.get(name.replace("reset", "remaining")), []).append(_until(value))
        return max(by_remaining.get("0", [0.0])) or min(by_remaining.get(None, [0.0])) or None


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and those behind it, short of an earlier request's that was being handled at the time."""
    yield error
    while (cause := error.__cause__ or error.__context__) and not isinstance(cause, LMError):
        yield (error := cause)


def _http_reply(error: BaseException) -> tuple[int, dict[str, str], str]:
    for cause in causes(error):
        # LiteLLM's own errors carry a made-up response. httpx's has the real one.
        if type(cause).__name__.endswith("HTTPStatusError") and (real := getattr(cause, "response", None)) is not None:
            return real.status_code, dict(real.headers), real.text if real.is_stream_consumed else ""
        # DSPy's client keeps the reply nowhere but in the frame that raised.
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if isinstance(reply := frame.f_locals.get("resp"), HttpResponse):
                return reply.status, {name.lower(): value for name, value in reply.headers}, reply.text()
    return 0, {}, ""


def _error_object(body: str) -> Mapping[str, Any]:
    with contextlib.suppress(ValueError, AttributeError, TypeError, RecursionError):
        content = json.loads(body)
        return {**content.get("error", content)}
    return {}


def _span(text: str) -> float:
    """The seconds in "1m30s", "20ms" or "2 minutes"."""
    return sum(float(number) * _UNIT_SECONDS[unit.lower()] for number, unit in _SPAN.findall(text))


def _until(reset: str) -> float:
    """A reset header holds a span, seconds, a date, or a Unix time in seconds or milliseconds."""
    moment = finite_seconds(reset)
    if moment is None:
        try:
            moment = datetime.fromisoformat(reset).timestamp()
        except ValueError:
            return retry_after_seconds(reset) or _span(reset)
    if moment < _EPOCH:
        return moment
    return max(0.0, (moment / 1000 if moment > 1000 * _EPOCH else moment) - time.time())
