"""`shotsmith bench`"""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shotsmith.cli.options import (
    OUT,
    MaxDemoTokens,
    ModelOptions,
    Out,
    ProposerOptions,
    Retriever,
    Rounds,
    TaskOptions,
    Votes,
    with_option_groups,
)
from shotsmith.errors import InputError


@with_option_groups
def command(
    task: Annotated[
        str,
        Argument(
            help="A file of labelled rows, or trec, sst2, sst5, subj, cola, fpb, clinc150, gsm8k, aqua, tabmwp, finqa, "
            "strategyqa or smcalflow."
        ),
    ],
    options: ModelOptions,
    task_options: TaskOptions,
    proposer: ProposerOptions,
    methods: Annotated[
        list[str] | None,
        Option(help="Names, with commas or spaces; race@600 plans for 600 calls.  [default: zero-shot,random,race]"),
    ] = None,
    more_methods: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    calls: Annotated[
        int | None, Option(min=1, help="The calls that each search plans for.  [default: 600, or what the cap allows]")
    ] = None,
    k: Annotated[int | None, Option(min=1, help="Demos in a prompt.  [default: 6, and Auto chooses]")] = None,
    seeds: Annotated[
        int | None, Option(min=1, help="Runs of each method, each on its own rows.  [default: 3, or 1 for a small cap]")
    ] = None,
    train_size: Annotated[int | None, Option(min=2, help="Training rows for each seed.  [default: 600]")] = None,
    test_size: Annotated[int | None, Option(min=1, help="Test rows.  [default: 300, or what the cap allows]")] = None,
    data_dir: Annotated[Path | None, Option(help="Holds a folder for each task.  [default: download]")] = None,
    retriever: Retriever = None,
    rounds: Rounds = 1,
    select_model: Annotated[str | None, Option(help="Choose the demos on this model, and test on --model.")] = None,
    select_api_base: Annotated[str | None, Option(help="The address of --select-model.  [default: --api-base]")] = None,
    select_price: Annotated[str | None, Option(metavar="IN,OUT", help="As --price, for --select-model.")] = None,
    manual_demos: Annotated[Path | None, Option(help="A data file of demos, for the method 'manual'.")] = None,
    votes: Votes = 1,
    max_demo_tokens: MaxDemoTokens = None,
    out: Out = OUT,
) -> None:
    """Run methods side by side on your file or a public task, under one cap. The same command resumes."""
    from shotsmith.benchmarks.methods import parse_methods
    from shotsmith.benchmarks.page import page_file
    from shotsmith.benchmarks.results import BenchmarkSettings, SeedResult
    from shotsmith.benchmarks.runner import RESULTS_FILE, Benchmark, earlier_results
    from shotsmith.benchmarks.sizes import DEMOS, plan_sizes
    from shotsmith.cli.bench_task import load_bench_task
    from shotsmith.cli.models import connected, proposing_model, second_model
    from shotsmith.cli.outputs import OutFolder
    from shotsmith.data.readers import read_table
    from shotsmith.models.local import PREFIX
    from shotsmith.programs.adapter_wrapper import current_adapter
    from shotsmith.programs.retrieval import METHODS

    output = options.output
    names = [*(methods or []), *(more_methods or [])] or ["zero-shot,random,race"]
    entries = parse_methods(",".join(names).replace(",", " ").split())
    if retriever not in (None, *METHODS):
        raise InputError(f"--retriever is {retriever!r}. Choose one of {', '.join(METHODS)}.")
    if (select_api_base or select_price) and not select_model:
        raise InputError("--select-api-base and --select-price describe --select-model. Name that model too.")
    OutFolder(out, (RESULTS_FILE, page_file(out)), output).protect(manual_demos, Path(task))
    manual = read_table(manual_demos).rows if manual_demos else []
    if earlier := earlier_results(out):  # its rows stay, whatever today's cap
        train_size, test_size = train_size or earlier.settings.train_size, test_size or earlier.settings.test_size
    chosen, splits, description, fingerprint = load_bench_task(task, task_options, data_dir, test_size)
    sizes = plan_sizes(
        entries,
        options.max_calls and options.max_calls // max(1, len(chosen.program().predictors())),
        k=k or DEMOS,
        votes=votes,
        rounds=rounds,
        calls=calls,
        seeds=seeds,
        train_size=train_size and min(train_size, len(splits.train)),
        test_size=test_size and min(test_size, len(splits.test)),
    )
    entries = list(dict.fromkeys(entry.planned(sizes.calls) for entry in entries))
    selects_locally = bool(select_model and select_model.startswith(PREFIX))
    if selects_locally:  # demos are chosen and tested in one format, and small models follow only this one
        options.adapter = options.adapter or "plain"

    def announce(run: SeedResult) -> None:
        plan = f" ({run.chosen})" if run.chosen else ""
        output.say(f"{run.name}, seed {run.seed}: {run.score:.1%} after {run.calls:,} calls{plan}")

    if options.batch:
        raise InputError("bench compares methods whose many rounds a batch cannot keep. Leave out --batch.")
    with connected(options, chosen.max_tokens) as access:
        select_lm = None
        if select_model and access.budget:
            address = select_api_base or (None if selects_locally else options.api_base)
            own = dataclasses.replace(
                options, model=select_model, api_base=address, price=select_price, reasoning_effort=None
            )
            own.chat_template &= selects_locally
            select_lm = second_model(own, chosen.max_tokens, access.budget, "--select-price")
        settings = BenchmarkSettings(
            task=chosen.name,
            model=options.model,
            select_model=select_model,
            adapter=type(current_adapter()).__name__,
            k=k or DEMOS,
            train_size=min(sizes.train_size, len(splits.train)),
            test_size=min(sizes.test_size, len(splits.test)),
            retriever=retriever,
            votes=votes,
            max_demo_tokens=max_demo_tokens,
            temperature=options.temperature,
            max_tokens=options.max_tokens,
            reasoning_effort=options.reasoning_effort,
            chat_template=options.chat_template or None,
            rounds=rounds if rounds > 1 else None,
            fingerprint=fingerprint,
        )
        writer = proposing_model(proposer, options, access)
        benchmark = Benchmark(
            chosen, splits, settings, entries, sizes.seeds, access, out, select_lm, manual, bool(k), writer
        )
        for line in description:
            output.say(line)
        output.say(
            f"Planned: {', '.join(map(str, entries))}, with --seeds {sizes.seeds} "
            f"--train-size {settings.train_size} --test-size {settings.test_size}."
        )
        if options.dry_run:
            estimate = benchmark.estimate()
            if estimate.within(access.budget).calls < estimate.calls:
                note = "That is more than the cap allows, so expect the run to be cut short."
                estimate = dataclasses.replace(estimate, notes=(*estimate.notes, note))
            output.estimate(estimate)
            return
        before = benchmark.results.calls_sent, len(benchmark.results.runs)
        results = benchmark.run(announce)
    if not results.complete and (results.calls_sent, len(results.runs)) == before:
        raise InputError("The cap is too small to send one request, so no run was added. Raise it.")

    output.say(results.table())
    output.say(f"Wrote {out / RESULTS_FILE} and {out / page_file(out)}.")
    output.result(results.to_dict())
