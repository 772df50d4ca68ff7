"""DSPy's optimizers that have a model reflect on a program's runs and rewrite its instructions: GEPA and SIMBA."""

from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import dspy

from shotsmith.benchmarks.method import Method, Setup, with_longer_instructions
from shotsmith.benchmarks.peers.running import demo_rows, metered, plain_metric, split
from shotsmith.errors import InputError
from shotsmith.models.local import LocalLM
from shotsmith.optimizers.auto.proposer import MOST_TOKENS, USUAL_TOKENS, as_proposer, prompt_for, propose
from shotsmith.oracles.compare import estimate_comparison
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.metric import Metric, as_score
from shotsmith.oracles.requests.pricing import Prices
from shotsmith.programs.content import as_text, demo_tokens
from shotsmith.programs.structure import with_demos

_CALLS_A_VALIDATION_ROW = 20  # GEPA's authors advise 15 to 30
_MINIBATCH = 3  # GEPA's default
_GEPA_PROMPT, _SIMBA_PROMPT = 600, 6000  # tokens beside the rows. SIMBA's holds the source of the program's class


def _proposer(setup: Setup) -> dspy.BaseLM:
    if setup.proposer is False:
        raise InputError("GEPA and SIMBA need a model that writes instructions. Leave out --proposer none, or them.")
    return setup.proposer or as_proposer(setup.access.models_of(setup.task.program())[-1])


def _gepa(setup: Setup, *, demos: bool) -> dspy.Module:
    train, val = split(setup, setup.calls // _CALLS_A_VALIDATION_ROW)
    metric = Metric(setup.task.metric)

    def with_feedback(example: dspy.Example, prediction: Any, trace: Any = None, *predictor: Any) -> dspy.Prediction:
        """What Auto's proposer is told: the score, the right answer and the metric's own feedback."""
        score = as_score(metric(example, prediction)) or 0.0
        answer = "; ".join(f"{name}: {as_text(value)}" for name, value in example.labels().items())
        said = predictor and metric.feedback(example, prediction, trace, *predictor)
        feedback = f"This scored {score:g}. The task's right answer is {answer}\n{said or ''}"
        return dspy.Prediction(score=score, feedback=feedback.strip())

    program, lm = setup.task.program(), _proposer(setup)
    signatures = {name: predictor.signature for name, predictor in program.named_predictors()}

    def in_plain_text(candidate: dict[str, str], reflective_dataset: Any, components_to_update: list[str]) -> Any:
        prompts = {
            name: prompt_for(signatures[name], candidate[name], reflective_dataset[name])
            for name in components_to_update
        }
        return {name: propose(lm, prompt, MOST_TOKENS) or candidate[name] for name, prompt in prompts.items()}

    optimizer = dspy.GEPA(
        with_feedback,
        max_metric_calls=setup.calls,
        reflection_lm=lm,
        # DSPy's own proposer asks for JSON. Nothing holds a local model to that, and a small one never gives it.
        instruction_proposer=in_plain_text if isinstance(lm, LocalLM) else None,
        num_threads=setup.access.num_threads,
        seed=setup.seed,
    )
    if demos:
        program = with_demos(program, dict.fromkeys(signatures, train[: setup.k]))
        train = train[setup.k :] or train
    return optimizer.compile(program, trainset=train, valset=val)


def _gepa_estimate(setup: Setup, *, demos: bool) -> Estimate:
    if not find_spec("gepa"):
        raise InputError("GEPA needs the package gepa, which DSPy installs only before Python 3.15.")
    _, val = split(setup, setup.calls // _CALLS_A_VALIDATION_ROW)
    # It looks at its limit between steps, and the last may check two minibatches and all the validation rows.
    checks = _check(setup, demos * setup.k).times(setup.calls, setup.calls + 2 * _MINIBATCH + len(val))
    # A step that fails to read its proposal checks one minibatch, and a usual one half of the validation rows too.
    steps = setup.calls // (2 * _MINIBATCH + len(val) // 2), setup.calls // _MINIBATCH + 1
    return checks + _proposal(setup, _GEPA_PROMPT).times(*steps)


class _SimbaSizes(NamedTuple):
    steps: int
    candidates: int
    batch: int
    rows: int

    @classmethod
    def of(cls, setup: Setup, rows: int) -> "_SimbaSizes":
        """Its 8 steps of 6 candidates on 32 rows shrink alike. The last 30% of the calls rank its steps' winners."""
        scale = (0.7 * setup.calls / cls(8, 6, 32, 0).stepping) ** (1 / 3)
        sizes = cls(max(1, round(8 * scale)), max(2, round(6 * scale)), 1, 0)
        sizes = sizes._replace(batch=max(1, min(rows, int(0.7 * setup.calls / sizes.stepping))))
        return sizes._replace(rows=min(rows, max(sizes.batch, (setup.calls - sizes.stepping) // sizes.finalists)))

    @property
    def stepping(self) -> int:
        """The checks of all the steps. Each samples the candidates on a batch, and checks one more new program."""
        return self.steps * self.batch * (2 * self.candidates + 1)

    @property
    def finalists(self) -> int:
        return min(self.steps, self.candidates) + 1


def _simba(setup: Setup) -> dspy.Module:
    rows = demo_rows(setup, setup.rows)
    sizes = _SimbaSizes.of(setup, len(rows))
    optimizer = dspy.SIMBA(
        metric=plain_metric(setup),
        bsize=sizes.batch,
        num_candidates=sizes.candidates,
        max_steps=sizes.steps,
        max_demos=setup.k,
        prompt_model=_proposer(setup),
        num_threads=setup.access.num_threads,
    )
    return optimizer.compile(setup.task.program(), trainset=rows[: sizes.rows], seed=setup.seed)


def _simba_estimate(setup: Setup) -> Estimate:
    sizes = _SimbaSizes.of(setup, len(demo_rows(setup, setup.rows)))
    checks = sizes.stepping + sizes.finalists * sizes.rows
    # Half of its new programs get a rule. One that cannot be read is tried again on the next row.
    rules = sizes.steps * (sizes.candidates + 1) // 2, sizes.steps * sizes.batch
    return _check(setup, setup.k).times(checks, checks) + _proposal(setup, _SIMBA_PROMPT).times(*rules)


def _check(setup: Setup, demos: int) -> Estimate:
    """The cost of one, under rewritten instructions."""
    usual, most = (
        estimate_comparison({"": with_longer_instructions(program, tokens)}, [row], setup.task.metric, setup.access)
        for program, tokens, row in zip(
            setup.sample_programs(demos, demos),
            (USUAL_TOKENS, MOST_TOKENS),
            (setup.rows[0], max(setup.rows, key=lambda row: demo_tokens(dict(row)))),
            strict=True,
        )
    )
    return Estimate(usual.expected, most.upper, most.priced, most.notes)


def _proposal(setup: Setup, fixed_tokens: int) -> Estimate:
    """The cost of one. It shows a few rows with the program's answers, and may be asked for twice."""
    lm, sizes = _proposer(setup), sorted(demo_tokens(dict(row)) for row in setup.rows)
    prices = Prices(lm, setup.access.budgets.prices)
    usual = prices.plain(fixed_tokens + 2 * _MINIBATCH * sizes[len(sizes) // 2], USUAL_TOKENS)
    longest = lm.kwargs.get("max_tokens") or prices.max_tokens
    most = prices.plain(fixed_tokens + MOST_TOKENS + 2 * _MINIBATCH * sizes[-1], longest)
    return Estimate(usual, most * 2, prices.known)


def _gepa_method(*, demos: bool) -> Method:
    def gepa(setup: Setup) -> dspy.Module:
        return _gepa(setup, demos=demos)

    return Method(metered(gepa), partial(_gepa_estimate, demos=demos), plans_calls=True, rewrites=True)


GEPA, GEPA_WITH_DEMOS = _gepa_method(demos=False), _gepa_method(demos=True)
SIMBA = Method(metered(_simba), _simba_estimate, plans_calls=True, rewrites=True)
