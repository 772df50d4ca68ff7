"""Self-consistency (Wang et al., 2023): sample a program several times and return its most frequent answer."""

import asyncio
import contextvars
import math
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import dspy
from dspy import AdapterParseError

from shotsmith._dspy import COMPILED
from shotsmith.errors import InputError
from shotsmith.programs import vote
from shotsmith.programs.sampling import Sampling
from shotsmith.programs.structure import all_predictors, clone, has_method, run_program

_MAX_THREADS = 32


@dataclass
class _Sample:
    """One run of the program, which ends in a prediction or in a reply that did not parse."""

    index: int
    steps: list[Any] = field(default_factory=list)
    prediction: Any = None
    parse_error: AdapterParseError | None = None


class SelfConsistency(dspy.Module):
    """Runs a copy of `program` up to `n` times and returns the earliest sample with the most frequent answer.

    The prediction gains `agreement`, the winner's share of the samples drawn, and `votes`, a list of
    `{"answer": fields, "count": n}` from the winner down. If the program has a field of either name, it is kept and
    ours is prefixed with `vote_`. A sample that does not parse abstains; any other error ends the call.

    Args:
        program: Any DSPy module that returns a `Prediction`.
        n: The most samples to draw.
        temperature: Sent as given. For the default, see `Sampling`.
        early_stop: Stop once the winner cannot be overtaken. The answer is the same as with all `n`.
    """

    def __init__(
        self, program: dspy.Module, n: int = 10, *, temperature: float | None = None, early_stop: bool = True
    ) -> None:
        super().__init__()
        if not isinstance(program, dspy.Module):
            raise InputError(f"SelfConsistency needs a dspy.Module, not {program!r}. Pass a program instance.")
        if isinstance(n, bool) or not isinstance(n, int) or n < 1:
            raise InputError(f"n is {n!r}. Give a whole number of samples, 1 or more.")
        if temperature is not None and not (isinstance(temperature, int | float) and 0 <= temperature < math.inf):
            raise InputError(f"temperature is {temperature!r}. Give a number, 0 or more, or leave it out.")
        self.program = clone(program)
        setattr(self.program, COMPILED, False)  # DSPy hides a compiled part from optimizers and from saving
        self.n = n
        self.temperature = temperature
        self.early_stop = early_stop

    def forward(self, *args: Any, **kwargs: Any) -> dspy.Prediction:
        samples: list[_Sample] = []
        with ThreadPoolExecutor(_MAX_THREADS) as threads:
            while wave := self._next_wave(samples):
                runs = [threads.submit(contextvars.copy_context().run, self._draw, one, args, kwargs) for one in wave]
                for run in runs:
                    run.result()
                samples += wave
        return self._elect(samples)

    async def aforward(self, *args: Any, **kwargs: Any) -> dspy.Prediction:
        samples: list[_Sample] = []
        while wave := self._next_wave(samples):
            # Letting the whole wave end keeps what was paid for, and raises the same error whatever the timing.
            errors = await asyncio.gather(*(self._adraw(one, args, kwargs) for one in wave), return_exceptions=True)
            for error in errors:
                if error is not None:
                    raise error
            samples += wave
        return self._elect(samples)

    def _next_wave(self, samples: list[_Sample]) -> list[_Sample]:
        ballots = self._ballots(samples)
        size = vote.next_wave(ballots, self.n) if self.early_stop else self.n - len(samples)
        return [_Sample(len(samples) + offset) for offset in range(size)]

    def _draw(self, sample: _Sample, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self._drawing(sample):
            sample.prediction = run_program(self.program, *args, **kwargs)

    async def _adraw(self, sample: _Sample, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self._drawing(sample):
            if has_method(self.program, "aforward"):
                sample.prediction = await self.program.acall(*args, **kwargs)
            else:
                sample.prediction = await asyncio.to_thread(self.program, *args, **kwargs)

    @contextmanager
    def _drawing(self, sample: _Sample) -> Iterator[None]:
        try:
            with dspy.context(adapter=Sampling(sample.index, self.temperature), trace=sample.steps):
                yield
        except AdapterParseError as error:
            sample.parse_error = error
            return
        if not isinstance(sample.prediction, dspy.Prediction):
            kind = type(sample.prediction).__name__
            raise InputError(f"The program returned a {kind}. To vote on it, return dspy.Prediction(answer=...).")

    def _ballots(self, samples: Iterable[_Sample]) -> list[Hashable | None]:
        verbatim = vote.lookalike_labels(predictor.signature for predictor in all_predictors(self.program))
        return [None if sample.parse_error else vote.ballot(sample.prediction, verbatim) for sample in samples]

    def _elect(self, samples: list[_Sample]) -> dspy.Prediction:
        standings = vote.standings(self._ballots(samples))
        winner = samples[standings[0][0] if standings else 0]
        if winner.parse_error:
            raise winner.parse_error
        if (trace := dspy.settings.trace) is not None:
            trace.extend(winner.steps)
            del trace[: max(0, len(trace) - dspy.settings.max_trace_size)]

        # One sample's probabilities would misstate the confidence of the vote.
        own = {"logprobs", *{"probabilities"} - vote.answer_of(winner.prediction).keys()}
        result = dspy.Prediction({name: value for name, value in winner.prediction.items() if name not in own})
        votes = [{"answer": vote.answer_of(samples[group[0]].prediction), "count": len(group)} for group in standings]
        vote.attach_extras(result, agreement=len(standings[0]) / len(samples), votes=votes)
        return result
