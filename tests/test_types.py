"""A user's editor and type checker see the optimizers' settings, the shared ones too."""

import os
from pathlib import Path

from mypy import api

ROOT = Path(__file__).parents[1]
USERS_FILE = """
from shotsmith import Budget, Explora, Feeder, Race

def metric(example: object, prediction: object) -> bool:
    return True

Race(metric, budget=Budget(calls=5), k=None, use_probabilities=False)
Explora(metric, seed=1, rounds=2)
Feeder(metric, retriever="similar", depth=None)
Race(metric, budgte=Budget(calls=5))  # type: ignore[call-arg]
Race(metric, budget=5)  # type: ignore[arg-type]
Race(metric, retriever="nearest")  # type: ignore[arg-type]
Explora(metric, depth=2)  # type: ignore[call-arg]
Budget(calls="5")  # type: ignore[arg-type]
"""


def test_mypy_takes_the_settings_and_refuses_misspelt_or_mistyped_ones(tmp_path, monkeypatch):
    """An ignore that is not needed is an error too."""
    (tmp_path / "app.py").write_text(USERS_FILE)
    monkeypatch.setenv("MYPYPATH", os.fspath(ROOT))
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent", "--warn-unused-ignores"]
    out, _, status = api.run([*options, "--config-file=", f"--cache-dir={os.devnull}", str(tmp_path / "app.py")])
    assert status == 0, out
