"""Providers' prompt caches: which models take marks, and where a request's shared demos end."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import dspy
from dspy.lm15 import CacheConfig, LM15Error, Message, Request

from shotsmith import _dspy
from shotsmith.programs.content import rough_tokens

LEAST_TOKENS = 512
"""No provider caches a shorter prefix."""

_USUAL_LEAST_TOKENS = 1024
_CLAUDE_LIFETIME, _GPT_LIFETIME = 300, 1800  # seconds since the last use
_tokens = functools.lru_cache(maxsize=1024)(rough_tokens)  # the same demos come with every request


class PromptCache(NamedTuple):
    """The terms of one model's cache."""

    least_tokens: int
    lifetime: float
    writes_unasked: bool
    """Whether a prompt with no mark is written whole, and charged for, as GPT-5.6 and later do."""

    @classmethod
    def of(cls, lm: object) -> "PromptCache | None":
        """None for a model that takes no marks."""
        try:
            route = _dspy.resolve(lm) if isinstance(lm, dspy.LM) and lm.engine in ("auto", "lm15") else None
        except LM15Error:
            return None
        return route and _listed(route.provider, route.model, route.adapter == "AnthropicLM")


@functools.cache
def _listed(provider: str, model: str, is_claude: bool) -> PromptCache | None:
    entry = _dspy.model_info(provider, model)
    if not entry.get("cache_creation_input_token_cost" if is_claude else "supports_prompt_cache_breakpoint"):
        return None
    least = entry.get("prompt_cache_min_tokens") or _USUAL_LEAST_TOKENS
    return PromptCache(least, _CLAUDE_LIFETIME if is_claude else _GPT_LIFETIME, not is_claude)


class Marker(NamedTuple):
    """What one call of a predictor knows about the start of its prompt."""

    cache: PromptCache
    shared_demos: int
    """Those that come first in every call."""
    all_demos: int
    plain_start: Callable[[], str] | None
    """Under `PlainAdapter`, the text up to the end of the shared demos."""
    reused: bool
    """Whether the predictor is called often enough to read what it writes."""

    def mark(self, request: Request, *, reused: bool) -> Request:
        """The request as it is best sent. The model reads the same prompt, and the user's own marks stay."""
        if request.config.cache or (self.cache.writes_unasked and len(request.messages) > 2 * self.all_demos + 1):
            return request  # each turn of a conversation reads the whole of the last, which marks would prevent
        parted, shared = self._parted(request)
        if reused and size(parted, shared) >= self.cache.least_tokens:
            marks = CacheConfig(prefix_until_index=shared - 1) if shared else CacheConfig(prefix="stable")
            return self._with(parted, marks)
        if self.cache.writes_unasked and size(request) >= self.cache.least_tokens:
            return self._with(request, CacheConfig(mode="off"))
        return request

    def _with(self, request: Request, marks: CacheConfig) -> Request:
        config = replace(request.config, cache=marks)
        return replace(request, config=_dspy.with_explicit_caching(config) if self.cache.writes_unasked else config)

    def _parted(self, request: Request) -> tuple[Request, int]:
        """The request, and how many of its messages are shared. A mark can only end a message."""
        *earlier, last = request.messages
        # Claude joins two user messages into one turn. GPT would read them as two.
        if self.plain_start and self.shared_demos and not self.cache.writes_unasked and not earlier:
            start, text = self.plain_start(), last.text or ""
            if len(last.parts) == 1 and text.startswith(start):
                return replace(request, messages=(Message.user(start), Message.user(text[len(start) :]))), 1
        return request, min(2 * self.shared_demos, len(earlier))


def shared_messages(request: Request) -> int | None:
    """How many messages a request's mark covers, besides the system prompt. None if it has no mark."""
    marks = request.config.cache
    if marks is None or marks.mode == "off":
        return None
    return 0 if marks.prefix_until_index is None else marks.prefix_until_index + 1


def size(request: Request, messages: int | None = None) -> int:
    """The tokens of the system prompt and the first messages, roughly. An image counts as enough to cache."""
    parts = (part for message in request.messages[:messages] for part in message.parts)
    tokens = sum(_tokens(part.text) if part.type == "text" else _USUAL_LEAST_TOKENS for part in parts)
    return tokens + _tokens(str(request.system or ""))
