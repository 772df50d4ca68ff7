"""Mine demos on Mistral-7B behind vLLM, then move them to a GPT model under a dollar cap.

vllm serve mistralai/Mistral-7B-Instruct-v0.3
OPENAI_API_KEY=... python examples/mistral_to_gpt.py
"""

import argparse
import os
import random
import sys
from pathlib import Path

import dspy

from shotsmith import Budget, ExemplarSet, Explora, PlainAdapter, compare, transfer
from shotsmith.benchmarks.tasks import get_task
from shotsmith.errors import ShotsmithError


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Mine demos on one model, and move them to another.")
    parser.add_argument("--task", default="gsm8k")
    parser.add_argument("--data-dir", type=Path, help="holds a folder for each task; by default they are downloaded")
    parser.add_argument("--source", default="hosted_vllm/mistralai/Mistral-7B-Instruct-v0.3")
    parser.add_argument("--source-api-base", default="http://localhost:8000/v1")
    parser.add_argument("--source-calls", type=int, default=2000, help="a cap on the mining")
    parser.add_argument("--target", default="openai/gpt-6-luna")
    parser.add_argument("--target-api-base", help="by default the provider's own")
    parser.add_argument("--target-calls", type=int, default=200, help="the checks that verify the move")
    parser.add_argument("--max-usd", type=float, default=0.50, help="a cap on all that the target is paid")
    parser.add_argument("--train-size", type=int, default=600)
    parser.add_argument("--test-size", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("shotsmith-out"))
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    task = get_task(arguments.task)
    splits = task.load(arguments.data_dir)
    rows = random.Random(0).sample(splits.train, min(arguments.train_size, len(splits.train)))
    to_mine, to_verify = rows[len(rows) // 3 :], rows[: len(rows) // 3]

    greedy = {"model_type": "chat", "temperature": 0.0, "max_tokens": task.max_tokens}
    key = os.environ.get("HOSTED_VLLM_API_KEY", "none")
    source = dspy.LM(arguments.source, api_base=arguments.source_api_base, api_key=key, **greedy)
    target = dspy.LM(arguments.target, api_base=arguments.target_api_base, model_type="chat")

    with dspy.context(adapter=PlainAdapter()):  # the paper's prompt, which a 7B model follows
        miner = Explora(task.metric, k=5, lm=source, budget=Budget(calls=arguments.source_calls))
        mined = miner.compile(task.program(), to_mine)
        ExemplarSet.from_program(mined).save(arguments.out / "source.json")
        print(mined.report, end="\n\n")

        purse = Budget(usd=arguments.max_usd)  # the move and the test share it
        moved = transfer(
            mined, to=target, metric=task.metric, valset=to_verify, budget=purse, checks=arguments.target_calls
        )
        ExemplarSet.from_program(moved).save(arguments.out / "target.json")
        print(moved.report, end="\n\n")

        programs = {"no demos": task.program(), "copied": mined, "verified": moved}
        print(compare(programs, splits.test[: arguments.test_size], task.metric, lm=target, budget=purse))
    print(f"\nPaid for {target.model}: ${purse.spent.usd:.4f} of ${arguments.max_usd:g}.")


if __name__ == "__main__":
    try:
        main()
    except ShotsmithError as error:
        sys.exit(f"Error: {error}")
