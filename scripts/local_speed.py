"""Time LocalLM through the public API, and a peer on the same prompts in the same run.

    python scripts/local_speed.py --data-dir DATA --llama-server BIN/llama-server --gguf 360m-q8.gguf
    python scripts/local_speed.py --data-dir DATA --task gsm8k --model HuggingFaceTB/SmolLM2-1.7B-Instruct \
        --sets 1 --k 4 --items 24 --generate

Loading is left out of both timings. Run it on an idle machine.
"""

import argparse
import json
import os
import random
import resource
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import dspy
import tenacity
import torch
import transformers

import shotsmith
from shotsmith.benchmarks.tasks import Task, get_task
from shotsmith.models.hardware import best_dtype
from shotsmith.models.local import DEFAULT_MODEL

SLOTS = 8
SLOT_TOKENS = 1024


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--llama-server", type=Path, help="the program; needs --gguf")
    parser.add_argument("--gguf", type=Path, help="the same model as a Q8_0 file")
    parser.add_argument("--generate", action="store_true", help="time transformers' generate on a reasoning task")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--task", default="trec")
    parser.add_argument("--sets", type=int, default=4, help="random demo sets")
    parser.add_argument("--k", type=int, default=6, help="demos in a set")
    parser.add_argument("--items", type=int, default=100, help="rows that each set is checked on")
    parser.add_argument("--threads", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if bool(arguments.llama_server) != bool(arguments.gguf):
        parser.error("give --llama-server and --gguf together")
    if arguments.llama_server and arguments.task != "trec":
        parser.error("llama-server is asked for one token, which answers only --task trec")
    return arguments


def with_demos(task: Task, demos: list[dspy.Example]) -> dspy.Module:
    program = task.program()
    program.predictors()[0].demos = demos
    return program


def time_local(
    task: Task, programs: dict[str, dspy.Module], rows: list[dspy.Example], model: str, threads: int
) -> float:
    lm = shotsmith.LocalLM(model, max_tokens=task.max_tokens)
    lm.load()
    with tempfile.TemporaryDirectory() as cache, dspy.context(adapter=shotsmith.PlainAdapter()):
        start = time.perf_counter()
        scores = shotsmith.compare(
            programs, rows, task.metric, lm=lm, cache_dir=cache, num_threads=threads, progress=False
        )
        seconds = time.perf_counter() - start
    print(scores)
    return seconds


@contextmanager
def llama_server(program: Path, gguf: Path) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", port, "--parallel", SLOTS, "--ctx-size", SLOTS * SLOT_TOKENS]
    command = [str(word) for word in (program, "--model", gguf, *options)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            url = f"http://127.0.0.1:{port}/completion"
            until_loaded = tenacity.Retrying(
                stop=tenacity.stop_after_delay(120), wait=tenacity.wait_fixed(0.5), reraise=True
            )
            until_loaded(ask, url, "Hello")
            yield url
        finally:
            server.terminate()


def ask(url: str, prompt: str) -> None:
    body = {"prompt": prompt, "n_predict": 1, "temperature": 0, "cache_prompt": True}
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=600) as response:
        response.read()


def prompts_of(program: dspy.Module, rows: list[dspy.Example]) -> list[str]:
    (predictor,) = program.predictors()
    return [shotsmith.PlainAdapter().prompt_text(predictor.signature, predictor.demos, row.inputs()) for row in rows]


@torch.inference_mode()
def time_generate(task: Task, programs: dict[str, dspy.Module], rows: list[dspy.Example], name: str) -> float:
    """One batch a set, on copies of its prefix's cache. It stops after the rationale, which favours it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=best_dtype("cpu"))
    start = time.perf_counter()
    for program in programs.values():
        prompts = tokenizer(prompts_of(program, rows)).input_ids
        prefix = torch.tensor([os.path.commonprefix(prompts)])  # noqa: RUF071 (tokens, not paths)
        cache = model(prefix, logits_to_keep=1).cache
        cache.batch_repeat_interleave(len(rows))
        own = tokenizer.pad({"input_ids": [each[prefix.shape[1] :] for each in prompts]}, return_tensors="pt")
        shared = prefix.expand(len(rows), -1)
        model.generate(
            torch.cat([shared, own.input_ids], 1),
            attention_mask=torch.cat([torch.ones_like(shared), own.attention_mask], 1),
            cache=cache,
            do_sample=False,
            max_new_tokens=task.max_tokens,
            stop_strings=["\nAnswer:", "\nQuestion:"],
            tokenizer=tokenizer,
        )
    return time.perf_counter() - start


def time_server(url: str, programs: dict[str, dspy.Module], rows: list[dspy.Example]) -> float:
    prompts = [prompt for program in programs.values() for prompt in prompts_of(program, rows)]
    start = time.perf_counter()
    with ThreadPoolExecutor(SLOTS) as pool:
        list(pool.map(lambda prompt: ask(url, prompt), prompts))
    return time.perf_counter() - start


def main() -> None:
    arguments = read_arguments()
    task = get_task(arguments.task)
    train, test = task.load(arguments.data_dir)
    rng = random.Random(arguments.seed)
    programs = {f"set {n + 1}": with_demos(task, rng.sample(train, arguments.k)) for n in range(arguments.sets)}
    rows = rng.sample(test, arguments.items)
    checks = len(programs) * len(rows)

    seconds = time_local(task, programs, rows, arguments.model, arguments.threads)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"LocalLM: {checks} checks, {checks / seconds:.2f} a second, {seconds / checks:.3f} s each")
    print(f"Peak memory: {peak_bytes / 1e9:.2f} GB")
    peers = {}
    if arguments.llama_server:
        with llama_server(arguments.llama_server, arguments.gguf) as url:
            peers["llama-server"] = time_server(url, programs, rows)
    if arguments.generate:
        peers["generate"] = time_generate(task, programs, rows, arguments.model)
    for name, theirs in peers.items():
        print(f"{name}: {checks / theirs:.2f} a second, {theirs / checks:.3f} s each")
        print(f"LocalLM is {theirs / seconds:.1f} times as fast")


if __name__ == "__main__":
    main()
