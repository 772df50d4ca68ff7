"""`shotsmith demo`"""

from pathlib import Path

from shotsmith.cli import compile
from shotsmith.cli.options import (
    OUT,
    ModelOptions,
    Out,
    ProposerOptions,
    Seed,
    TaskOptions,
    TeacherOptions,
    with_option_groups,
)

SAMPLE = Path(__file__).with_name("tickets.csv")
_CHECKS = 150


@with_option_groups
def command(options: ModelOptions, seed: Seed = 0, out: Out = OUT) -> None:
    """Watch a small local model learn to route support tickets. It needs no key."""
    options.output.say("Routing a sample of made-up, model-labelled support tickets.")
    task = TaskOptions(instructions="Route each support ticket to a team.")
    checks = min(_CHECKS, max(1, (options.max_calls or 2 * _CHECKS) // 2))  # the rest of a cap is for the test
    compile.run(SAMPLE, options, task, ProposerOptions(), TeacherOptions(), checks=checks, seed=seed, out=out)
