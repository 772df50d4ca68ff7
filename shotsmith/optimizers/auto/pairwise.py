"""Auto's search where no head can be fitted: each kind of prompt in turn meets the best so far, on the same items.

Right and wrong answers alone show only large gaps, such as retrieval can open. So a kind is dropped as soon as it shows
none, and the checks that are left go to a race among static sets.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shotsmith.optimizers.auto.heads import Reply
from shotsmith.optimizers.auto.search import Choice, Prompt, Standing, parts_of
from shotsmith.optimizers.confirmation import z_score

Check = Callable[[list[tuple[int, int]]], Sequence[Reply]]

_LOOK = 16  # items between looks: for two prompts, one wave of requests
_PROMISING = (-0.5, 0.5, 1.0, 1.3, 1.6)  # the lead, in standard errors, that earns one more look
_SURE = 2.5
_SHARE = 0.2  # of the checks: past it, no further kind meets a static set
_DOUBT = 4  # a lead counts by half where its square, in standard errors, is this
# In deviations of one item's score. Demos usually help, and a race's gain grows with the root of its checks.
_NO_DEMOS_HANDICAP, _RACE_GAIN, _MOST_RACE_GAIN = 0.06, 0.0045, 0.13


def search(
    prompts: Sequence[Prompt],
    items: Sequence[int],
    check: Check,
    checks: int,
    rng: np.random.Generator,
    at_once: int | None = None,
) -> Iterator[Standing]:
    """Spend at most `checks`, and yield the standing after each comparison. List the prompts by promise.

    `at_once` checks go in one round, and no other is made.
    """
    order = rng.permutation(items).tolist()
    replies: dict[int, dict[int, Reply]] = {prompt: {} for prompt in range(len(prompts))}
    drawn = (index for index, prompt in enumerate(prompts) if prompt.kind == "static" and prompt.demos)
    leader = start = next(drawn, 0)
    rivals = [index for index, prompt in enumerate(prompts) if prompt.kind != "static" and index != start]

    def left() -> int:
        return checks - sum(map(len, replies.values()))

    def scores(pair: Sequence[int], count: int) -> np.ndarray:
        """On as many of the first so many items as the checks allow."""
        shown = {row for prompt in pair for row in prompts[prompt].demos}
        rows = [row for row in order if row not in shown][:count]
        while len(trials := [(p, row) for p in pair for row in rows if row not in replies[p]]) > left():
            rows.pop()
        for (prompt, row), reply in zip(trials, check(trials) if trials else [], strict=True):
            replies[prompt][row] = reply
        return np.array([[replies[prompt][row].score for row in rows] for prompt in pair])

    looks = [(look * _LOOK, promising) for look, promising in enumerate([*_PROMISING, math.inf], 1)]
    if at_once is not None:
        rivals = rivals[: max(1, at_once // (2 * _LOOK) - 1)]
        scores([leader, *rivals], min(looks[-1][0], at_once // (1 + len(rivals))))
        order, looks = list(replies[leader]), looks[-1:]
    for rival in rivals or [leader]:
        is_racing = prompts[leader].kind == "static"
        is_spent = left() < _LOOK or (is_racing and left() < (1 - _SHARE) * checks)
        if at_once is None and replies[leader] and is_spent:
            return
        for count, promising in looks:
            theirs, ours = table = scores(list(dict.fromkeys([leader, rival])), count)[[0, -1]]
            # While nothing is right, there is nothing better to spend on.
            if not promising <= z_score(ours - theirs) < _SURE and (table > 0).any():
                break
        if not table.size:
            return
        if _wins(prompts[rival], prompts[leader], ours, theirs, left() * is_racing):
            leader = rival
        yield _standing(prompts, replies, leader, checks - left())


def _wins(rival: Prompt, leader: Prompt, ours: np.ndarray, theirs: np.ndarray, race_checks: int) -> bool:
    if np.ptp([ours, theirs]) < 1e-6:
        # Where nothing is right yet, demos like the query are the best hope. Otherwise a tie goes to the cheaper.
        return rival.kind == "retrieved" != leader.kind if ours.max() <= 0 else rival.tokens < 0.8 * leader.tokens
    z = z_score(ours - theirs)
    handicap = min(_RACE_GAIN * math.sqrt(race_checks), _MOST_RACE_GAIN) + _NO_DEMOS_HANDICAP * (rival.kind == "none")
    return bool((ours - theirs).mean() * z**2 / (z**2 + _DOUBT) > handicap * theirs.std())


def _standing(prompts: Sequence[Prompt], replies: dict[int, dict[int, Reply]], leader: int, spent: int) -> Standing:
    given = {prompt: dict(own) for prompt, own in replies.items() if own}
    ranked = [Choice(p, "none", float(np.mean([r.score for r in own.values()])), len(own)) for p, own in given.items()]
    ranked.sort(key=lambda choice: (choice.prompt != leader, -choice.rows, -choice.score))
    return Standing(ranked, parts_of(prompts, ranked, None), prompts[leader].kind == "static", given, spent)
