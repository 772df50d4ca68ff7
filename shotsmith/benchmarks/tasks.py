"""The benchmark tasks: each one's program, metric and rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dspy

from shotsmith.benchmarks import loaders, scoring
from shotsmith.benchmarks.downloads import download
from shotsmith.benchmarks.splits import Splits, without_leaks
from shotsmith.errors import InputError, ShotsmithError
from shotsmith.programs import tasks as programs

Loader = Callable[[Path], Splits]

_LABEL_TOKENS = 32  # a label, and the tags or JSON that an adapter asks for around it


@dataclass(frozen=True)
class Task:
    name: str
    program: Callable[[], dspy.Module]
    metric: Callable[..., Any]
    max_tokens: int | None
    credit: str


@dataclass(frozen=True)
class PublicTask(Task):
    """Its name is that of its loader, and of its folder."""

    loader: Loader
    answer_field: str = "answer"

    def load(self, data_dir: Path | None = None) -> Splits:
        """The rows in `data_dir/<name>`, in file order. With no `data_dir`, the files are downloaded once."""
        folder = download(self.name) if data_dir is None else Path(data_dir) / self.name
        remedy = f"Put the {self.name} files there as published, or leave out --data-dir to download them."
        try:
            splits = without_leaks(self.loader(folder), self.answer_field)
        except ShotsmithError:
            raise
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. {remedy}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"The files in {folder} are not in their publishers' format ({error!r}). {remedy}"
            ) from None
        if not splits.train or not splits.test:
            raise InputError(f"The files in {folder} leave no rows to train on or none to test on. {remedy}")
        return splits


def _classification(signature: type[dspy.Signature], loader: Loader, credit: str) -> PublicTask:
    (label,) = signature.output_fields
    program, metric = partial(dspy.Predict, signature), scoring.same_label(label)
    return PublicTask(loader.__name__, program, metric, _LABEL_TOKENS, credit, loader, label)


def _reasoning(
    signature: Any, loader: Loader, metric: scoring.Metric, credit: str, max_tokens: int = 512
) -> PublicTask:
    """A chain of thought whose rationale is plain text, which reaches reasoning models in the demos too."""
    program = partial(dspy.ChainOfThought, signature, rationale_field_type=str)
    return PublicTask(loader.__name__, program, metric, max_tokens, credit, loader)


TASKS: dict[str, PublicTask] = {
    task.name: task
    for task in (
        _classification(programs.Trec, loaders.trec, "TREC question classification: Li and Roth, 2002"),
        _classification(programs.Sst2, loaders.sst2, "Stanford Sentiment Treebank: Socher et al., 2013"),
        _classification(programs.Sst5, loaders.sst5, "Stanford Sentiment Treebank: Socher et al., 2013"),
        _classification(programs.Subj, loaders.subj, "Subjectivity data set: Pang and Lee, 2004"),
        _classification(programs.Cola, loaders.cola, "CoLA: Warstadt, Singh and Bowman, 2018"),
        _classification(programs.Fpb, loaders.fpb, "Financial PhraseBank: Malo et al., 2013 (CC BY-NC-SA 3.0)"),
        _classification(programs.Clinc150, loaders.clinc150, "CLINC150: Larson et al., 2019 (CC BY 3.0)"),
        _reasoning(programs.Gsm8k, loaders.gsm8k, scoring.gsm8k, "GSM8K: Cobbe et al., 2021 (MIT)", max_tokens=384),
        _reasoning(
            programs.Aqua, loaders.aqua, scoring.aqua, "AQuA-RAT: Ling, Yogatama, Dyer and Blunsom, 2017 (Apache-2.0)"
        ),
        _reasoning(programs.TabMwp, loaders.tabmwp, scoring.tabmwp, "TabMWP: Lu et al., 2022 (CC BY-NC-SA 4.0)"),
        _reasoning(programs.FinQa, loaders.finqa, scoring.finqa, "FinQA: Chen et al., 2021 (MIT)", max_tokens=256),
        _reasoning(
            programs.StrategyQa,
            loaders.strategyqa,
            scoring.yes_or_no,
            "StrategyQA: Geva et al., 2021 (MIT)",
            max_tokens=192,
        ),
        PublicTask(
            "smcalflow",
            partial(dspy.Predict, programs.SmCalFlow),
            scoring.smcalflow,
            max_tokens=384,
            credit="SMCalFlow 2.0: Semantic Machines, 2020; Platanios et al., 2021 (CC BY-SA 4.0)",
            loader=loaders.smcalflow,
            answer_field="lispress",
        ),
    )
}


def get_task(name: str) -> PublicTask:
    if name.lower() not in TASKS:
        raise InputError(f"There is no task named {name!r}. Choose one of: {', '.join(TASKS)}, or a data file.")
    return TASKS[name.lower()]
