"""A compiled program's demos, apart from the program."""

import warnings
from typing import Any

import dspy
import pydantic

from shotsmith.errors import InputError
from shotsmith.models.encoder import Embedder
from shotsmith.programs.adapter_wrapper import current_adapter
from shotsmith.programs.demos import Demo, restored
from shotsmith.programs.retrieval import STATE_KEY, Retrieval, Retriever, retrieval_of, set_retriever
from shotsmith.programs.structure import counterparts, with_demos
from shotsmith.storage import PathLike, content_of, read_json, write_document

_KIND, _VERSION = "exemplars", 1
_ATTRIBUTE = "_shotsmith_exemplars"


class ExemplarSet(pydantic.BaseModel, frozen=True):
    """The ordered demos of each predictor, the runner-up sets, and where they came from."""

    demos: dict[str, list[Demo]]
    """By predictor name, in prompt order."""
    adapter: str | None = None
    """The class of the adapter that the demos were chosen under."""
    origin: dict[str, Any] = {}
    """The optimizer, model, settings, score and cost."""
    runners_up: list[dict[str, list[Demo]]] = []
    retrieval: dict[str, Retrieval] = {}

    @classmethod
    def from_program(cls, program: dspy.Module) -> "ExemplarSet":
        """A program's demos as they are now. If they are as compiled, the runners-up and the origin come too."""
        if not isinstance(program, dspy.Module):
            raise InputError(f"{program!r} is not a DSPy module. Give the program that compile returned.")
        predictors = dict(program.named_predictors())
        demos = {name: [dict(demo.items()) for demo in predictor.demos] for name, predictor in predictors.items()}
        retrieval = {name: spec for name, predictor in predictors.items() if (spec := retrieval_of(predictor))}
        known = vars(program).get(_ATTRIBUTE)
        if known and known.retrieval == retrieval and all(demos.get(name) == own for name, own in known.demos.items()):
            return known.model_copy(update={"demos": demos})
        return cls(demos=demos, retrieval=retrieval)

    def apply(
        self, program: dspy.Module, *, embedder: Embedder | None = None, cache_dir: PathLike | None = None
    ) -> dspy.Module:
        """A copy of `program` with these demos. `embedder` and `cache_dir` serve a set that retrieves."""
        fitted = self.renamed_for(program)
        if embedder is not None:
            retrieval = {name: s.model_copy(update={"embedder": embedder}) for name, s in fitted.retrieval.items()}
            fitted = fitted.model_copy(update={"retrieval": retrieval})
        if self.adapter not in (None, adapter := type(current_adapter()).__name__):
            warnings.warn(
                f"These demos were chosen under {self.adapter}, and {adapter} is configured. They may help less. "
                f"Call dspy.configure(adapter={self.adapter}()), or compile again.",
                stacklevel=2,
            )
        applied = with_demos(program, {name: list(map(dspy.Example, demos)) for name, demos in fitted.demos.items()})
        for name, predictor in applied.named_predictors():
            if name in fitted.demos:
                spec = fitted.retrieval.get(name)
                set_retriever(predictor, Retriever(spec, cache_dir) if spec else None)
        setattr(applied, _ATTRIBUTE, fitted)
        return applied

    def renamed_for(self, program: dspy.Module) -> "ExemplarSet":
        """This set under the program's predictor names and in its types, once it is sure to fit."""
        if not isinstance(program, dspy.Module):
            raise InputError(f"{program!r} is not a DSPy module. Give an instance of the program that the set is for.")
        predictors, names = dict(program.named_predictors()), counterparts(list(self.demos), program)

        def renamed(by_predictor: dict[str, Any]) -> dict[str, Any]:
            return {names.get(name, name): value for name, value in by_predictor.items()}

        fitted = self.model_copy(
            update={
                "demos": renamed(self.demos),
                "runners_up": list(map(renamed, self.runners_up)),
                "retrieval": renamed(self.retrieval),
            }
        )
        for name, demos in fitted.demos.items():
            if name not in predictors:
                raise InputError(
                    f"The set has demos for {name!r}, and the program's predictors are {list(predictors)}. "
                    "Apply it to the program that it was made for."
                )
            signature = predictors[name].signature
            for demo in demos:
                if not (demo.keys() & signature.input_fields and demo.keys() & signature.output_fields):
                    raise InputError(
                        f"A demo for {name!r} has the fields {list(demo)}, and the signature is "
                        f"{signature.signature!r}. Apply the set to the program that it was made for."
                    )
        return fitted._restored({name: predictor.signature for name, predictor in predictors.items()})

    def _restored(self, signatures: dict[str, type[dspy.Signature]]) -> "ExemplarSet":
        def typed(name: str, demos: list[Demo]) -> list[Demo]:
            return [restored(demo, signatures[name]) for demo in demos] if name in signatures else demos

        best, *runners_up = (
            {name: typed(name, demos) for name, demos in each.items()} for each in (self.demos, *self.runners_up)
        )
        retrieval = {name: s.model_copy(update={"pool": typed(name, s.pool)}) for name, s in self.retrieval.items()}
        return self.model_copy(update={"demos": best, "runners_up": runners_up, "retrieval": retrieval})

    def save(self, path: PathLike) -> None:
        write_document(path, _KIND, _VERSION, self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: PathLike) -> "ExemplarSet":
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
            )
        except (pydantic.ValidationError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, so restore it or compile again: {error}") from None

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> "ExemplarSet":
        return self  # frozen, and it may hold a large pool
