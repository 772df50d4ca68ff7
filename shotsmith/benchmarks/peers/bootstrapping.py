"""DSPy's optimizers that bootstrap demos: random search, MIPROv2 and KNNFewShot."""

import dataclasses
from typing import Any

import dspy

from shotsmith.benchmarks.baselines.searching import Search
from shotsmith.benchmarks.method import Method, Selection, Setup
from shotsmith.benchmarks.peers.running import NO_LIMIT, demo_rows, metered, plain_metric, split
from shotsmith.models.encoder import DEFAULT_ENCODER, encode_cached
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.spending import Spending

# Rows that hold their answers need no traces, and one is the fewest that random search allows.
_BOOTSTRAPPED = 1
_CALLS_TO_BOOTSTRAP = 2
_INSTRUCTIONS = 3  # the program's own, and two proposals
_MINIBATCH = 35
_FULL_EVALUATION_EVERY = 5
_DISTINCT_SHARE = 0.7  # MIPROv2 often repeats a trial's requests, and repeats are free
_KNN_BOOTSTRAPPED = 4  # DSPy's default
_OVERHEAD = 40  # calls for traces and proposed instructions, which a small plan does not shrink
_NOTE = "DSPy's optimizers bootstrap until the model is right, so one that seldom is can pass the upper figure."


def _shared(setup: Setup) -> dict[str, Any]:
    """Where a row is no demo as it stands, all k demos are bootstrapped."""
    bootstrapped = _BOOTSTRAPPED if setup.rows_are_demos else setup.k
    demos = {"max_bootstrapped_demos": bootstrapped, "max_labeled_demos": setup.k}
    return {"metric": plain_metric(setup), "num_threads": setup.access.num_threads, "max_errors": NO_LIMIT, **demos}


def _random_search(setup: Setup) -> dspy.Module:
    (train, val), shared = split(setup), _shared(setup)
    programs = setup.calls // (len(val) + _CALLS_TO_BOOTSTRAP * shared["max_bootstrapped_demos"])
    # It adds three programs of its own to the candidates asked for.
    optimizer = dspy.BootstrapFewShotWithRandomSearch(num_candidate_programs=max(0, programs - 3), **shared)
    return optimizer.compile(setup.task.program(), trainset=train, valset=val)


def _mipro(setup: Setup) -> dspy.Module:
    train, val = split(setup)
    minibatch = len(val) > 2 * _MINIBATCH
    each = _MINIBATCH + len(val) / _FULL_EVALUATION_EVERY if minibatch else len(val)
    trials = max(1, int((setup.calls - 2 * len(val)) / (each * _DISTINCT_SHARE)))
    writer = dspy.settings.lm
    if (limit := writer.kwargs.get("max_tokens")) and not writer.supports_reasoning:
        writer = writer.copy(max_tokens=max(96, limit))
    optimizer = dspy.MIPROv2(
        auto=None, num_candidates=max(4, trials * 2 // 3), prompt_model=writer, seed=setup.seed, **_shared(setup)
    )
    optimizer.num_instruct_candidates = _INSTRUCTIONS
    return optimizer.compile(
        setup.task.program(),
        trainset=train,
        valset=val,
        num_trials=trials,
        minibatch=minibatch,
        minibatch_size=_MINIBATCH,
        minibatch_full_eval_steps=_FULL_EVALUATION_EVERY,
        program_aware_proposer=False,
        data_aware_proposer=False,
    )


def _estimate(setup: Setup) -> Estimate:
    split(setup)  # refuses too few rows
    check = setup.optimizer(Search, checks=1, retriever=None).estimate(setup.task.program(), setup.rows)
    # MIPROv2 is given more trials than calls, in the hope of repeats.
    return dataclasses.replace(check.times(setup.calls, 2 * setup.calls + _OVERHEAD), notes=(_NOTE,))


def _knn_fewshot(setup: Setup) -> Selection:
    """It bootstraps each query's neighbours as it answers. With no metric, wrong replies would become demos."""
    k, rows, cache_dir = setup.k, demo_rows(setup, setup.rows), setup.access.cache_dir
    # DSPy's own cache of vectors cannot tell one encoder from another.
    embedder = dspy.Embedder(lambda texts: encode_cached(texts, DEFAULT_ENCODER, cache_dir), caching=False)
    demos = {"max_bootstrapped_demos": min(k, _KNN_BOOTSTRAPPED), "max_labeled_demos": k}
    optimizer = dspy.KNNFewShot(k, rows, embedder, metric=plain_metric(setup), max_errors=NO_LIMIT, **demos)
    chosen = f"{k} demos retrieved from {len(rows):,} rows, bootstrapped for each query"
    return Selection(optimizer.compile(setup.task.program()), Spending(), chosen)


def _knn_fewshot_estimate(setup: Setup) -> Estimate:
    demo_rows(setup, setup.rows)  # refuses too few rows
    return Estimate()


RANDOM_SEARCH = Method(metered(_random_search), _estimate, plans_calls=True)
MIPRO = Method(metered(_mipro), _estimate, plans_calls=True)
KNN_FEWSHOT = Method(_knn_fewshot, _knn_fewshot_estimate, calls_to_answer=lambda k: k + 1)
