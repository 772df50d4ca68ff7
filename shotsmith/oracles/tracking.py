"""What MLflow's autolog for DSPy gets. Nothing here imports MLflow unless the user has."""

import contextlib
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import dspy

from shotsmith import __version__
from shotsmith.oracles.requests.redaction import without_secrets

_MARK = "shotsmith.version"

logger = logging.getLogger("shotsmith")


def _autolog_has(option: str) -> bool:
    """Whether `mlflow.dspy.autolog` is on, with this option."""
    if "mlflow.dspy.callback" not in sys.modules:
        return False
    from mlflow.utils.autologging_utils import autologging_is_disabled, get_autologging_config

    return not autologging_is_disabled("dspy") and bool(get_autologging_config("dspy", option))


@contextlib.contextmanager
def traced_only_with(option: str) -> Iterator[None]:
    """Inside, MLflow traces the program's runs only if autolog has this option. Other threads are traced as before."""
    callbacks = [each for each in dspy.settings.callbacks if type(each).__module__ != "mlflow.dspy.callback"]
    stays = len(callbacks) == len(dspy.settings.callbacks) or _autolog_has(option)
    with contextlib.nullcontext() if stays else dspy.context(callbacks=callbacks):
        yield


class Record:
    """One compile, as an MLflow run. A tracking server that fails never costs the user a result."""

    def __init__(self) -> None:
        self._mlflow: Any = None

    @classmethod
    @contextlib.contextmanager
    def open(cls, name: str, settings: Mapping[str, Any], *, wanted: bool) -> Iterator["Record"]:
        """It takes the user's active run, or one inside that if the run already has a compile or such settings."""
        self, status, started = cls(), "FAILED", False
        if wanted and _autolog_has("log_compiles"):
            import mlflow

            with _warning_on_failure():
                active = mlflow.active_run()
                held = active and mlflow.get_run(active.info.run_id).data
                if not held or _MARK in held.tags or held.params.keys() & settings.keys():
                    started = bool(mlflow.start_run(run_name=name, nested=bool(active)))
                mlflow.set_tag(_MARK, __version__)
                mlflow.log_params(dict(settings))
                self._mlflow = mlflow
        try:
            yield self
            status = "FINISHED"
        finally:
            if started:
                with _warning_on_failure():
                    mlflow.end_run(status)

    def log(
        self, figures: Mapping[str, float], progress: Sequence[Mapping[str, Any]], write: Callable[[Path], None]
    ) -> None:
        """`write` puts the run's files in the folder that it is given."""
        if not self._mlflow:
            return
        with _warning_on_failure(), tempfile.TemporaryDirectory() as folder:
            self._mlflow.log_metrics(dict(figures))
            for point in progress:
                self._mlflow.log_metric("leader_score", point["score"], step=point["calls"])
            write(Path(folder))
            self._mlflow.log_artifacts(folder)


@contextlib.contextmanager
def _warning_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("MLflow did not record all of this compile: %s", without_secrets(str(error), {}))
