"""The options that several commands share, declared once as dataclasses."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from shotsmith.cli.terminal import Output

LOCAL_MODEL = "local/HuggingFaceTB/SmolLM2-360M-Instruct"
OUT = Path("shotsmith-out")

File = Annotated[Path, typer.Argument(help="Labelled rows: CSV, TSV, JSON, JSON Lines, Parquet or xlsx.")]
Out = Annotated[Path, Option(help="The folder for the results.")]
Exemplars = Annotated[Path, Option(help="An exemplars.json, or the folder that holds it.")]
Program = Annotated[str | None, Option(metavar="MODULE:NAME", help="Your own DSPy program.")]
Encoding = Annotated[str | None, Option(help="The file's text encoding, if it is misread.")]
Seed = Annotated[int, Option(min=0, help="Decides the split and the search.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object; other text goes to standard error.")]
CacheDir = Annotated[Path | None, Option(help="Where replies are kept.  [default: ~/.cache/shotsmith]")]
Retriever = Annotated[
    str | None, Option(help="Pick demos for each query: similar, diverse, random, entropy or inter_prompt.")
]
MaxDemoTokens = Annotated[int | None, Option(min=1, help="A bound on the demos of one prompt together.")]
Rounds = Annotated[int, Option(min=1, help="Times that FEEDER reshuffles the kept rows and mines them again.")]
Votes = Annotated[int, Option(min=1, help="Answer by a majority of this many samples.")]
TestSize = Annotated[int | None, Option(min=0, help="Rows held out for the test.  [default: a third, at most 300]")]


@dataclass
class ModelOptions:
    model: Annotated[str, Option(help="A DSPy or LiteLLM model name, or local/<Hugging Face id or folder>.")] = (
        LOCAL_MODEL
    )
    api_base: Annotated[
        str | None, Option(help="The address of a Chat Completions server. A leading openai/ in --model is not sent.")
    ] = None
    engine: Annotated[str, Option(help="DSPy's client: auto, lm15 or litellm.")] = "auto"
    adapter: Annotated[str | None, Option(help="plain, xml, chat or json.  [default: plain for local/, else xml]")] = (
        None
    )
    chat_template: Annotated[
        bool, Option("--chat-template", help="Put plain prompts in a local/ model's chat template.")
    ] = False
    temperature: Annotated[float | None, Option(min=0, help="[default: 0, or a reasoning model's own]")] = None
    max_tokens: Annotated[int | None, Option(min=1, help="The longest reply.")] = None
    reasoning_effort: Annotated[
        Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None,
        Option(metavar="LEVEL", help="How long the model thinks: none, minimal, low, medium, high, xhigh or max."),
    ] = None
    timeout: Annotated[float | None, Option(min=0.01, help="Seconds to wait for one reply.  [default: 120]")] = None
    max_calls: Annotated[int | None, Option(min=0, help="A cap on requests, for the whole command.")] = None
    max_usd: Annotated[float | None, Option(min=0, help="A cap on dollars, for the whole command.")] = None
    max_seconds: Annotated[float | None, Option(min=0, help="A cap on the time spent on requests.")] = None
    price: Annotated[str | None, Option(metavar="IN,OUT", help="Dollars a million input and output tokens.")] = None
    threads: Annotated[int | None, Option(min=1, help="Requests in flight.  [default: 32, or 64 for local/]")] = None
    patience: Annotated[float, Option(min=0, help="Seconds of failures after which the run gives up.")] = 60.0
    batch: Annotated[
        bool, Option("--batch", help="Use OpenAI's or Anthropic's batch API: half the price, and waits of hours.")
    ] = False
    flex: Annotated[bool, Option("--flex", help="Use OpenAI's flex tier: half the price, and slower replies.")] = False
    cache_dir: CacheDir = None
    dry_run: Annotated[bool, Option("--dry-run", help="Print the estimate and send nothing.")] = False
    as_json: AsJson = False

    @property
    def output(self) -> Output:
        return Output(self.as_json)


@dataclass
class ProposerOptions:
    proposer: Annotated[
        str | None,
        Option(metavar="MODEL", help="Rewrites the instructions, or 'none'.  [default: --model, in a large search]"),
    ] = None
    proposer_api_base: Annotated[str | None, Option(help="The address of --proposer.  [default: --api-base]")] = None
    proposer_price: Annotated[str | None, Option(metavar="IN,OUT", help="As --price, for --proposer.")] = None


@dataclass
class TeacherOptions:
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="Writes what the demos lack, such as reasoning.  [default: --model]")
    ] = None
    teacher_api_base: Annotated[
        str | None, Option(help="The address of --teacher, or 'none' for its provider's.  [default: --api-base]")
    ] = None
    teacher_price: Annotated[str | None, Option(metavar="IN,OUT", help="As --price, for --teacher.")] = None


@dataclass
class TaskOptions:
    inputs: Annotated[list[str] | None, Option("--input", help="An input column; repeat it for more.")] = None
    outputs: Annotated[list[str] | None, Option("--output", help="An output column; repeat it for more.")] = None
    lists: Annotated[
        list[str] | None, Option("--list", help="An output column that holds lists, to be scored by F1.")
    ] = None
    rationale: Annotated[
        str | None, Option(metavar="COLUMN", help="The demos' reasoning, or 'none'. It implies --chain-of-thought.")
    ] = None
    instructions: Annotated[str | None, Option(help="The task's wording.")] = None
    encoding: Encoding = None
    chain_of_thought: Annotated[bool, Option("--chain-of-thought", help="Reason before answering.")] = False
    program: Program = None
    metric: Annotated[str | None, Option(metavar="MODULE:NAME", help="Your own metric, or exact.")] = None


def was_given(context: typer.Context, option: str) -> bool:
    """Whether the user typed an option, which may have its default value all the same."""
    source = context.get_parameter_source(option)
    return source is not None and source.name != "DEFAULT"


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each dataclass parameter into options for Typer, and gather them again for the command."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)}

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    flat = [p for p in parameters if p.name not in groups]
    flat += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]
    flat = [p.replace(kind=p.KEYWORD_ONLY) for p in flat]
    spread.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    spread.__annotations__ = {p.name: p.annotation for p in flat}
    return spread
