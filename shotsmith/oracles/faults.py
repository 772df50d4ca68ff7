"""Which errors are about one prompt, which will pass, and which end the run."""

import os
import re
from collections.abc import Mapping
from typing import Any

import dspy
from dspy.utils import exceptions as errors

from shotsmith.errors import ModelError

TOO_LONG = "too long"
REFUSED = "refused"

# Most servers state these only in the message.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|maximum model length|(prompt|input) is too long|too many (input )?tokens"
    r"|exceeds? the max\w* (number of )?tokens|request_too_large",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"content[ _]?(filter|policy|management)|usage policy|invalid_prompt", re.IGNORECASE)
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance|budget has been exceeded", re.IGNORECASE)
_SECRET_NAME = re.compile(r"key|token$|secret|password|authorization", re.IGNORECASE)


class RefusedError(errors.LMInvalidRequestError):
    """The provider will not answer this prompt."""


def verdict_on_prompt(error: Exception) -> str | None:
    """`TOO_LONG` or `REFUSED` if the same prompt would always meet this error while others pass."""
    if isinstance(error, errors.ContextWindowExceededError):
        return TOO_LONG
    if not isinstance(error, errors.LMInvalidRequestError):
        return None
    if error.status == 413 or _TOO_LONG.search(_wording(error)):
        return TOO_LONG
    return REFUSED if _REFUSED.search(_wording(error)) else None


def error_for(verdict: str, model: str) -> Exception:
    if verdict == TOO_LONG:
        return errors.ContextWindowExceededError(model=model)
    return RefusedError("The provider refused the prompt.", model=model)


def is_transient(error: BaseException, lm: dspy.BaseLM) -> bool:
    if not isinstance(error, errors.LMError) or _out_of_credit(error):
        return False
    # On the wire these two mean a garbled reply. From a custom engine they mean a bug.
    garbled = type(error) in (errors.LMProviderError, errors.LMUnexpectedError) and isinstance(lm.engine, str)
    return garbled or errors.is_retryable_lm_error(error)


def may_be_billed(error: BaseException) -> bool:
    """False where the server said no, or was never reached. After a time-out it may have done the work."""
    status = getattr(error, "status", None) or 0
    if isinstance(error, errors.LMTimeoutError):
        return True
    return status < 400 and not isinstance(error, errors.LMConfigurationError) and "refused" not in str(error).lower()


def explain(error: Exception, lm: dspy.BaseLM, options: Mapping[str, Any], patience: float) -> ModelError:
    """The error that ends a run, with its remedy and without any key that the server echoed."""
    if _out_of_credit(error):
        cause, remedy = "has no quota or credit left", "Add credit"
    elif isinstance(error, errors.LMAuthError | errors.LMNotConfiguredError):
        cause, remedy = "has no valid API key", "Set a valid key"
    elif is_transient(error, lm):
        cause, remedy = f"is not answering, and our patience is {patience:g} s", "Check the server and the network"
    else:
        cause, remedy = "rejected the request", "Check the model's name, address and settings"
    said = _without_secrets(str(error), {**lm.kwargs, **options})[:600].rstrip(". \n")
    return ModelError(f"{lm.model} {cause}: {said}. {remedy}, then run again: every reply so far is in the cache.")


def _out_of_credit(error: Exception) -> bool:
    return isinstance(error, errors.LMBillingError) or bool(_NO_CREDIT.search(_wording(error)))


def _wording(error: Exception) -> str:
    return f"{getattr(error, 'provider_code', '')} {error}"


def _without_secrets(text: str, settings: Mapping[str, Any]) -> str:
    named = {**os.environ, **settings, **(settings.get("headers") or {}), **(settings.get("extra_headers") or {})}
    for name, value in named.items():
        if isinstance(value, str) and len(value) >= 6 and _SECRET_NAME.search(name):
            text = text.replace(value.removeprefix("Bearer "), "[hidden]")
    return re.sub(r"(?<=://)[^/\s@]+(?=@)|(?<=key=)[^&\s]+", "[hidden]", text)
