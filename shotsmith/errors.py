"""Every error that shotsmith raises. A message names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from numbers import Integral


class ShotsmithError(Exception):
    """The base of all our errors. `exit_code` is the status that the command ends with."""

    exit_code = 1


class InputError(ShotsmithError, ValueError):
    """Rows, files, settings, a program or a metric that cannot be used as given."""

    exit_code = 2


class ModelError(ShotsmithError):
    """The model cannot be loaded or reached, or it refuses our requests."""

    exit_code = 3


class StorageError(ShotsmithError):
    """The cache or a result cannot be read or written."""

    exit_code = 4


class ScoreError(ShotsmithError):
    """A result scores less than `eval` was told to require."""


class BudgetError(ShotsmithError):
    """A `with Budget(...)` block met its cap."""


@contextmanager
def storing(failure: str, remedy: str = "Free some space or choose another folder.") -> Iterator[None]:
    """Explain an `OSError` inside as a `StorageError`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"{failure}: {error.strerror or error}. {remedy}") from None


def require_extra(user: str, extra: str, *packages: str) -> None:
    for package in packages:
        if not find_spec(package):
            raise InputError(
                f"{user} needs {package}, which comes with shotsmith[{extra}]. "
                f"In the clone, run: pip install '.[{extra}]'"
            )


def require_whole(least: int, **settings: object) -> None:
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise InputError(f"{name} is {value!r}. Give a whole number of {least} or more.")


def require_whole_or_none(least: int, **settings: object) -> None:
    require_whole(least, **{name: value for name, value in settings.items() if value is not None})
