"""From a request to its response, as a generator that yields each forward pass it needs."""

import hashlib
from collections.abc import Generator
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from dspy import lm15
from scipy.special import log_softmax, logsumexp

from shotsmith.models.form import FORM_KEY, Blank, Form
from shotsmith.models.network import Network, Query
from shotsmith.models.sampling import Sampler
from shotsmith.models.vocabulary import Prompt, Vocabulary

T = TypeVar("T")
Steps = Generator[Query, Any, T]

# A rationale that runs on leaves this many tokens of `max_tokens` for each later field.
_FIELD_RESERVE = 16
_PREAMBLES = 64  # whose lengths are remembered


class Replier:
    def __init__(self, vocabulary: Vocabulary, network: Network) -> None:
        self._vocabulary = vocabulary
        self._context_length = network.context_length
        self._capacity = network.capacity
        self._end_tokens = network.end_tokens | ({vocabulary.tokenizer.eos_token_id} - {None})
        self._spellings: dict[tuple[str, ...], list[tuple[int, ...]]] = {}
        self._length = lru_cache(_PREAMBLES)(lambda prompt: len(vocabulary.encode_prompt(prompt)))

    def reply(self, request: lm15.Request, sample: str, chat_template: bool) -> Steps[lm15.Response]:
        config = request.config
        messages = _messages(request)
        form = (config.extensions or {}).get(FORM_KEY)
        seed = hashlib.sha256(repr((messages, config.seed, sample)).encode()).digest()
        sampler = Sampler(config.temperature, config.top_k, config.top_p, int.from_bytes(seed))
        if form:
            prompt = self._vocabulary.frame("\n\n".join(message["content"] for message in messages), chat_template)
            # The last block is the query's, and it opens with a field's name.
            head = prompt.text[: max(0, *(prompt.text.rfind(f"\n{end}") for end in form["ends"]))]
            return (
                yield from _after(self._length(prompt._replace(text=head)), self._fill(request, prompt, form, sampler))
            )
        tokens = self._vocabulary.encode_chat(messages)
        preamble = self._length(Prompt("".join(message["content"] for message in messages[:-1])))
        limit = config.max_tokens or self._context_length
        text, used, ended = yield from _after(preamble, self._write(tokens, limit, config.stop, sampler))
        return _response(request, text, len(tokens), used, ended)

    def _fill(self, request: lm15.Request, prompt: Prompt, form: Form, sampler: Sampler) -> Steps[lm15.Response]:
        """Fill each blank in turn. The next one's name is written for the model, so that the reply always parses."""
        tokens = self._vocabulary.encode_prompt(prompt)
        prompt_length = len(tokens)
        self._require_room(prompt_length + 1)
        allowance = min(request.config.max_tokens or self._context_length, self._context_length - prompt_length)
        reply, spent, ended = "", 0, True
        choices = []
        for index, blank in enumerate(form["blanks"]):
            if index:
                reply += f"\n{blank['prefix']}"
                tokens = self._vocabulary.encode_prompt(prompt, reply)
            if blank["options"]:
                choice, used = yield from self._choose(tokens, blank["prefix"], blank["options"], sampler)
                choices.append(choice)
                text, ended = f" {choice.token}", True
            else:
                left = allowance - spent
                limit = max(left - _FIELD_RESERVE * (len(form["blanks"]) - index - 1), left // 2, 1)
                stops = (*request.config.stop, *form["ends"])
                text, used, ended = yield from self._write(tokens, limit, stops, sampler, blank)
            reply += text.rstrip()
            spent += used
        return _response(request, reply, prompt_length, min(spent, allowance), ended, tuple(choices) or None)

    def _choose(
        self, tokens: list[int], prefix: str, options: list[str], sampler: Sampler
    ) -> Steps[tuple[lm15.TokenLogprob, int]]:
        """Score whole labels in one pass. A label that begins another must be followed by the end of the line."""
        labels = self._spell(prefix, options)
        branches = sorted({label[:depth] for label in labels for depth in range(1, len(label))})
        self._require_room(len(tokens) + max(map(len, labels)), len(tokens) + len(branches))
        after = dict(zip([(), *branches], log_softmax((yield Query(tokens, branches)), axis=1), strict=True))
        scores = np.array([sum(float(after[label[:i]][token]) for i, token in enumerate(label)) for label in labels])
        for index, label in enumerate(labels):
            if label in after:
                scores[index] += logsumexp(after[label][[*{*self._vocabulary.line_breaks, *self._end_tokens}]])
        logprobs = scores - np.logaddexp.reduce(scores)
        chosen = sampler.pick(logprobs)
        top = tuple(lm15.TopLogprob(option, float(logprob)) for option, logprob in zip(options, logprobs, strict=True))
        return lm15.TokenLogprob(options[chosen], top[chosen].logprob, top=top), len(labels[chosen])

    def _spell(self, prefix: str, options: list[str]) -> list[tuple[int, ...]]:
        key = (prefix, *options)
        if key not in self._spellings:
            self._spellings[key] = [tuple(self._vocabulary.encode_after(prefix, f" {option}")) for option in options]
        return self._spellings[key]

    def _write(
        self, prompt: list[int], limit: int, stops: tuple[str, ...], sampler: Sampler, blank: Blank | None = None
    ) -> Steps[tuple[str, int, bool]]:
        """The text up to the first stop string, the tokens it took, and whether it ended before the limit."""
        self._require_room(len(prompt) + 1)
        # Decoded alone, a first word would lose its leading space with some tokenizers.
        anchor = prompt[-1:]
        skip = len(self._vocabulary.decode(anchor))
        written: list[int] = []
        text = ""
        for used in range(1, min(limit, self._context_length - len(prompt)) + 1):
            (logits,) = yield Query(prompt + written)
            if blank and not text.strip():
                # A chat model can take a plain prompt for the user's turn, and end it without answering.
                logits[list(self._end_tokens)] = -np.inf
            token = sampler.pick(logits)
            if token in self._end_tokens:
                return text, used, True
            written.append(token)
            text = self._vocabulary.decode(anchor + written)[skip:]
            cuts = [text.find(stop) for stop in stops]
            if blank and blank["one_line"]:
                cuts.append(text.find("\n", len(text) - len(text.lstrip())))
            if found := [cut for cut in cuts if cut >= 0]:
                return text[: min(found)], used, True
        return text, len(written), False

    def _require_room(self, positions: int, slots: int = 0) -> None:
        if positions > self._context_length or slots > self._capacity:
            raise lm15.ContextLengthError(
                f"The prompt and its answer need {max(positions, slots)} tokens, and the model's context holds "
                f"{self._context_length}. Use fewer or shorter demos, or a shorter input."
            )


def _after(preamble: int, steps: Steps[T]) -> Steps[T]:
    """The same steps, each query saying how many of its tokens precede the request's own text, and its reply."""
    try:
        query = next(steps)
        prompt = len(query.tokens)
        while True:
            query = steps.send((yield replace(query, preamble=preamble, written=max(len(query.tokens) - prompt, 0))))
    except StopIteration as end:
        return end.value


def _messages(request: lm15.Request) -> list[dict[str, str]]:
    turns: list[tuple[str, Any]] = [(message.role, message.parts) for message in request.messages]
    if request.system:
        turns.insert(
            0, ("system", (lm15.TextPart(request.system),) if isinstance(request.system, str) else request.system)
        )
    if request.tools or any(part.type != "text" for _, parts in turns for part in parts):
        raise lm15.UnsupportedFeatureError("LocalLM reads text only. Use a served model for images, audio or tools.")
    return [
        {"role": "system" if role == "developer" else role, "content": "".join(part.text for part in parts)}
        for role, parts in turns
    ]


def _response(
    request: lm15.Request,
    text: str,
    input_tokens: int,
    output_tokens: int,
    ended: bool,
    logprobs: tuple[lm15.TokenLogprob, ...] | None = None,
) -> lm15.Response:
    return lm15.Response(
        id=None,
        model=request.model,
        message=lm15.Message.assistant(text),
        finish_reason="stop" if ended else "length",
        usage=lm15.Usage(input_tokens, output_tokens, input_tokens + output_tokens),
        logprobs=logprobs,
    )
