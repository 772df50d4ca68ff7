"""The folder that a tuned model goes to: what may be replaced in it, and an unfinished job's state.

    config.json, model.safetensors, ...    the model, whole if config.json is there
    shotsmith-tuning/                      its pools and report
    .shotsmith-unfinished/                 the finished steps of a job that has more to do

Nothing else in the folder is touched.
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shotsmith.errors import InputError, StorageError, storing
from shotsmith.optimizers.feeder.pool import Pool
from shotsmith.storage import PathLike, read_document, read_json, write_document

_KIND, _VERSION = "tuning", 1
_CONFIG = "config.json"
_MODEL_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|(model(-\d+-of-\d+)?\.safetensors)(\.index\.json)?|chat_template\.jinja|merges\.txt|tokenizer\.model"
)


class ModelFolder:
    def __init__(self, path: PathLike, job: str, *, overwrite: bool) -> None:
        """`job` names everything that decides the result. Nothing is written before `claimed`."""
        self.path, self._job, self._overwrite = Path(path).expanduser().resolve(), job, overwrite
        self._work, self._records = self.path / ".shotsmith-unfinished", self.path / "shotsmith-tuning"
        self._state = self._work / "state.json"
        with self._explained():
            self._require_permission()

    @property
    def steps(self) -> list[dict[str, Any]] | None:
        """The finished steps, if this same job was begun here."""
        state = read_document(self._state, _KIND, _VERSION) if self._state.exists() else {}
        return state.get("steps") if state.get("job") == self._job else None

    def record(self, steps: list[dict[str, Any]]) -> None:
        """A step is finished once it is recorded. Files that an unrecorded step left are written again."""
        write_document(self._state, _KIND, _VERSION, {"job": self._job, "steps": steps})

    def pool_path(self, iteration: int) -> Path:
        return self._work / f"pool-{iteration}.json"

    def model_path(self, iteration: int) -> Path:
        return self._work / f"model-{iteration}"

    def discard_model(self, iteration: int) -> None:
        shutil.rmtree(self.model_path(iteration), ignore_errors=True)

    @contextmanager
    def claimed(self, *, keep_original: bool) -> Iterator[None]:
        """Begin or resume the job. `keep_original` first copies the folder's own model aside, as iteration 0."""
        with self._explained(), FileLock(self._work / "lock", blocking=False):
            self._require_permission()  # another process may have come and gone
            if self.steps is None:
                self._begin(keep_original)
            yield

    def _begin(self, keep_original: bool) -> None:
        self._state.unlink(missing_ok=True)
        for leftover in self._work.glob("model-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        if keep_original:
            self.model_path(0).mkdir()
            for file in self._model_files():
                shutil.copy2(file, self.model_path(0))
        self.record([])

    def publish(self, iteration: int, pools: Sequence[Pool]) -> None:
        """Replace the folder's model. Its config goes first and comes last, so that a mixture never loads."""
        draft = self._work / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        # Copied, so that an interrupted move can be done again; with their times, which the cache goes by.
        shutil.copytree(self.model_path(iteration), draft)
        old = [*self._model_files(), *self._records.glob("pool-[0-9]*.json"), self._records / "report.json"]
        for file in sorted(old, key=lambda file: file.name != _CONFIG):
            file.unlink(missing_ok=True)
        for file in sorted(draft.iterdir(), key=lambda file: file.name == _CONFIG):
            if file.is_dir():  # a tokenizer's further chat templates
                shutil.copytree(file, self.path / file.name, dirs_exist_ok=True)
            else:
                file.replace(self.path / file.name)
        for number, pool in enumerate(pools, 1):
            pool.save(self._records / f"pool-{number}.json")

    def close(self, report: dict[str, Any], *, finished: bool) -> None:
        write_document(self._records / "report.json", "tuning_report", 1, report)
        if finished:
            self._state.unlink()
            shutil.rmtree(self._work, ignore_errors=True)

    def _model_files(self) -> list[Path]:
        return sorted(file for file in self.path.iterdir() if _MODEL_FILE.fullmatch(file.name))

    def _require_permission(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and a model needs a folder. Choose another path.")
        is_empty = set(self.path.iterdir()) <= {self._work} and not self._state.exists()
        if is_empty or self.steps is not None:
            return
        if not self._overwrite:
            holds = "an unfinished job with other rows or settings" if self._state.exists() else "files already"
            raise InputError(f"{self.path} holds {holds}. Choose another folder, or pass --overwrite (overwrite=True).")
        if (self.path / "adapter_config.json").exists():
            raise InputError(f"{self.path} holds an adapter, which would load in the model's place. Choose another.")
        # With no config, they are ours only if a job was stopped while it moved them.
        ours = self._holds_model() if (self.path / _CONFIG).exists() else (self._work / "draft").exists()
        if not ours and (files := self._model_files()):
            raise InputError(
                f"{files[0]} is not part of a model, and a model would replace it. Move it, or choose another folder."
            )

    def _holds_model(self) -> bool:
        try:
            config = read_json(self.path / _CONFIG)
        except InputError:
            return False
        has_weights = any(file.suffix == ".safetensors" for file in self._model_files())
        return has_weights and isinstance(config, dict) and "model_type" in config

    @contextmanager
    def _explained(self) -> Iterator[None]:
        with storing(f"Cannot write in {self.path}"):
            try:
                yield
            except Timeout:
                raise StorageError(f"Another process is tuning into {self.path}. Wait, or choose another.") from None
