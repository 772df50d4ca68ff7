"""The user's own program and metric, imported by the names given on the command line."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

import dspy

from shotsmith.errors import InputError


def import_program(name: str) -> dspy.Module:
    """A module, or a class, function or signature that makes one."""
    found = imported(name, "--program")
    if inspect.isclass(found) and issubclass(found, dspy.Signature):
        return dspy.Predict(found)
    if callable(found) and not isinstance(found, dspy.Module):
        try:
            found = found()
        except Exception as error:
            raise InputError(f"Calling {name} raised {type(error).__name__}: {error}. Name a program object.") from None
    if not isinstance(found, dspy.Module):
        raise InputError(f"{name} is a {type(found).__name__}. Name a DSPy module, or what makes one.")
    return found


def imported(name: str, option: str) -> Any:
    module, colon, attribute = name.rpartition(":")
    if not (colon and module and attribute):
        raise InputError(f"{option} is {name!r}. Give module:name, such as my_app:program.")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise InputError(f"Cannot load {option} {name}: {type(error).__name__}: {error}. Check the name.") from None
