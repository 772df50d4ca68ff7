"""A plan in its public, stored form: apart from its program, with the runners-up and where it came from."""

import warnings
from typing import Any, Self

import dspy
import pydantic

from shotsmith.errors import InputError
from shotsmith.models.encoder import Embedder
from shotsmith.programs.as_tested import adapter_of
from shotsmith.programs.demos import Demo, restored
from shotsmith.programs.headed_predict import STATE_KEY as HEAD_KEY
from shotsmith.programs.marking_predict import mark_long_prompts
from shotsmith.programs.plan import Plan
from shotsmith.programs.retrieval import STATE_KEY
from shotsmith.programs.structure import counterparts
from shotsmith.storage import PathLike, content_of, read_json, write_document

_KIND, _VERSION = "exemplars", 2  # version 1 has demos and retrieval alone, and opens as it is
_ATTRIBUTE = "_shotsmith_exemplars"
_BY_PREDICTOR = ("demos", "retrieval", "heads", "instructions", "field_wording")


class ExemplarSet(Plan, frozen=True):
    """The whole plan that was tested: demos, retrieval, heads, instructions and votes."""

    adapter: str | None = None
    """The class of the adapter that the plan was chosen under."""
    origin: dict[str, Any] = {}
    """The optimizer, model, settings, score and cost."""
    runners_up: list[dict[str, list[Demo]]] = []

    __hash__ = Plan.__hash__

    @classmethod
    def from_program(cls, program: dspy.Module) -> Self:
        """A program's plan as it is now. If that is as compiled, the runners-up and the origin come too."""
        now = cls.of(_module(program))
        known = vars(program).get(_ATTRIBUTE)
        if known and all(_holds(getattr(now, part), getattr(known, part)) for part in _BY_PREDICTOR):
            return now.replace(adapter=known.adapter, origin=known.origin, runners_up=known.runners_up)
        return now

    def apply(
        self, program: dspy.Module, *, embedder: Embedder | None = None, cache_dir: PathLike | None = None
    ) -> dspy.Module:
        """A copy of `program` that follows this plan. `embedder` and `cache_dir` serve a set that embeds its inputs."""
        program = self.voting(_module(program))
        fitted = self.fitted_to(program, embedder)
        if self.adapter not in (None, adapter := type(adapter_of(program)).__name__):
            warnings.warn(
                f"These demos were chosen under {self.adapter}, and {adapter} is configured. They may help less. "
                f"Call dspy.configure(adapter={self.adapter}()), or compile again.",
                stacklevel=2,
            )
        return fitted.apply_unchecked(program, cache_dir)

    def apply_unchecked(self, program: dspy.Module, cache_dir: PathLike | None) -> dspy.Module:
        """`apply`, for the very program that the set was made from."""
        applied = super().apply(program, cache_dir=cache_dir)
        own, voting = ([name for name, _ in each.named_predictors()] for each in (program, applied))
        setattr(applied, _ATTRIBUTE, self._renamed(dict(zip(own, voting, strict=True))))
        mark_long_prompts(applied)
        return applied

    def fitted_to(self, program: dspy.Module, embedder: Embedder | None = None) -> Self:
        """This set under the program's predictor names and in its types, once it is sure to fit."""
        signatures = {name: predictor.signature for name, predictor in _module(program).named_predictors()}
        names = counterparts(list(self.demos), program)
        for name, stored in self.demos.items():
            _require_fit(names[name], stored, signatures)

        def typed(name: str, demos: list[Demo]) -> list[Demo]:
            return [restored(demo, signatures[name]) for demo in demos] if name in signatures else demos

        renamed = self._renamed(names)
        demos, *runners_up = (
            {name: typed(name, demos) for name, demos in each.items()} for each in (renamed.demos, *renamed.runners_up)
        )
        retrieval = {
            name: spec.replace(pool=typed(name, spec.pool), embedder=embedder or spec.embedder)
            for name, spec in renamed.retrieval.items()
        }
        heads = {name: head.with_embedder(embedder) for name, head in renamed.heads.items()}
        return renamed.replace(demos=demos, retrieval=retrieval, heads=heads, runners_up=runners_up)

    def _renamed(self, names: dict[str, str]) -> Self:
        def renamed(by_predictor: dict[str, Any]) -> dict[str, Any]:
            return {names.get(name, name): value for name, value in by_predictor.items()}

        parts = {part: renamed(getattr(self, part)) for part in _BY_PREDICTOR}
        return self.replace(**parts, runners_up=list(map(renamed, self.runners_up)))

    def save(self, path: PathLike) -> None:
        write_document(path, _KIND, _VERSION, self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file written by `save`, or by DSPy's `program.save("x.json")`."""
        document = read_json(path)
        is_program_state = isinstance(document, dict) and "metadata" in document and "format" not in document
        try:
            if not is_program_state:
                return cls(**content_of(document, path, _KIND, _VERSION))
            del document["metadata"]
            states = {"self": document} if "signature" in document else document
            return cls(
                demos={name: state["demos"] for name, state in states.items()},
                retrieval={name: state[STATE_KEY] for name, state in states.items() if STATE_KEY in state},
                heads={name: state[HEAD_KEY] for name, state in states.items() if HEAD_KEY in state},
                instructions={name: state["signature"]["instructions"] for name, state in states.items()},
            )
        except (pydantic.ValidationError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, so restore it or compile again: {error}") from None


def _module(program: Any) -> dspy.Module:
    if not isinstance(program, dspy.Module):
        raise InputError(f"{program!r} is not a DSPy module. Give an instance of the program.")
    return program


def _holds(whole: dict[str, Any], part: dict[str, Any]) -> bool:
    return all(whole.get(name) == value for name, value in part.items())


def _require_fit(name: str, demos: list[Demo], signatures: dict[str, Any]) -> None:
    remedy = "Apply the set to the program that it was made for."
    if name not in signatures:
        raise InputError(f"The set has demos for {name!r}, and the program's predictors are {[*signatures]}. {remedy}")
    signature = signatures[name]
    for demo in demos:
        if not (demo.keys() & signature.input_fields and demo.keys() & signature.output_fields):
            found = f"A demo for {name!r} has the fields {list(demo)}, and the signature is {signature.signature!r}."
            raise InputError(f"{found} {remedy}")
