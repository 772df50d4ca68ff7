"""Find the few-shot examples that make a DSPy program most accurate, for the fewest calls, within a budget."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `shotsmith --help` does not wait for DSPy.
_HOMES = {
    "Budget": "oracles.requests.budget",
    "ExemplarSet": "programs.exemplars",
    "Explora": "optimizers.explora.optimizer",
    "Feeder": "optimizers.feeder.optimizer",
    "LocalLM": "models.local",
    "PlainAdapter": "programs.plain_adapter",
    "Pool": "optimizers.feeder.pool",
    "Race": "optimizers.race.optimizer",
    "SelfConsistency": "programs.self_consistency",
    "ShotsmithError": "errors",
    "compare": "optimizers.comparison",
    "finetune": "tuning.bilevel",
    "transfer": "optimizers.transfer",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shotsmith' has no attribute {name!r}")
    return getattr(import_module(f"shotsmith.{_HOMES[name]}"), name)
