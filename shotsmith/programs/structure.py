"""Looking into a user's program, and copying it cheaply."""

import asyncio
import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import dspy

DemosByPredictor = Mapping[str, Sequence[Any]]


def modules_of(program: dspy.Module) -> list[dspy.Module]:
    """The program and every module in it. DSPy's own walk also reads each one's history, of up to 10,000 calls."""
    queue, seen = [program], {id(program)}
    for each in queue:
        if isinstance(each, dspy.Module):
            parts = [value for name, value in vars(each).items() if name != "history"]
        else:
            parts = list(each.values() if isinstance(each, dict) else each)
        for part in parts:
            if isinstance(part, dspy.Module | list | tuple | dict) and id(part) not in seen:
                seen.add(id(part))
                queue.append(part)
    return [each for each in queue if isinstance(each, dspy.Module)]


def clone(program: dspy.Module) -> dspy.Module:
    """A copy whose modules are new, but which shares LMs, indexes, clients and other heavy attributes."""
    shared: dict[int, Any] = {}
    for module in modules_of(program):
        for value in vars(module).values():
            if not isinstance(value, dspy.Module | list | tuple | dict | set) and not hasattr(value, "__self__"):
                shared[id(value)] = value
    return copy.deepcopy(program, shared)


def with_demos(program: dspy.Module, demos: DemosByPredictor) -> dspy.Module:
    """A copy in which the named predictors hold these demos."""
    changed = clone(program)
    for name, predictor in changed.named_predictors():
        if name in demos:
            predictor.demos = list(demos[name])
    return changed


def all_predictors(program: dspy.Module) -> list[dspy.Predict]:
    """Every predictor that can be called, even those inside compiled parts, which DSPy does not list."""
    return [module for module in modules_of(program) if isinstance(module, dspy.Predict)]


def counterparts(names: Sequence[str], program: dspy.Module) -> dict[str, str]:
    """The program's name for each of another's predictors: by order if they are as many but named otherwise."""
    own = [name for name, _ in program.named_predictors()]
    by_order = len(names) == len(own) and not set(names) & set(own)
    return dict(zip(names, own if by_order else names, strict=True))


def sole_predictor(program: dspy.Module) -> dspy.Predict | None:
    """The predictor, if the program is nothing but a `Predict` or a `ChainOfThought`."""
    if type(program) is dspy.ChainOfThought:
        program = program.predict
    return program if type(program) is dspy.Predict else None


def answer_fields(signature: type[dspy.Signature]) -> list[str]:
    """The output fields that are not the model's working."""
    fields = signature.output_fields
    answers = [name for name in fields if name != "reasoning" and fields[name].annotation is not dspy.Reasoning]
    return answers or list(fields)


def has_method(program: dspy.Module, name: str) -> bool:
    return inspect.getattr_static(program, name, None) is not None  # hasattr(program, "forward") makes DSPy warn


def run_program(program: dspy.Module, /, *args: Any, **inputs: Any) -> Any:
    """Call a program from a thread with no event loop, even one that has only `aforward`."""
    if has_method(program, "forward"):
        return program(*args, **inputs)
    return asyncio.run(program.acall(*args, **inputs))
