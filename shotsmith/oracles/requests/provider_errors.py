"""Which errors and replies are about one prompt, which will pass, and which end the run."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import dspy
from dspy.lm15 import Request, Response
from dspy.utils import exceptions as errors

from shotsmith.errors import ModelError, ShotsmithError

TOO_LONG = "too long"
REFUSED = "refused"

# Most servers state these only in the message or in a code of their own.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|maximum model length|(prompt|input)( \(.*\))? is too long"
    r"|too many (input )?tokens|exceeds? the max\w* (number of )?tokens|request_too_large|string_above_max_length"
    r"|max_tokens must be at least 1, got",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"content[ _]?(filter|policy|management)|usage policy|invalid_prompt", re.IGNORECASE)
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit[ _]balance|spend_limit|usage_limit_exceeded|API usage limits"
    r"|budget_exceeded|budget has been exceeded",
    re.IGNORECASE,
)
_ABOVE_RATE_LIMIT = re.compile(r"request too large for .* tokens per min", re.IGNORECASE)  # no wait helps
_PASSING_STATUSES = (408, 409, 424, 425, 429, 499)
_BROKEN_ENDINGS = ("abort", "error", "failed", "cancelled", "in_progress", "queued")
_SECRET_NAME = re.compile(r"key|token$|secret|password|authorization", re.IGNORECASE)
_SECRET = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=key=)[^&\s]+|(?<=Bearer )\S+|\bsk-[\w*-]{6,}")


class RefusedError(errors.LMInvalidRequestError):
    """The provider will not answer this prompt."""


def reason_in_error(error: Exception) -> str | None:
    """`TOO_LONG` or `REFUSED` if the same prompt would always meet this error while others pass."""
    if not isinstance(error, errors.LMInvalidRequestError) or _account_limit(error):
        return None
    if isinstance(error, errors.ContextWindowExceededError) or error.status == 413 or _TOO_LONG.search(_wording(error)):
        return TOO_LONG
    return REFUSED if _REFUSED.search(_wording(error)) else None


def reason_in_reply(response: Response, lm: dspy.BaseLM, request: Request) -> str | None:
    """`REFUSED` or None. Raises for a reply that is not whole, which DSPy passes on as an empty or a finished one."""
    if response.finish_reason == "content_filter" or any(part.type == "refusal" for part in response.message.parts):
        return REFUSED
    ending = _stated_ending(response.provider_data or {})
    if response.finish_reason == "error" or ending in _BROKEN_ENDINGS:
        raise errors.LMProviderError(f"The reply broke off ({ending or 'error'}).", model=lm.model)
    empty = all(part.type == "text" and not part.text for part in response.message.parts)
    if empty and not ending and response.finish_reason == "stop" and _is_remote(lm):
        raise errors.LMProviderError("The reply holds no answer.", model=lm.model)
    return None


def error_for(reason: str, model: str) -> Exception:
    if reason == TOO_LONG:
        return errors.ContextWindowExceededError(model=model)
    return RefusedError("The provider refused the prompt.", model=model)


def is_transient(error: BaseException, lm: dspy.BaseLM) -> bool:
    if not isinstance(error, errors.LMError) or _account_limit(error):
        return False
    if 400 <= (error.status or 0) < 500:
        return error.status in _PASSING_STATUSES
    # On the wire this means a garbled reply. From a custom engine it means a bug.
    garbled = type(error) is errors.LMUnexpectedError and _is_remote(lm)
    return garbled or type(error) is errors.LMProviderError or errors.is_retryable_lm_error(error)


def stated_wait(error: BaseException) -> float | None:
    """The seconds that the provider asks us to wait, if it says."""
    return getattr(error, "retry_after", None)


def is_overload(error: BaseException) -> bool:
    """Whether fewer requests at a time may help."""
    return (
        isinstance(error, errors.LMRateLimitError | errors.LMTimeoutError)
        or getattr(error, "status", None) == 529
        or "ReadTimeout" in _causes(error)
    )


def is_unreachable(error: BaseException) -> bool:
    return not {"ConnectError", "ConnectTimeout"}.isdisjoint(_causes(error))


def may_be_billed(error: BaseException) -> bool:
    """False where the server said no, or was never reached. After a time-out it may have done the work."""
    if is_unreachable(error) or isinstance(error, errors.LMConfigurationError | errors.LMUnsupportedFeatureError):
        return False
    status, causes = getattr(error, "status", None) or 0, set(_causes(error))
    # LiteLLM also gives the status 500 to a reply that was cut off or garbled.
    made_up = status == 500 and "InternalServerError" in causes and not any("HTTPStatusError" in c for c in causes)
    return status < 400 or made_up or isinstance(error, errors.LMTimeoutError)


def explain(error: Exception, lm: dspy.BaseLM, options: Mapping[str, Any], patience: float) -> ShotsmithError:
    """The error that ends a run, with its remedy and without any key that the server echoed."""
    if isinstance(error, ShotsmithError):
        return error
    wait = getattr(error, "retry_after", None) or 0
    if limit := _account_limit(error):
        cause, remedy = limit
    elif isinstance(error, errors.LMAuthError | errors.LMNotConfiguredError):
        cause, remedy = "has no valid API key", "Set a key that may use this model"
    elif not is_transient(error, lm):
        cause, remedy = "rejected the request", "Check the model's name, address and settings"
    elif wait > patience:
        cause, remedy = f"asks us to wait {wait:,.0f} s, and patience is {patience:g} s", "Wait, or raise patience"
    elif isinstance(error, errors.LMRateLimitError):
        cause, remedy = "stays at its rate limit", f"Wait, or raise patience from {patience:g} s"
    else:
        cause, remedy = "is not answering", f"Check the server and the network, or raise patience from {patience:g} s"
    said = without_secrets(str(error), {**lm.kwargs, **options}).partition("To fix:")[0]  # that advice is for coders
    said = " ".join(said.split())[:600].rstrip(". ")
    return ModelError(f"{lm.model} {cause}: {said}. {remedy}, then run again: every reply so far is in the cache.")


def without_secrets(text: str, settings: Mapping[str, Any]) -> str:
    named = {**os.environ, **settings}
    for group in ("headers", "extra_headers", "extra_query"):
        named.update(settings.get(group) or {})
    for name, value in named.items():
        if isinstance(value, str) and len(value) >= 6 and _SECRET_NAME.search(name):
            text = text.replace(value.removeprefix("Bearer "), "[hidden]")
    return _SECRET.sub("[hidden]", text)


def _account_limit(error: Exception) -> tuple[str, str] | None:
    """The cause and the remedy, if the account is what stands in the way. These come as a 429, among others."""
    if isinstance(error, errors.LMBillingError) or _NO_CREDIT.search(_wording(error)):
        return "has no quota or credit left", "Add credit or raise the account's limit"
    if _ABOVE_RATE_LIMIT.search(_wording(error)):
        return "allows fewer tokens a minute than one request needs", "Lower max_tokens, k or max_demo_tokens"
    return None


def _stated_ending(body: Mapping[str, Any]) -> Any:
    """How the server said that the reply ended: in Chat Completions, Gemini's API, Messages or Responses."""
    choice = (body.get("choices") or body.get("candidates") or [{}])[0]
    before_litellm = (choice.get("provider_specific_fields") or {}).get("native_finish_reason")
    stated = choice.get("finish_reason") or choice.get("finishReason") or body.get("stop_reason") or body.get("status")
    return before_litellm or stated


def _is_remote(lm: dspy.BaseLM) -> bool:
    return isinstance(lm.engine, str)


def _causes(error: BaseException | None) -> Iterator[str]:
    """The classes behind an error, by name: DSPy's client and LiteLLM's each have their own of the same names."""
    while error is not None:
        yield type(error).__name__
        error = error.__cause__ or error.__context__


def _wording(error: Exception) -> str:
    return f"{getattr(error, 'provider_code', '')} {error}"
