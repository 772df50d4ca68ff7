"""A plan: everything about a program's prompts that is searched, stored and deployed."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

import dspy

from shotsmith.programs.chat_export import prompt_messages
from shotsmith.programs.content import as_text
from shotsmith.programs.demos import Demo
from shotsmith.programs.head import Head
from shotsmith.programs.headed_predict import head_of, set_head
from shotsmith.programs.labels import closed_set
from shotsmith.programs.retrieval import Retrieval, Retriever, demos_for, retrieval_of, set_retriever
from shotsmith.programs.self_consistency import SelfConsistency
from shotsmith.programs.stored import Stored
from shotsmith.programs.structure import modules_of, with_demos
from shotsmith.storage import PathLike


class FieldWording(Stored, frozen=True):
    """What a prompt says of one field of a signature."""

    prefix: str
    desc: str
    labels: list[str] | None = None

    @classmethod
    def of(cls, field: Any) -> Self:
        labels, extra = closed_set(field.annotation) or [], field.json_schema_extra
        are_words = labels and all(type(label) is str for label in labels)
        return cls(prefix=extra["prefix"], desc=extra["desc"], labels=labels if are_words else None)


class Votes(Stored, frozen=True):
    """The arguments of `SelfConsistency`."""

    n: int
    temperature: float | None = None


class Plan(Stored, frozen=True):
    """Each part is by predictor name. A predictor that `demos` does not name is left as it is."""

    demos: dict[str, list[Demo]]
    """In prompt order. Under retrieval they are what plain DSPy falls back on, unless it comes after them."""
    retrieval: dict[str, Retrieval] = {}
    heads: dict[str, Head] = {}
    instructions: dict[str, str] = {}
    field_wording: dict[str, dict[str, FieldWording]] = {}
    votes: Votes | None = None
    """For the program as a whole."""

    @classmethod
    def of(cls, program: dspy.Module, names: Collection[str] | None = None) -> Self:
        """The plan that a program follows now, in the named predictors or in all."""
        predictors = {name: each for name, each in program.named_predictors() if names is None or name in names}
        voting = isinstance(program, SelfConsistency)
        return cls(
            demos={name: [dict(demo.items()) for demo in each.demos] for name, each in predictors.items()},
            retrieval={name: spec for name, each in predictors.items() if (spec := retrieval_of(each))},
            heads={name: head for name, each in predictors.items() if (head := head_of(each))},
            instructions={name: each.signature.instructions for name, each in predictors.items()},
            field_wording={
                name: {key: FieldWording.of(field) for key, field in each.signature.fields.items()}
                for name, each in predictors.items()
            },
            votes=Votes(n=program.n, temperature=program.temperature) if voting else None,
        )

    @property
    def size(self) -> int:
        """The most demos that one predictor holds."""
        return max(map(len, self.demos.values()), default=0)

    def static(self) -> Self:
        """The part that plain DSPy loads."""
        return self.replace(retrieval={}, heads={})

    def for_model(self, model: str) -> Self:
        """Less any head that was fitted on the replies of another."""
        return self.replace(heads={name: head for name, head in self.heads.items() if head.model in (None, model)})

    def without_demos(self) -> Self:
        return self.static().replace(demos={name: [] for name in self.demos})

    def apply(self, program: dspy.Module, *, cache_dir: PathLike | None = None) -> dspy.Module:
        """A copy of `program` that follows this plan. `cache_dir` holds a retriever's embeddings."""
        applied = with_demos(program, {name: list(map(dspy.Example, demos)) for name, demos in self.demos.items()})
        for name, predictor in applied.named_predictors():
            predictor.signature = _reworded(
                predictor.signature, self.instructions.get(name), self.field_wording.get(name, {})
            )
            if name in self.demos:
                spec = self.retrieval.get(name)
                set_retriever(predictor, Retriever(spec, cache_dir) if spec else None)
                set_head(predictor, self.heads.get(name))
        return self.voting(applied)

    def voting(self, program: dspy.Module) -> dspy.Module:
        """The program under this plan's votes. One that already votes keeps its own."""
        if self.votes is None or any(isinstance(module, SelfConsistency) for module in modules_of(program)):
            return program
        return SelfConsistency(program, self.votes.n, temperature=self.votes.temperature)

    def votes_added_to(self, program: dspy.Module) -> int:
        """How many samples `voting` would draw of this program."""
        return 1 if (voting := self.voting(program)) is program else voting.n

    def messages(self, program: dspy.Module, inputs: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
        """The chat messages that each predictor would send for these inputs, if they are all that it needs."""
        return {
            name: prompt_messages(predictor.signature, demos_for(predictor, inputs), inputs, predictor.lm)
            for name, predictor in self.apply(program).named_predictors()
            if inputs.keys() >= predictor.signature.input_fields.keys()
        }

    def __hash__(self) -> int:
        """Of the parts that tell a search's plans apart. A retriever's pool is too long to read each time."""
        values = (as_text(value) for demos in self.demos.values() for demo in demos for value in demo.values())
        return hash((frozenset(values), frozenset(self.instructions.values()), frozenset(self.retrieval)))


def _reworded(signature: Any, instructions: str | None, fields: Mapping[str, FieldWording]) -> Any:
    """The same signature, if it has this wording. Labels are given only to a field that is plain text."""
    instructions = signature.instructions if instructions is None else instructions
    for name, field in signature.fields.items():
        if (wording := fields.get(name)) and wording != FieldWording.of(field):
            kind = Literal[tuple(wording.labels)] if wording.labels and field.annotation is str else None
            signature = signature.with_updated_fields(name, kind, prefix=wording.prefix, desc=wording.desc)
    # Each change dedents the instructions as a docstring. After a blank first line, their own indents stay.
    return signature if signature.instructions == instructions else signature.with_instructions(f"\n{instructions}")
