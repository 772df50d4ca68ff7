"""The benchmark tasks: each one's program, metric and rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import dspy

from shotsmith.benchmarks import loaders, scoring
from shotsmith.benchmarks.downloads import download
from shotsmith.benchmarks.splits import Splits, without_leaks
from shotsmith.errors import InputError, ShotsmithError
from shotsmith.programs import tasks as programs

__all__ = ["TASKS", "Splits", "Task", "get_task"]

_LABEL_TOKENS = 32  # a label, and the tags or JSON that an adapter asks for around it


@dataclass(frozen=True)
class Task:
    name: str
    program: Callable[[], dspy.Module]
    metric: scoring.Metric
    max_tokens: int
    credit: str
    loader: Callable[[Path], Splits]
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


def _classification(name: str, signature: type[dspy.Signature], loader: Callable[[Path], Splits], credit: str) -> Task:
    (label,) = signature.output_fields
    return Task(name, partial(dspy.Predict, signature), scoring.same_label(label), _LABEL_TOKENS, credit, loader, label)


TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        _classification("trec", programs.Trec, loaders.trec, "TREC question classification: Li and Roth, 2002"),
        _classification("sst2", programs.Sst2, loaders.sst2, "Stanford Sentiment Treebank: Socher et al., 2013"),
        _classification("sst5", programs.Sst5, loaders.sst5, "Stanford Sentiment Treebank: Socher et al., 2013"),
        _classification("subj", programs.Subj, loaders.subj, "Subjectivity data set: Pang and Lee, 2004"),
        _classification("cola", programs.Cola, loaders.cola, "CoLA: Warstadt, Singh and Bowman, 2018"),
        _classification("fpb", programs.Fpb, loaders.fpb, "Financial PhraseBank: Malo et al., 2013 (CC BY-NC-SA 3.0)"),
        _classification("clinc150", programs.Clinc150, loaders.clinc150, "CLINC150: Larson et al., 2019 (CC BY 3.0)"),
        Task(
            "gsm8k",
            partial(programs.reasoner, programs.Gsm8k),
            scoring.gsm8k,
            max_tokens=384,
            credit="GSM8K: Cobbe et al., 2021 (MIT)",
            loader=loaders.gsm8k,
        ),
        Task(
            "aqua",
            partial(programs.reasoner, programs.Aqua),
            scoring.aqua,
            max_tokens=512,
            credit="AQuA-RAT: Ling, Yogatama, Dyer and Blunsom, 2017 (Apache-2.0)",
            loader=loaders.aqua,
        ),
        Task(
            "tabmwp",
            partial(programs.reasoner, programs.TabMwp),
            scoring.tabmwp,
            max_tokens=512,
            credit="TabMWP: Lu et al., 2022 (CC BY-NC-SA 4.0)",
            loader=loaders.tabmwp,
        ),
        Task(
            "finqa",
            partial(programs.reasoner, programs.FinQa),
            scoring.finqa,
            max_tokens=256,
            credit="FinQA: Chen et al., 2021 (MIT)",
            loader=loaders.finqa,
        ),
        Task(
            "strategyqa",
            partial(programs.reasoner, programs.StrategyQa),
            scoring.yes_or_no,
            max_tokens=192,
            credit="StrategyQA: Geva et al., 2021 (MIT)",
            loader=loaders.strategyqa,
        ),
        Task(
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


def get_task(name: str) -> Task:
    if name.lower() not in TASKS:
        raise InputError(f"There is no task named {name!r}. Choose one of: {', '.join(TASKS)}.")
    return TASKS[name.lower()]
