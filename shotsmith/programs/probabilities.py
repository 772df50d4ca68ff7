"""Each label's log-probability, read from a prediction's token log-probabilities, and how to ask for those."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import dspy

from shotsmith.programs.content import normalised

_ALTERNATIVES = 20  # the most that OpenAI and vLLM give
# DSPy lists the settings for these too, but they reject or ignore them.
_REFUSING = re.compile(r"gemini|claude|grok|^(groq|ollama)", re.IGNORECASE)
_DECORATION = " \t\r\n*`\"'"
_LEAST = 1e-30  # some servers give a probability of zero


def logprob_settings(lm: dspy.BaseLM) -> dict[str, Any]:
    """The settings that make `lm` report log-probabilities. Empty if it cannot, or, like `LocalLM`, needs none."""
    thinks = lm.supports_reasoning and lm.kwargs.get("reasoning_effort") != "none"
    refused = thinks or lm.kwargs.get("logprobs") is False or _REFUSING.search(lm.model)
    if refused or "top_logprobs" not in lm.supported_params:
        return {}
    return {"logprobs": True, "top_logprobs": lm.kwargs.get("top_logprobs") or _ALTERNATIVES}


def label_logprobs(prediction: Any, field: str, labels: Collection[str]) -> dict[str, float] | None:
    """Log-probabilities by normalised label, or None where the reply has no alternatives to its answer.

    `LocalLM` gives whole labels. An API gives the alternatives to each token of the answer, so a label is known up to
    the token at which it leaves the answer. Labels that leave by the same token share its probability equally, and
    those that no alternative begins share that of the least likely one. The probabilities need not sum to 1.
    """
    if not prediction.get("logprobs"):
        return None
    answer = normalised(prediction.get(field))
    tokens, lead = _from_answer(_own_tokens(prediction, field), field, answer)
    if answer not in labels or not tokens or not any(option.token != tokens[0].token for option in tokens[0].top):
        return None
    found: dict[str, float] = defaultdict(float)
    following, spelled, reach, least = set(labels), "", 1.0, 1.0
    for token in tokens:
        options = _options(token, spelled, lead)
        spelled, lead = _extended(spelled, token.token, lead), ""
        meanings = _meanings(options, following)
        staying = meanings.pop(spelled) | {answer}
        for text, meant in meanings.items():
            for label in meant:
                found[label] += reach * options[text] / len(meant)
        least = reach * min(options.values())
        unseen = following - staying - found.keys()
        found.update(dict.fromkeys(unseen, least / max(len(unseen), 1)))
        following, reach = staying, reach * options[spelled]
        if len(following) == 1:
            break
    # What still follows goes on where the answer ended, as "credit limit change" does after "credit limit".
    for label in following:
        found[label] += reach if label == answer else min(least, reach / 2) / (len(following) - 1)
    return {label: math.log(max(found[label], _LEAST)) for label in labels}


def _own_tokens(prediction: Any, field: str) -> Sequence[Any]:
    """The reply's tokens. Where each is one field's whole value, as from `LocalLM`, only this field's."""
    tokens = prediction.get("logprobs") or ()
    fields = (name for name in prediction if name != "logprobs")
    owners = [
        next((name for name in fields if normalised(prediction[name]) == normalised(t.token)), None) for t in tokens
    ]
    return [tokens[owners.index(field)]] if field in owners and None not in owners else tokens


def _from_answer(tokens: Sequence[Any], field: str, answer: str) -> tuple[Sequence[Any], str]:
    """The tokens from the answer's first on, and what precedes the answer within that one."""
    pieces = [token.token.casefold() for token in tokens]
    reply, name = "".join(pieces), re.escape(field.casefold()).replace("_", "[_ ]")
    mention, padding = rf"(?<!\w)({re.escape(answer)})(?!\w)", f"[{_DECORATION}]*"
    places = (
        rf"\A{padding}{mention}[{_DECORATION}.]*?(?:\n|\Z)",  # PlainAdapter's first field
        rf"(?:<{name}>|## {name} ## \]\]|\"{name}\"\s*:|(?:\A|\n)\W*{name}\W*:){padding}{mention}",
        mention,
    )
    start = next((match.start(1) for place in places for match in reversed([*re.finditer(place, reply)])), len(reply))
    for position, piece in enumerate(pieces):
        if start < len(piece):
            return tokens[position:], piece[:start]
        start -= len(piece)
    return (), ""


def _extended(spelled: str, token: str, lead: str) -> str:
    """The answer's text after one more token. An empty token ends the reply."""
    piece = token.casefold()
    return spelled + (piece or "\n") if spelled else piece.removeprefix(lead).lstrip(_DECORATION)


def _options(token: Any, spelled: str, lead: str) -> dict[str, float]:
    """The probability of each text that could have stood after this token. Spellings of one text are added up."""
    # Providers differ on whether the alternatives include the token chosen.
    chosen = [] if any(option.token == token.token for option in token.top) else [token]
    options: dict[str, float] = defaultdict(float)
    for option in [*token.top, *chosen]:
        options[_extended(spelled, option.token, lead)] += math.exp(option.logprob)
    return options


def _meanings(texts: Collection[str], labels: set[str]) -> dict[str, set[str]]:
    """The labels that each text may become. A label that is offered whole is not also sought under a shorter text."""
    partial = labels - set(texts)
    meanings = {}
    for text in texts:
        begun = {label for label in partial if text and label.startswith(text)} | ({text} & labels)
        ends = () if begun else (match.start() for match in re.finditer(r"\W", text))
        meanings[text] = begun or set([text[:end] for end in ends if text[:end] in labels][-1:])
    return meanings
