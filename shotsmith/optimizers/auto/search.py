"""Auto's search on labels: successive halving among kinds of prompt on shared items, each judged with its best head."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from shotsmith.optimizers.auto.heads import HeadKind, Heads, Judgement, Reply

PromptKind = Literal["none", "static", "many", "retrieved", "mixed"]
Check = Callable[[list[tuple[int, int]]], Sequence[Reply | None]]
"""Answers (prompt, row) pairs. None stands for a request that failed, which is no evidence."""

_FIRST_SHARE = 0.3  # of the checks, for the round in which every prompt takes part
_FEWEST_ITEMS = 10  # a prompt that cannot be checked on so many is left out
_MOST_ITEMS = 400
_MOST_ROUNDS = 4
# What simplicity is worth, as a share of the metric's range: for each doubling of the tokens, and for each head.
_TOKEN_COST = 0.001
_HEAD_COSTS: dict[HeadKind, float] = {"classifier": 0.0, "none": 0.0, "calibrated": 0.0015, "stacked": 0.002}
_EARLY_COSTS = 0.1  # of those, when choosing who goes on: on few rows they would outweigh what a prompt adds
# No server can reuse a prompt that differs for each query. This counts in full from the start, or luck would decide.
_RETRIEVAL_COST = 0.005
_RACE_GAIN = 0.15  # what Race adds to a static set, in deviations of one row's score
_WORTH_RACING = 0.02


class Prompt(NamedTuple):
    kind: PromptKind
    tokens: float
    """About how many a call takes."""
    demos: Sequence[int] = ()
    """Its static demos' rows, which are never items. Retrieval must itself leave out the row that is asked."""


class Choice(NamedTuple):
    prompt: int | None
    """None for the classifier alone."""
    head: HeadKind
    score: float
    """Cross-validated. The first choice's was chosen for being high, so confirm it on fresh rows."""
    rows: int


class Parts(NamedTuple):
    """The score after each part of the best choice that calls the model. None where it was not measured."""

    no_demos: Choice | None
    prompt_alone: Choice
    with_head: Choice | None
    classifier_alone: Choice | None


class Standing(NamedTuple):
    ranked: list[Choice]
    parts: Parts
    race_pays: bool
    """Whether a race among more static sets, with no head, is likely to beat the first choice."""
    replies: dict[int, dict[int, Reply]]
    """By prompt and row, for `Heads.fit`."""
    checks: int


def search(
    prompts: Sequence[Prompt],
    items: Sequence[int],
    check: Check,
    checks: int,
    heads: Heads,
    rng: np.random.Generator,
    most_rounds: float = math.inf,
) -> Iterator[Standing]:
    """Spend at most `checks`, and yield the standing after each round that leaves something to rank.

    List the prompts by promise: those that the checks or the rows cannot afford are dropped from the end.
    """
    usable = set(items) & set(heads.items)
    racing, free = _affordable(prompts, usable, checks)
    if not racing:
        return
    order = rng.permutation(sorted(free))[:_MOST_ITEMS].tolist()
    replies: dict[int, dict[int, Reply]] = {prompt: {} for prompt in racing}
    judged: dict[int, dict[HeadKind, Judgement]] = {}
    dropped: list[tuple[int, HeadKind]] = []
    done = spent = 0
    for width, count in schedule(len(racing), len(order), checks, most_rounds):
        racing = racing[:width]
        trials = [(prompt, row) for prompt in racing for row in order[done:count]]
        for (prompt, row), reply in zip(trials, check(trials), strict=True):
            if reply is not None:
                replies[prompt][row] = reply
        done, spent = count, spent + len(trials)
        racing = [prompt for prompt in racing if replies[prompt]]
        if not racing:
            return
        judged |= {prompt: _judge(replies[prompt], heads) for prompt in racing}
        field, stake = {prompt: judged[prompt] for prompt in racing}, heads.stake
        values, promise = _values(prompts, field, stake), _values(prompts, field, stake, _EARLY_COSTS)
        leading = sorted(values, key=lambda pair: -values[pair])
        racing = list(dict.fromkeys(prompt for prompt, _ in sorted(promise, key=lambda pair: -promise[pair])))
        # A prompt that was dropped had fewer rows to be lucky on, so it stays behind those that went on.
        dropped = leading + [pair for pair in dropped if pair not in values]
        ranked = [Choice(p, kind, float(judged[p][kind].scores.mean()), len(replies[p])) for p, kind in dropped]
        alone = Choice(None, "classifier", heads.classifier_score, len(heads.items))
        parts = parts_of(prompts, ranked, alone)
        ranked.insert(sum(value > 0 for value in values.values()), alone)
        pays = _race_pays(prompts, judged, ranked[0].score, stake)
        yield Standing(ranked, parts, pays, {prompt: dict(given) for prompt, given in replies.items()}, spent)


def schedule(prompts: int, items: int, checks: int, most_rounds: float = math.inf) -> Iterator[tuple[int, int]]:
    """For each round, how many prompts go on, and how many items each has had by its end.

    The last round is the winner's alone, since its head gains from every reply.
    """
    rounds = int(min(_MOST_ROUNDS, most_rounds, 1 + math.ceil(math.log2(prompts))))
    done = 0
    for number, width in enumerate(np.geomspace(prompts, 1, rounds).round().astype(int).tolist()):
        left = rounds - number
        share = 1 if left == 1 else _FIRST_SHARE if number == 0 else 1 / left
        # With few items, what the later rounds could not spend is spent now.
        more = max(int(checks * share / width), (checks - (items - done)) // width, number == 0)
        if more := min(more, items - done, checks // width):
            done, checks = done + more, checks - more * width
            yield width, done


def _affordable(prompts: Sequence[Prompt], items: set[int], checks: int) -> tuple[list[int], set[int]]:
    """The prompts that take part, and the items that are none of their demos."""
    needed = max(1, min(checks, math.ceil(len(items) / 2)))
    racing: list[int] = []
    for index, prompt in enumerate(prompts):
        rest = items.difference(prompt.demos)
        if len(rest) >= needed and len(racing) < max(1, checks * _FIRST_SHARE // min(_FEWEST_ITEMS, needed)):
            racing, items = [*racing, index], rest
    return racing, items


def _judge(replies: dict[int, Reply], heads: Heads) -> dict[HeadKind, Judgement]:
    return {kind: judgement for kind, judgement in heads.judge(replies).items() if kind != "classifier"}


def _values(
    prompts: Sequence[Prompt], judged: dict[int, dict[HeadKind, Judgement]], stake: float, share: float = 1
) -> dict[tuple[int, HeadKind], float]:
    """Each choice's merit, less its costs. The classifier alone has 0."""
    cheapest = min(prompt.tokens for prompt in prompts)

    def cost(prompt: Prompt, head: HeadKind) -> float:
        usual = _TOKEN_COST * math.log2((1 + prompt.tokens) / (1 + cheapest)) + _HEAD_COSTS[head]
        return share * usual + _RETRIEVAL_COST * (prompt.kind in ("retrieved", "mixed"))

    return {
        (prompt, kind): judgement.merits.mean() - stake * cost(prompts[prompt], kind)
        for prompt, judgements in judged.items()
        for kind, judgement in judgements.items()
    }


def parts_of(prompts: Sequence[Prompt], ranked: list[Choice], alone: Choice | None) -> Parts:
    best, plain = ranked[0], {choice.prompt: choice for choice in ranked if choice.head == "none"}
    no_demos = next((plain[index] for index, p in enumerate(prompts) if p.kind == "none" and index in plain), None)
    return Parts(no_demos, plain[best.prompt], None if best.head == "none" else best, alone)


def _race_pays(
    prompts: Sequence[Prompt], judged: dict[int, dict[HeadKind, Judgement]], best: float, stake: float
) -> bool:
    """Sets differ most where rows do, so the gain to expect follows the spread of the static sets' scores."""
    static = [heads["none"].scores for prompt, heads in judged.items() if prompts[prompt].kind == "static"]
    if not static:
        return False
    scores = max(static, key=lambda each: (len(each), each.mean()))
    return bool(scores.mean() + _RACE_GAIN * scores.std() > best + _WORTH_RACING * stake)
