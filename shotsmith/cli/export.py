"""`shotsmith export`"""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from shotsmith.cli.options import OUT, Program
from shotsmith.cli.terminal import say


def command(
    exemplars: Annotated[Path, Argument(help="An exemplars.json, or the folder that holds it.")] = OUT,
    format: Annotated[
        Literal["openai", "anthropic", "text"], Option(help="A Chat Completions request, a Messages request, or text.")
    ] = "openai",
    model: Annotated[str | None, Option(help="The model that the request names.  [default: the tested one]")] = None,
    program: Program = None,
    predictor: Annotated[str | None, Option(help="Which one's prompt, if the program has several.")] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the request, the reply's form and the score together.")
    ] = False,
) -> None:
    """Print the prompt that was tested, with a slot for each input. How to read the reply goes to standard error."""
    from shotsmith.cli.exported import export
    from shotsmith.cli.user_code import import_program

    own = import_program(program) if program else None
    prompt = export(exemplars, format, program=own, predictor=predictor, model=model)
    if as_json or format != "text":
        print(json.dumps(prompt.to_dict() if as_json else prompt.template, indent=2), flush=True)
    elif sys.stdout.isatty():
        say(prompt.template)
    else:  # byte for byte, since even a closing line break would change the prompt
        sys.stdout.buffer.write(prompt.template.encode())
        sys.stdout.flush()
    say(f"\n{prompt}", aside=True)
