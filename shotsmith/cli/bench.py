"""`shotsmith bench`"""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shotsmith.cli.options import OUT, MaxDemoTokens, ModelOptions, Out, Retriever, Votes, with_option_groups
from shotsmith.cli.terminal import Output
from shotsmith.errors import InputError


@with_option_groups
def command(
    task: Annotated[
        str, Argument(help="trec, sst2, sst5, subj, cola, fpb, gsm8k, aqua, tabmwp, finqa, strategyqa or smcalflow.")
    ],
    options: ModelOptions,
    methods: Annotated[
        list[str] | None,
        Option(help="Names with commas between; race@600 plans for 600 calls.  [default: zero-shot,random,race]"),
    ] = None,
    calls: Annotated[int, Option(min=1, help="The calls that each search plans for, unless its name says.")] = 600,
    k: Annotated[int, Option(min=1, help="Demos in a prompt.")] = 6,
    seeds: Annotated[int, Option(min=1, help="Runs of each method, each on its own training rows.")] = 3,
    train_size: Annotated[int, Option(min=2, help="Training rows for each seed.")] = 600,
    test_size: Annotated[int, Option(min=1, help="Test rows.")] = 300,
    data_dir: Annotated[Path | None, Option(help="Holds a folder for each task.  [default: download]")] = None,
    retriever: Retriever = None,
    select_model: Annotated[str | None, Option(help="Choose the demos on this model, and test on --model.")] = None,
    select_api_base: Annotated[str | None, Option(help="The address of --select-model.")] = None,
    manual_demos: Annotated[Path | None, Option(help="A data file of demos, for the method 'manual'.")] = None,
    votes: Votes = 1,
    max_demo_tokens: MaxDemoTokens = None,
    out: Out = OUT,
) -> None:
    """Run methods side by side on a public task, under one cap. The same command resumes a run that was cut short."""
    from shotsmith.benchmarks.methods import parse_entries
    from shotsmith.benchmarks.results import Run, Settings
    from shotsmith.benchmarks.runner import PAGE_FILE, RESULTS_FILE, Benchmark
    from shotsmith.benchmarks.tasks import get_task
    from shotsmith.cli.files import read_table
    from shotsmith.cli.models import connected, make_lm
    from shotsmith.models.local import PREFIX
    from shotsmith.oracles.progress import dollars
    from shotsmith.programs.adapter_wrapper import current_adapter
    from shotsmith.programs.retrieval import METHODS

    output, chosen = Output(options.as_json), get_task(task)
    entries = parse_entries(",".join(methods or ["zero-shot,random,race"]).replace(",", " ").split(), calls)
    if retriever not in (None, *METHODS):
        raise InputError(f"--retriever is {retriever!r}. Choose one of {', '.join(METHODS)}.")
    splits = chosen.load(data_dir)
    select_lm = None
    if select_model:
        local = select_model.startswith(PREFIX)
        address = select_api_base or (None if local else options.api_base)
        select_lm = make_lm(dataclasses.replace(options, model=select_model, api_base=address), chosen.max_tokens)
        options.adapter = options.adapter or ("plain" if local else None)

    def announce(run: Run) -> None:
        output.say(f"{run.name}, seed {run.seed}: {run.score:.1%} after {run.calls:,} calls")

    with connected(options, chosen.max_tokens) as access:
        settings = Settings(
            task=chosen.name,
            model=options.model,
            select_model=select_model,
            adapter=type(current_adapter()).__name__,
            k=k,
            train_size=min(train_size, len(splits.train)),
            test_size=min(test_size, len(splits.test)),
            retriever=retriever,
            votes=votes,
            max_demo_tokens=max_demo_tokens,
        )
        manual = read_table(manual_demos).rows if manual_demos else []
        benchmark = Benchmark(chosen, splits, settings, entries, seeds, access, out, select_lm, manual)
        if options.dry_run:
            output.estimate(benchmark.estimate())
            return
        results = benchmark.run(announce)

    output.say(f"\n{'method':<22}{'seeds':>6}{'calls':>8}{'accuracy':>10}  95% interval   spread over slices")
    for row in results.summary():
        interval = f"{row.low:.1%} to {row.high:.1%}"
        figures = f"{len(row.seeds):>6}{row.calls:>8,.0f}{row.score:>10.1%}  {interval:<15}{row.slice_deviation:.1%}"
        output.say(f"{row.name:<22}{figures}")
    output.say(f"Cost: {results.calls_sent:,} calls, {dollars(results.usd)}.")
    if not results.complete:
        output.say(f"The cap cut this short, with {len(results.missing)} runs missing. Run it again to resume.")
    output.say(f"Wrote {out / RESULTS_FILE} and {out / PAGE_FILE}.")
    output.result(results.to_dict())
