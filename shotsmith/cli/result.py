"""A folder that `compile` or `transfer` wrote, as a program again."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import dspy

from shotsmith.cli.spec import TaskSpec, model_named_by, model_of
from shotsmith.errors import InputError
from shotsmith.models.encoder import Embedder
from shotsmith.models.local import PREFIX, LocalLM
from shotsmith.programs.adapters import ADAPTERS, adapter_name
from shotsmith.programs.as_tested import ModelSettings, keep_as_tested
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.storage import PathLike

if TYPE_CHECKING:
    from shotsmith.cli.options import ModelOptions

EXEMPLARS_FILE = "exemplars.json"


def load(
    path: PathLike,
    program: dspy.Module | None = None,
    *,
    embedder: Embedder | None = None,
    cache_dir: PathLike | None = None,
) -> dspy.Module:
    """The command's result as a program, with the signature, labels, adapter and plan that were tested.

    It calls the configured LM, with the tested temperature and limits where that LM sets none. If no LM is configured
    and the result was made on a `local/` model, it runs that model.

    Args:
        path: The command's `--out` folder, or the `exemplars.json` in it.
        program: Your own program, for a result made with `--program` or saved from Python.
        embedder: The function that embedded the inputs, if it was one of yours.
        cache_dir: Holds a retriever's embeddings.
    """
    result = SavedResult.read(path)
    settings, local = result.settings, None
    if result.model.startswith(PREFIX):
        with contextlib.suppress(InputError):  # it may be served elsewhere, by someone who has not installed torch
            local = LocalLM(result.model, chat_template=bool(settings and settings.chat_template))
    applied = result.apply(program, embedder=embedder, cache_dir=cache_dir)
    return keep_as_tested(applied, result.adapter, settings, local)


def exemplars_path(path: Path) -> Path:
    return path / EXEMPLARS_FILE if path.is_dir() else path


@dataclass(frozen=True)
class SavedResult:
    path: Path
    """Of its exemplars file."""
    plan: ExemplarSet
    spec: TaskSpec

    @classmethod
    def read(cls, path: PathLike) -> Self:
        file = exemplars_path(Path(path))
        plan = ExemplarSet.load(file)
        return cls(file, plan, TaskSpec.of_result(plan))

    @property
    def model(self) -> str:
        return model_of(self.plan.origin)

    @property
    def adapter(self) -> dspy.Adapter | None:
        """None for one of the user's own, which a file cannot bring back."""
        name = adapter_name(self.plan.adapter)
        return ADAPTERS[name]() if name else None

    @property
    def settings(self) -> ModelSettings | None:
        """None for a set saved from Python. Release 0.1 recorded none, and its command's temperature was 0."""
        return self.spec.lm or (ModelSettings() if "task" in self.plan.origin else None)

    def static(self) -> Self:
        return replace(self, plan=self.plan.static())

    def apply(
        self, program: dspy.Module | None, *, embedder: Embedder | None = None, cache_dir: PathLike | None = None
    ) -> dspy.Module:
        """The plan on `program`, or on the one that the columns made. The caller sees to the adapter."""
        if program is None and (self.spec.program or not self.spec.outputs):
            # A file must never decide what code is imported.
            raise InputError(
                f"{self.path} is for a program of your own. Name it with --program "
                f"{self.spec.program or 'MODULE:NAME'}, or in Python pass it as program=."
            )
        program = self.spec.build() if program is None else program
        with dspy.context(adapter=self.adapter or dspy.settings.adapter):
            return self.plan.apply(program, embedder=embedder, cache_dir=cache_dir)

    def complete(self, options: "ModelOptions", *, model_given: bool) -> None:
        """Set each option that the user left open to what was tested."""
        if not model_given:
            options.model = model_named_by(self.plan.origin)
        options.adapter = options.adapter or adapter_name(self.plan.adapter)
        if tested := self.settings_on(options.model):
            options.chat_template |= tested.chat_template
            vars(options).update(
                {name: value for name, value in tested.generation.items() if vars(options)[name] is None}
            )

    def settings_on(self, model: str) -> ModelSettings | None:
        """The recorded settings, if they are for this `--model`."""
        tested = self.spec.lm
        return tested if tested and tested.model in (model, f"openai/{model}") else None
