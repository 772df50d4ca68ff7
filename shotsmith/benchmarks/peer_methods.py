"""DSPy's own optimizers as a benchmark's methods, each with its estimate."""

import dataclasses

import dspy

from shotsmith.benchmarks import peers
from shotsmith.benchmarks.baselines.searching import Search
from shotsmith.benchmarks.method import Method, Selection, Setup
from shotsmith.oracles.compare import estimate_comparison
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.spending import Spending

_PEER_OVERHEAD = 40  # calls for traces and proposed instructions, which a small plan does not shrink
_PEER_NOTE = "DSPy's optimizers bootstrap until the model is right, so one that seldom is can pass the upper figure."


def _theirs(peer: peers.Peer) -> Method:
    def split(s: Setup) -> tuple[list[dspy.Example], list[dspy.Example]]:
        return peers.split(s.rows, k=s.k, calls=s.calls, seed=s.seed, max_demo_tokens=s.max_demo_tokens)

    def select(s: Setup) -> Selection:
        program, metric = s.task.program(), s.task.metric
        return Selection(*peers.run_peer(peer, program, *split(s), metric, s.access, k=s.k, calls=s.calls, seed=s.seed))

    def estimate(setup: Setup) -> Estimate:
        split(setup)  # refuses too few rows
        check = setup.optimizer(Search, checks=1, retriever=None).estimate(setup.task.program(), setup.rows)
        # MIPROv2 is given more trials than calls, in the hope of repeats.
        return dataclasses.replace(check.times(setup.calls, 2 * setup.calls + _PEER_OVERHEAD), notes=(_PEER_NOTE,))

    return Method(select, estimate, plans_calls=True)


def _knn_fewshot(s: Setup) -> Selection:
    rows = peers.demo_rows(s.rows, s.k, s.max_demo_tokens)
    program = peers.knn_fewshot(s.task.program(), rows, s.task.metric, s.access, s.k)
    return Selection(program, Spending(), f"{s.k} demos retrieved from {len(rows):,} rows, bootstrapped for each query")


def _knn_fewshot_estimate(setup: Setup) -> Estimate:
    peers.demo_rows(setup.rows, setup.k, setup.max_demo_tokens)  # refuses too few rows
    return Estimate()


def _reanchor_program(setup: Setup) -> dspy.Module:
    return peers.ready_for_reanchor(setup.task.program(), setup.rows[: setup.k], setup.access.lm)


def _reanchor_estimate(s: Setup) -> Estimate:
    peers.split(s.rows, k=s.k, calls=s.calls, seed=s.seed, max_demo_tokens=s.max_demo_tokens)  # refuses too few rows
    calls = min(s.calls, 2 * len(s.rows))
    check = estimate_comparison({"": _reanchor_program(s)}, s.rows[-1:], s.task.metric, s.access)
    return check.times(calls, 2 * calls)  # half of its prompts also hold a schema


PEERS: dict[str, Method] = {
    "bootstrap-rs": _theirs(peers.random_search),
    "mipro": _theirs(peers.mipro),
    "knn-fewshot": Method(_knn_fewshot, _knn_fewshot_estimate, calls_to_answer=lambda k: k + 1),
    "reanchor": _theirs(peers.reanchor)._replace(
        estimate=_reanchor_estimate, tied_to_model=True, dearest=_reanchor_program
    ),
}
