"""Which errors and replies are about one prompt, which will pass, and which end the run."""

import re
from collections.abc import Mapping
from typing import Any

import dspy
from dspy.lm15 import Request, Response

from shotsmith._dspy import is_retryable_lm_error
from shotsmith.errors import ModelError, ShotsmithError
from shotsmith.oracles.requests.failure import Failure, causes
from shotsmith.oracles.requests.redaction import without_secrets
from shotsmith.oracles.requests.truncation import had_no_room_to_think, overflowed_context

TOO_LONG = "too long"
FAILED = "failed"
REFUSED = "refused"

_TOO_LONG_CODE = re.compile(r"context_(length|window|size)|string_above_max_length|request_too_large")
_REFUSED_CODE = re.compile(r"content_?filter|_policy|invalid_prompt|moderation|data_?inspection", re.IGNORECASE)
# Many servers state these only in the message.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|maximum (model|prompt) length|(prompt|input)( \(.*\))? is too long"
    r"|too many (input )?tokens|exceeds? the max\w* (number of )?tokens|max_tokens must be at least 1, got"
    r"|`inputs` (tokens|must have less)|range of input length|reduce the length of the messages",
    re.IGNORECASE,
)
_REFUSED = re.compile(
    r"content[ _]?(filter|policy|management|violates|exists risk)|usage policy|(was|been) flagged|moderation|guardrail"
    r"|safety (system|filter|check)|(inappropriate|sensitive|unsafe) content|(prompt|output|request) (was )?blocked",
    re.IGNORECASE,
)
_ABOUT_ACCESS = re.compile(r"\b(account|organization|api key|IP)\b", re.IGNORECASE)
_ABOUT_REPLY_LIMIT = re.compile(r"max_?(output_?|completion_)?tokens|budget_tokens", re.IGNORECASE)
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit[ _]balance|spend_limit|usage_limit_exceeded|API usage limits"
    r"|budget_exceeded|budget has been exceeded",
    re.IGNORECASE,
)
_ABOVE_RATE_LIMIT = re.compile(r"request too large for .* tokens per min", re.IGNORECASE)  # no wait helps
_PASSING_STATUSES = (408, 409, 424, 425, 429, 499)
_PROMPT_STATUSES = (0, 200, 400, 413, 422, 451)
_CONTEXT_ENDING = re.compile(r"context|model_length")
_FILTERED_ENDING = re.compile(r"filter|safety|sensitive|guardrail|toxic|moderat|escalation|^(image_)?other$")
_BROKEN_ENDING = re.compile(
    r"abort|error|fail|cancel|in_progress|queued|resource|overload|capacity|timeout|interrupt|preempt|rate_limit"
)


class RefusedError(dspy.LMInvalidRequestError):
    """The provider will not answer this prompt."""


class FailedError(dspy.LMError):
    """This request failed for good, in a run that goes on without it."""


def reason_in_error(error: Exception) -> str | None:
    """`TOO_LONG` or `REFUSED` if the error is about this prompt, while others may pass.

    The status is asked first, then the error's code, and the wording last.
    """
    if not isinstance(error, dspy.LMError):
        return None
    failure = Failure.of(error)
    if failure.status in (401, 402, *_PASSING_STATUSES) or _account_limit(error):
        return None
    if _TOO_LONG_CODE.search(failure.code) or failure.status == 413:
        return TOO_LONG
    # LiteLLM makes a 500 of Gemini's bad endings, such as a malformed function call.
    if _REFUSED_CODE.search(failure.code) or "Gemini finished with" in failure.message:
        return REFUSED
    if failure.status == 403:
        return REFUSED if _REFUSED.search(failure.message) and not _ABOUT_ACCESS.search(failure.message) else None
    rejected = isinstance(error, dspy.LMInvalidRequestError)
    if failure.status not in _PROMPT_STATUSES or not (rejected or failure.code or failure.status >= 400):
        return None
    guessed = isinstance(error, dspy.ContextWindowExceededError) and not (
        failure.status and _ABOUT_REPLY_LIMIT.search(failure.message)
    )
    if guessed or _TOO_LONG.search(failure.message):
        return TOO_LONG
    # Gemini blocks a prompt inside a 200.
    return REFUSED if _REFUSED.search(failure.message) or (rejected and failure.status == 200) else None


def reason_in_reply(response: Response, lm: dspy.BaseLM, request: Request) -> str | None:
    """`TOO_LONG`, `REFUSED` or None. Raises for a reply that is not whole, which DSPy passes on as a finished one."""
    ending, parts = _stated_ending(response.provider_data or {}), response.message.parts
    filtered = response.finish_reason == "content_filter" or _FILTERED_ENDING.search(ending)
    if filtered or any(part.type == "refusal" for part in parts):
        return REFUSED
    unfinished = ending == "incomplete" and response.finish_reason == "stop"
    if response.finish_reason == "error" or unfinished or _BROKEN_ENDING.search(ending):
        raise dspy.LMProviderError(f"The reply broke off ({ending or 'error'}).", model=lm.model)
    if _CONTEXT_ENDING.search(ending) or overflowed_context(response, request):
        return TOO_LONG
    empty = all(part.type == "text" and not part.text for part in parts)
    if empty and not ending and response.finish_reason == "stop" and _is_remote(lm):
        raise dspy.LMProviderError("The reply holds no answer.", model=lm.model)
    return None


def require_room_to_think(response: Response, lm: dspy.BaseLM, request: Request) -> None:
    if had_no_room_to_think(response, request):
        raise ModelError(
            f"{lm.model} spent all {request.config.max_tokens} tokens of its reply on thinking, and gave no answer. "
            "Raise max_tokens (--max-tokens) to several thousand, or lower reasoning_effort (--reasoning-effort)."
        )


def error_for(reason: str, model: str) -> Exception:
    if reason == TOO_LONG:
        return dspy.ContextWindowExceededError(model=model)
    if reason == FAILED:
        return FailedError("The request failed.", model=model)
    return RefusedError("The provider refused the prompt.", model=model)


def is_transient(error: BaseException, lm: dspy.BaseLM) -> bool:
    if not isinstance(error, dspy.LMError) or _account_limit(error):
        return False
    if (status := Failure.of(error).status) >= 400:
        return status in (402, *_PASSING_STATUSES) or status >= 500  # a 402 that lasts is an account's limit
    # On the wire this means a garbled reply. From a custom engine it means a bug.
    garbled = type(error) is dspy.LMUnexpectedError and _is_remote(lm)
    return garbled or type(error) is dspy.LMProviderError or is_retryable_lm_error(error)


def stated_wait(error: BaseException) -> float | None:
    """The seconds that the provider asks us to wait, if it says."""
    return Failure.of(error).wait or getattr(error, "retry_after", None)


def is_about_the_account(error: Exception) -> bool:
    """Whether the key or the account stands in the way, so that every request will meet this."""
    return _is_denied(error) or bool(_account_limit(error))


def is_overload(error: BaseException) -> bool:
    """Whether fewer requests at a time may help."""
    return (
        isinstance(error, dspy.LMRateLimitError | dspy.LMTimeoutError)
        or Failure.of(error).status in (402, 429, 529)
        or "ReadTimeout" in _causes(error)
    )


def is_unreachable(error: BaseException) -> bool:
    return not {"ConnectError", "ConnectTimeout"}.isdisjoint(_causes(error))


def may_be_billed(error: BaseException) -> bool:
    """False where the server said no, or was never reached. After a time-out it may have done the work."""
    if is_unreachable(error) or isinstance(error, dspy.LMConfigurationError | dspy.LMUnsupportedFeatureError):
        return False
    status, behind = getattr(error, "status", None) or 0, _causes(error)
    # LiteLLM also gives the status 500 to a reply that was cut off or garbled.
    made_up = status == 500 and "InternalServerError" in behind and not Failure.of(error).headers
    return status < 400 or made_up or isinstance(error, dspy.LMTimeoutError)


def explain(error: Exception, lm: dspy.BaseLM, options: Mapping[str, Any], patience: float) -> ShotsmithError:
    """The error that ends a run, with its remedy and without any key that the server echoed."""
    if isinstance(error, ShotsmithError):
        return error
    settings, status, wait = {**lm.kwargs, **options}, Failure.of(error).status, stated_wait(error) or 0
    if limit := _account_limit(error):
        cause, remedy = limit
    elif _is_denied(error):
        cause, remedy = "has no valid API key", "Set a key that may use this model"
    elif (status == 404 or isinstance(error, dspy.LMUnsupportedModelError)) and _lost_its_prefix(lm, settings):
        cause = f"was asked for as {lm.model.partition('/')[2]!r}, which was not found"
        remedy = f"Check the model's name and address. If the server calls it {lm.model!r}, write openai/{lm.model}"
    elif not is_transient(error, lm):
        cause, remedy = "rejected the request", "Check the model's name, address and settings"
    elif wait > patience:
        cause, remedy = f"asks us to wait {wait:,.0f} s, and patience is {patience:g} s", "Wait, or raise patience"
    elif status == 429 or isinstance(error, dspy.LMRateLimitError):
        cause, remedy = "stays at its rate limit", f"Wait, or raise patience from {patience:g} s"
    else:
        cause, remedy = "is not answering", f"Check the server and the network, or raise patience from {patience:g} s"
    said = quoted(error, settings)
    return ModelError(f"{lm.model} {cause}: {said}. {remedy}, then run again: every reply so far is in the cache.")


def quoted(error: Exception, settings: Mapping[str, Any]) -> str:
    """The server's words, short and without any key."""
    said = without_secrets(str(error), settings).partition("To fix:")[0]  # that advice is for coders
    return " ".join(said.split())[:600].rstrip(". ")


def _is_denied(error: Exception) -> bool:
    """A 403 can also be a filter's word on one prompt."""
    denied = isinstance(error, dspy.LMAuthError | dspy.LMNotConfiguredError)
    return (denied or Failure.of(error).status in (401, 403)) and not reason_in_error(error)


def _lost_its_prefix(lm: dspy.BaseLM, settings: Mapping[str, Any]) -> bool:
    """The owner in a name such as openai/gpt-oss-20b is taken for a provider, and is not sent."""
    return lm.model.count("/") == 1 and bool(settings.get("api_base") or settings.get("base_url"))


def _account_limit(error: Exception) -> tuple[str, str] | None:
    """The cause and the remedy, if the account is what stands in the way. These come as a 429, among others."""
    failure = Failure.of(error)
    # A 402 with a wait is about the requests in flight.
    unpaid = not stated_wait(error) if failure.status == 402 else isinstance(error, dspy.LMBillingError)
    if unpaid or _NO_CREDIT.search(failure.wording):
        return "has no quota or credit left", "Add credit or raise the account's limit"
    if _ABOVE_RATE_LIMIT.search(failure.wording):
        return "allows fewer tokens a minute than one request needs", "Lower max_tokens, k or max_demo_tokens"
    return None


def _stated_ending(body: Mapping[str, Any]) -> str:
    """How the server said that the reply ended: in Chat Completions, Gemini's API, Messages or Responses."""
    choice = (body.get("choices") or body.get("candidates") or [{}])[0]
    before_litellm = (choice.get("provider_specific_fields") or {}).get("native_finish_reason")
    stated = choice.get("finish_reason") or choice.get("finishReason") or body.get("stop_reason") or body.get("status")
    return str(before_litellm or stated or "").lower()


def _is_remote(lm: dspy.BaseLM) -> bool:
    return isinstance(lm.engine, str)


def _causes(error: BaseException) -> set[str]:
    """The classes behind an error, by name: DSPy's client and LiteLLM's each have their own of the same names."""
    return {type(cause).__name__ for cause in causes(error)}
