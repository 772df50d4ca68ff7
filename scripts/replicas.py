"""Run deploy/litellm.yaml: with a real replica killed half-way, and for throughput from scripted replicas."""

import argparse
import contextlib
import itertools
import os
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import dspy

from shotsmith import Budget, PlainAdapter, Race, compare

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))

import scripted  # noqa: E402
from servers import real  # noqa: E402

ENTRIES = 4  # in the configuration's model_list
FAILOVER_CHECKS, FAILOVER_CAP = 160, 200
ROWS_A_REPLICA, SLOTS = 32, 2
LATENCY = 4.0  # seconds: so long that the replicas are the limit, even where the CPU is busy
LEAST_SPEED_UP = 3.5


@contextlib.contextmanager
def proxy(litellm: Path, urls: Sequence[str], folder: Path, **settings: Any) -> Iterator[dspy.LM]:
    """The model behind the shipped configuration. Fewer replicas than entries take the entries in turn."""
    key = f"sk-{secrets.token_hex(24)}"
    env = {
        **os.environ,
        **{f"REPLICA_{number}": url for number, url in zip(range(1, ENTRIES + 1), itertools.cycle(urls))},
        "REPLICA_MODEL": "hosted_vllm/model",
        "LITELLM_MASTER_KEY": key,
    }
    command = [litellm, "--config", ROOT / "deploy/litellm.yaml"]
    with real.Process(command, folder / "proxy.log", health="/health/liveliness", env=env) as server:
        yield dspy.LM("openai/replicas", api_base=server.url, api_key=key, model_type="chat", **settings)


def failover(litellm: Path, llama_server: Path, gguf: Path, folder: Path) -> bool:
    budget = Budget(calls=FAILOVER_CAP)
    with (
        real.LlamaServer(llama_server, gguf, folder / "doomed.log") as doomed,
        real.LlamaServer(llama_server, gguf, folder / "survivor.log") as survivor,
        proxy(litellm, [doomed.url, survivor.url], folder, logprobs=True, **real.ONE_LABEL) as lm,
    ):

        def metric(example: dspy.Example, prediction: dspy.Prediction) -> bool:
            if budget.spent.calls >= FAILOVER_CHECKS // 2:
                doomed.kill()
            return scripted.exact(example, prediction)

        optimizer = Race(
            metric, k=2, checks=FAILOVER_CHECKS, lm=lm, budget=budget, cache_dir=folder, num_threads=8, progress=False
        )
        first = optimizer.compile(dspy.Predict(real.Review), real.reviews())
        killed, taken = doomed.process.poll() is not None, doomed.count + survivor.count
        again = optimizer.compile(dspy.Predict(real.Review), real.reviews())
        report = first.report
        print(f"Two llama-server processes, one killed after {FAILOVER_CHECKS // 2} calls:")
        print(f"  {report.checks} checks in {report.seconds:.0f} s: {report.calls} calls, {report.failed} failed")
        print(f"  the killed server took {doomed.count} requests, and the other {survivor.count}")
        return holds(
            {
                "one server was killed, and the run completed": killed and not report.cut_short,
                f"the cap of {FAILOVER_CAP} calls held, at the servers too": taken <= report.calls <= FAILOVER_CAP,
                "a rerun sent nothing": again.report.calls == 0 and doomed.count + survivor.count == taken,
                "a rerun chose the same demos": again.demos == first.demos,
            }
        )


def scripted_replica() -> scripted.Server:
    """Works on `SLOTS` requests at a time and queues the rest."""
    slots = threading.Semaphore(SLOTS)

    def reply(prompt: str) -> str:
        with slots:
            time.sleep(LATENCY)
        return scripted.learner(prompt)

    return scripted.Server(reply)


def calls_a_second(litellm: Path, replicas: int, repeats: int, folder: Path) -> list[float]:
    """The rate of one batch of checks, on an empty cache, in each repeat."""
    rates = []
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(scripted_replica()) for _ in range(replicas)]
        lm = stack.enter_context(proxy(litellm, [server.url for server in servers], folder, cache=False))
        lm("item 0")  # both sides load code on their first request
        for repeat in range(repeats):
            rows = scripted.make_rows(ROWS_A_REPLICA * replicas)
            program, cache = dspy.Predict(scripted.Colour), folder / f"cache-{replicas}-{repeat}"
            result = compare({"program": program}, rows, scripted.exact, lm=lm, cache_dir=cache, progress=False)
            rates.append((result.calls - result.failed) / result.seconds)
            print(f"  {replicas} of them: {result.calls} calls, {rates[-1]:.3f} a second", flush=True)
    return rates


def throughput(litellm: Path, repeats: int, folder: Path) -> bool:
    print(f"Scripted replicas that each serve {SLOTS / LATENCY:g} requests a second:")
    four, one = (calls_a_second(litellm, replicas, repeats, folder) for replicas in (4, 1))
    gains = [fast / slow for fast, slow in zip(four, one, strict=True)]
    print(f"  four against one: {', '.join(f'{gain:.2f}' for gain in gains)} times")
    return holds({f"at least {LEAST_SPEED_UP} times in every repeat": min(gains) >= LEAST_SPEED_UP})


def holds(claims: dict[str, bool]) -> bool:
    for claim, true in claims.items():
        print(f"  {claim}: {'yes' if true else 'NO'}", flush=True)
    return all(claims.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("litellm", type=Path, help="the executable of litellm[proxy]")
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--only", choices=["failover", "throughput"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    held = True
    with tempfile.TemporaryDirectory() as folder, dspy.context(adapter=PlainAdapter()):
        if options.only != "throughput":
            held &= failover(options.litellm, options.llama_server, options.gguf, Path(folder))
        if options.only != "failover":
            held &= throughput(options.litellm, options.repeats, Path(folder))
    sys.exit(0 if held else 1)


if __name__ == "__main__":
    main()
