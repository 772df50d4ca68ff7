"""The command's entry point. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import sys
from typing import Annotated

import typer

from shotsmith import __version__
from shotsmith.cli import bench, cache, compile, demo, evaluate, export, finetune, mine, predict, transfer
from shotsmith.cli.terminal import say
from shotsmith.errors import ShotsmithError

app = typer.Typer(
    help="Find the few-shot examples that make a model most accurate, for the fewest calls, within a budget.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, and keys among them
)
app.command("demo")(demo.command)
app.command("compile")(compile.command)
app.command("mine")(mine.command)
app.command("eval")(evaluate.command)
app.command("predict")(predict.command)
app.command("export")(export.command)
app.command("transfer")(transfer.command)
app.command("bench")(bench.command)
app.command("finetune")(finetune.command)
app.command("cache")(cache.command)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"shotsmith {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="shotsmith")
    except ShotsmithError as error:
        say(f"Error: {error}", aside=True)
        sys.exit(error.exit_code)
