"""Time LocalLM and its peers on the same prompts, in turns, each in a process of its own.

    python scripts/local_speed.py --data-dir DATA --transformers --llama-server BIN/llama-server --gguf 360m-q8.gguf
    python scripts/local_speed.py --data-dir DATA --task gsm8k --model ibm-granite/granite-4.0-350m \
        --sets 1 --k 4 --items 32 --checkout OLDER_CLONE

LocalLM answers through DSPy. A peer gets the bare prompts and writes as many tokens as LocalLM did, or one for a label.
Loading is left out. Wall time needs an idle machine; on a busy one, set OMP_NUM_THREADS=1 and read the CPU time.
"""

import argparse
import json
import logging
import os
import random
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dspy
import psutil
import tenacity

import shotsmith
from shotsmith.benchmarks.tasks import get_task
from shotsmith.models.local import DEFAULT_MODEL

SLOT_TOKENS = 1536


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--transformers", action="store_true", help="time its continuous batching")
    parser.add_argument("--llama-server", type=Path, help="the program; needs --gguf")
    parser.add_argument("--gguf", type=Path, help="the same model as a GGUF file")
    parser.add_argument("--slots", type=int, default=8, help="llama-server's; each computes the demos for itself")
    parser.add_argument("--checkout", type=Path, action="append", default=[], help="another clone's LocalLM")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--task", default="trec")
    parser.add_argument("--sets", type=int, default=4, help="random demo sets")
    parser.add_argument("--k", type=int, default=6, help="demos in a set")
    parser.add_argument("--items", type=int, default=100, help="rows that each set is checked on")
    parser.add_argument("--max-tokens", type=int, help="by default the task's own")
    parser.add_argument("--threads", type=int, default=32, help="requests in flight")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--limit", type=float, help="seconds after which a peer is stopped, with its loading")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if bool(arguments.llama_server) != bool(arguments.gguf):
        parser.error("give --llama-server and --gguf together")
    return arguments


@contextmanager
def timed(pid: int | None = None) -> Iterator[dict[str, Any]]:
    process, result = psutil.Process(pid), {}
    wall, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
    yield result
    result |= {"wall": time.perf_counter() - wall, "cpu": sum(process.cpu_times()[:2]) - cpu}


def watch_steps(network: Any, requests: int) -> list[tuple[float, float]]:
    """The CPU time of each step that decodes for so many requests, and of its products with the weights."""
    steps, products, step = [], [], network.step

    def clocked(layer: Any) -> Any:
        def forward(inputs: Any, inner: Any = layer.forward) -> Any:
            start, outputs = time.thread_time(), inner(inputs)
            products.append((inputs.shape[-2], time.thread_time() - start))
            return outputs

        return forward

    def clocked_step(queries: Any) -> Any:
        products.clear()
        start, answers = time.thread_time(), step(queries)
        if len(answers) == requests and {rows for rows, _ in products} == {requests}:
            steps.append((time.thread_time() - start, sum(seconds for _, seconds in products)))
        return answers

    for layer in network.model.modules():
        if type(layer).__name__.endswith("Linear"):
            layer.forward = clocked(layer)
    network.step = clocked_step
    return steps


def time_local(arguments: argparse.Namespace, _: Any) -> dict[str, Any]:
    task, adapter, rng = get_task(arguments.task), shotsmith.PlainAdapter(), random.Random(arguments.seed)
    train, test = task.load(arguments.data_dir)
    (predictor,) = task.program().predictors()
    sets, rows = [rng.sample(train, arguments.k) for _ in range(arguments.sets)], rng.sample(test, arguments.items)
    lm = shotsmith.LocalLM(arguments.model, max_tokens=arguments.max_tokens or task.max_tokens)
    steps = watch_steps(lm._checkpoint.load().network, arguments.threads)

    def check(demos: list[dspy.Example], row: dspy.Example) -> tuple[str, int]:
        with dspy.context(lm=lm, adapter=adapter), dspy.track_usage() as tracker:
            is_label = getattr(predictor(demos=demos, **row.inputs()), "logprobs", None)
        tokens = 1 if is_label else tracker.get_total_tokens()[lm.model]["completion_tokens"]
        return adapter.prompt_text(predictor.signature, demos, row.inputs()), tokens

    with timed() as result, ThreadPoolExecutor(arguments.threads) as pool:
        checks = [pool.submit(check, demos, row) for demos in sets for row in rows]
    if steps:
        result["step"] = [statistics.median(column) for column in zip(*steps, strict=True)]
    return result | {"requests": [check.result() for check in checks]}


def time_transformers(arguments: argparse.Namespace, requests: list[tuple[str, int]]) -> dict[str, Any]:
    import transformers

    from shotsmith.models.hardware import best_dtype

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=best_dtype("cpu"))
    # Small pages let it share most of the demos, and few tokens a pass suit a CPU.
    batching = transformers.ContinuousBatchingConfig(
        page_size=32, num_blocks=512, max_batch_tokens=256, max_requests_per_batch=arguments.threads
    )
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    with (
        model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager,
        timed() as result,
    ):
        for prompt, tokens in requests:
            manager.add_request(tokenizer.encode(prompt), max_new_tokens=tokens)
        written = sum(len(manager.get_result().generated_tokens) for _ in requests)
    if written != sum(tokens for _, tokens in requests):
        raise SystemExit(f"transformers wrote {written} tokens, which is not what it was asked for.")
    return result


def time_llama_server(arguments: argparse.Namespace, requests: list[tuple[str, int]]) -> dict[str, Any]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def ask(request: tuple[str, int]) -> None:
        body = {"prompt": request[0], "n_predict": request[1], "temperature": 0, "ignore_eos": True}
        url, headers = f"http://127.0.0.1:{port}/completion", {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
            response.read()

    options = {
        "--model": arguments.gguf,
        "--host": "127.0.0.1",
        "--port": port,
        "--parallel": arguments.slots,
        "--ctx-size": arguments.slots * SLOT_TOKENS,
        "--threads": os.environ.get("OMP_NUM_THREADS", -1),
    }
    command = [arguments.llama_server, *(str(word) for option in options.items() for word in option)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            patience = {"stop": tenacity.stop_after_delay(120), "wait": tenacity.wait_fixed(0.5)}
            tenacity.Retrying(**patience, reraise=True)(ask, ("Hello", 1))
            with timed(server.pid) as result, ThreadPoolExecutor(arguments.slots) as pool:
                list(pool.map(ask, requests))
            return result
        finally:
            server.terminate()


CONTENDERS = {"LocalLM": time_local, "transformers": time_transformers, "llama-server": time_llama_server}


def run(contender: str, checkout: Path, requests: Any, limit: float | None) -> dict[str, Any] | None:
    command = [sys.executable, *sys.argv, "--contender", contender]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True) as child:
        try:
            output, _ = child.communicate(json.dumps(requests), limit)
        except subprocess.TimeoutExpired:
            for process in (*child.children(), child):
                process.kill()
            return None
    if child.returncode:
        raise SystemExit(f"{contender} failed.")
    return json.loads(output.splitlines()[-1])


def describe(result: dict[str, Any], ours: dict[str, Any]) -> str:
    checks, wall, cpu = len(ours["requests"]), result["wall"], result["cpu"]
    text = f"{checks / wall:.2f} checks a second, {wall:.1f} s, {cpu:.1f} CPU s"
    if result is not ours:
        text += f"; {wall / ours['wall']:.2f} times our time, {cpu / ours['cpu']:.2f} times our CPU"
    if "step" in result:
        step, weights = result["step"]
        text += f"; a decoding step {step * 1000:.0f} ms, {step / weights:.2f} times its weights' {weights * 1000:.0f}"
    return text


def main() -> None:
    arguments = read_arguments()
    if arguments.contender:
        logging.getLogger("dspy.clients.lm").setLevel(logging.ERROR)
        print(json.dumps(CONTENDERS[arguments.contender](arguments, json.load(sys.stdin))))
        return
    here = Path(__file__).resolve().parents[1]
    peers = [(f"LocalLM in {checkout}", "LocalLM", checkout) for checkout in arguments.checkout]
    wanted = {"llama-server": arguments.llama_server, "transformers": arguments.transformers}
    peers += [(name, name, here) for name in wanted if wanted[name]]
    for _ in range(arguments.repeats):
        ours = run("LocalLM", here, None, None)
        tokens = sum(tokens for _, tokens in ours["requests"])
        print(f"{len(ours['requests'])} checks, {tokens} tokens written\nLocalLM: {describe(ours, ours)}", flush=True)
        for name, contender, checkout in peers:
            result = run(contender, checkout, ours["requests"], arguments.limit)
            print(f"{name}: {describe(result, ours) if result else 'unfinished at the limit'}", flush=True)


if __name__ == "__main__":
    main()
