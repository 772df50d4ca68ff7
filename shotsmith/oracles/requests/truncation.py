"""Replies that came with a 200 although a limit cut the prompt or the answer.

Each test takes `None` for a request that is not at hand, and then says whether the reply may be such a one.
"""

import re

from dspy.lm15 import Request, Response

_LEAST_ROOM_TO_THINK = 1000
# Tokenizers split at least here, so a text has no fewer tokens than matches: CJK, a word, digits, punctuation.
_TOKEN = re.compile(r"[\u3040-\ud7a3]{1,3}|[^\w\s]?[^\W\d\u3040-\ud7a3]{1,16}|\d{1,3}|[^\w\s]{1,64}")


def overflowed_context(response: Response, request: Request | None) -> bool:
    """Whether the context ended the reply, or the server dropped part of the prompt to fit it, as Ollama does."""
    usage = response.usage
    read, written = usage.input_tokens or 0, usage.output_tokens or 0
    below_own_limit = request is None or written < (request.config.max_tokens or float("inf"))
    if response.finish_reason == "length" and below_own_limit and _is_context_size(read + written, request):
        return True
    if not _is_context_size(read, request):
        return False
    if request is None:
        return True
    texts = [request.system if isinstance(request.system, str) else "", *(m.text or "" for m in request.messages)]
    # Some servers leave cached tokens out of the count.
    return len(_TOKEN.findall(" ".join(texts))) > read + (usage.cache_read_tokens or 0)


def reached(limit: int, response: Response | None) -> bool:
    """Whether the limit ended the reply. One that stops well short of it met the end of the model's context."""
    if response is None or response.finish_reason != "length":
        return False
    return (response.usage.output_tokens or limit) > limit / 2


def had_no_room_to_think(response: Response, request: Request | None) -> bool:
    """Whether a small `max_tokens` was used up by reasoning before the answer began."""
    if response.finish_reason != "length":
        return False
    limit = request.config.max_tokens if request else response.usage.output_tokens
    if not limit or limit >= _LEAST_ROOM_TO_THINK:
        return False
    parts = response.message.parts
    text = "".join(part.text for part in parts if part.type == "text")
    if text.strip():
        return text.lstrip().startswith("<think>") and "</think>" not in text
    hidden = not text and response.usage.output_tokens == limit >= 16  # a few tokens can all be special ones
    return hidden or bool(response.usage.reasoning_tokens) or any(part.type == "thinking" for part in parts)


def _is_context_size(tokens: int, request: Request | None) -> bool:
    """Ollama cuts to its context, to one token less, or to half of it and the few tokens that it always keeps."""
    sizes = [512, max(1024, round(tokens / 1024) * 1024), max(4000, round(tokens, -3))]
    if request and (stated := re.search(r"num_ctx': (\d+)", repr(request.config.extensions))):
        sizes += [int(stated[1]), int(stated[1]) // 2]
    return any(-1 <= tokens - size <= 3 for size in sizes)
