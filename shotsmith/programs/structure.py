"""Looking into a user's program, and copying it cheaply."""

import asyncio
import copy
import inspect
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from types import MethodType, ModuleType, NoneType
from typing import Any

import dspy

from shotsmith._dspy import COMPILED
from shotsmith.programs.marking_predict import MarkingPredict

DemosByPredictor = Mapping[str, Sequence[Any]]

_PLAIN = {str, int, float, bool, NoneType}
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
# A method or a tool may be bound to one of the program's modules, and must then be bound to its copy.
_STRUCTURE = (*_CONTAINERS, dspy.Module, dspy.Example, dspy.Tool, MethodType, partial)


def modules_of(program: dspy.Module) -> list[dspy.Module]:
    """The program and every module in it. DSPy's own walk also reads each one's history, of up to 10,000 calls."""
    return [part for _, part in _walk(program)[0] if isinstance(part, dspy.Module)]


def clone(program: dspy.Module) -> dspy.Module:
    """A copy whose modules and containers are new, but which shares LMs, indexes, clients and locks, at any depth."""
    return copy.deepcopy(program, _walk(program)[1])


def unlisted_predictors(program: dspy.Module) -> list[str]:
    """A sentence or two on the predictors that DSPy's `named_predictors()` leaves out, with the cause and remedy."""
    parts, listed = _walk(program)[0], set(map(id, program.predictors()))
    paths = [path for path, part in parts if isinstance(part, dspy.Predict) and id(part) not in listed]
    paths += [
        f"{type(module).__name__}.{name}"
        for module in modules_of(program)
        for name, value in vars(type(module)).items()
        if isinstance(value, dspy.Module) and name not in vars(module)
    ]
    frozen = tuple(f"{path}." for path, part in parts[1:] if isinstance(part, dspy.Module) and vars(part).get(COMPILED))
    inside = [path for path in paths if path.startswith(frozen)]
    nested = [path for path in paths if path not in inside]
    causes = {
        "it is inside a part marked as compiled. Set that part's _compiled to False": inside,
        "it is nested where DSPy does not look. Set it in __init__, alone or in a flat list or dict": nested,
    }
    return [
        f"No demos for {', '.join(path.removeprefix('.') for path in own)}: {cause}."
        for cause, own in causes.items()
        if own
    ]


def _walk(program: dspy.Module) -> tuple[list[tuple[str, Any]], dict[int, Any]]:
    """The modules and whatever may lead to one, with their paths, and all else that they hold, by its id."""
    structure: list[tuple[str, Any]] = [("", program)]
    seen, leaves = {id(program)}, {}
    for path, holder in structure:
        for step, key, part in _parts(holder):
            if type(part) in _PLAIN or id(part) in seen:
                continue
            seen.add(id(part))
            if isinstance(part, _STRUCTURE) or _holds_a_new_module(part, seen):
                structure.append((path + step.format(key), part))
            else:
                leaves[id(part)] = part
    return structure, leaves


def _parts(holder: Any) -> Iterator[tuple[str, Any, Any]]:
    """What an object holds: how each step is written, its name or index, and the part."""
    if isinstance(holder, MethodType):
        yield ".{}", "__self__", holder.__self__
        return
    if isinstance(holder, partial):
        yield from ((".{}", name, getattr(holder, name)) for name in ("func", "args", "keywords"))
    elif isinstance(holder, dict):
        yield from (("[{!r}]", key, part) for key, value in holder.items() for part in (value, key))
    elif isinstance(holder, _CONTAINERS):
        yield from (("[{}]", index, item) for index, item in enumerate(holder))
    for name, value in _attributes(holder).items():
        if not (name == "history" and isinstance(holder, dspy.Module)):
            yield ".{}", name, value


def _holds_a_new_module(holder: Any, seen: set[int]) -> bool:
    """For an object of the user's own. Only the start of each container is read, since it may be a large index."""
    values = list(_attributes(holder).values())
    for each in [value for value in values if isinstance(value, _CONTAINERS)]:
        values += islice(each.values() if isinstance(each, dict) else each, 10)  # in one step: other threads use it
    return any(isinstance(value, dspy.Module) and id(value) not in seen for value in values)


def _attributes(holder: Any) -> dict[str, Any]:
    return {} if isinstance(holder, type | ModuleType) else getattr(holder, "__dict__", {})


def with_demos(program: dspy.Module, demos: DemosByPredictor) -> dspy.Module:
    """A copy in which the named predictors hold these demos."""
    changed = clone(program)
    for name, predictor in changed.named_predictors():
        if name in demos:
            predictor.demos = list(demos[name])
    return changed


def with_lm(program: dspy.Module, lm: dspy.BaseLM | None) -> dspy.Module:
    """A copy in which every predictor calls `lm`, or with None whichever model is configured."""
    changed = clone(program)
    for predictor in all_predictors(changed):
        predictor.lm = lm
    return changed


def all_predictors(program: dspy.Module) -> list[dspy.Predict]:
    """Every predictor that can be called, even those inside compiled parts, which DSPy does not list."""
    return [module for module in modules_of(program) if isinstance(module, dspy.Predict)]


def counterparts(names: Sequence[str], program: dspy.Module) -> dict[str, str]:
    """The program's name for each of another's predictors: by order if they are as many but named otherwise."""
    own = [name for name, _ in program.named_predictors()]
    by_order = len(names) == len(own) and not set(names) & set(own)
    return dict(zip(names, own if by_order else names, strict=True))


def bare_predictor(program: dspy.Module) -> dspy.Predict | None:
    """The predictor, if the program is nothing but a `Predict` or a `ChainOfThought`, under any plan."""
    if "forward" in vars(program):  # DSPy's KNNFewShot replaces it
        return None
    if type(program) is dspy.ChainOfThought:
        program = program.predict
    return program if getattr(program, "plain_class", type(program)) is dspy.Predict else None


def sole_predictor(program: dspy.Module) -> dspy.Predict | None:
    """The bare predictor, if its prompt and its answer are plain DSPy's."""
    predictor = bare_predictor(program)
    return predictor if type(predictor) in (dspy.Predict, MarkingPredict) else None


def answer_fields(signature: type[dspy.Signature]) -> list[str]:
    """The output fields that are not the model's working."""
    fields = signature.output_fields
    answers = [name for name in fields if name != "reasoning" and fields[name].annotation is not dspy.Reasoning]
    return answers or list(fields)


def answers_of(program: dspy.Module) -> list[str]:
    return list(dict.fromkeys(name for each in program.predictors() for name in answer_fields(each.signature)))


def field_types(program: dspy.Module) -> dict[str, Any]:
    return {name: field.annotation for each in program.predictors() for name, field in each.signature.fields.items()}


def has_method(program: dspy.Module, name: str) -> bool:
    return inspect.getattr_static(program, name, None) is not None  # hasattr(program, "forward") makes DSPy warn


def run_program(program: dspy.Module, /, *args: Any, **inputs: Any) -> Any:
    """Call a program from a thread with no event loop, even one that has only `aforward`."""
    if has_method(program, "forward"):
        return program(*args, **inputs)
    return asyncio.run(program.acall(*args, **inputs))
