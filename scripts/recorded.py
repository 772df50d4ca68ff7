"""Read a table that scripts/record_outcomes.py wrote, so that a search replays on it with no model.

    table = load("gsm8k")
    searched = table.right[:, table.split == "train"]  # [set, item]
    held_out = table.right[:, table.split == "test"].mean(1)

Run as a script, it prints a summary of each table.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).parents[1] / "docs" / "results" / "outcomes"


@dataclass(frozen=True)
class Table:
    """Sets by items. Set 0 has no demos, and the others are random. Rows are numbered as `Task.load` returns them."""

    model: str
    split: np.ndarray  # [item] "train" or "test". No item is ever a demo.
    rows: np.ndarray  # [item] its row in that split
    demos: list[list[int]]  # [set] training rows, in the prompt's order
    right: np.ndarray  # [set, item]
    answers: np.ndarray  # [set, item] equal where the final answers are, and 0 where none could be read
    prompt_tokens: np.ndarray  # [set, item]
    reply_tokens: np.ndarray  # [set, item]


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The plan, and then a line for each set."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def load(task: str, folder: Path = FOLDER) -> Table:
    plan, *sets = read_lines(folder / f"{task}.jsonl")
    split, rows = (np.array(column) for column in zip(*plan["items"], strict=True))
    columns = {
        name: np.array([each[name] for each in sets], bool if name == "right" else int).reshape(-1, len(rows))
        for name in ("right", "answers", "prompt_tokens", "reply_tokens")
    }
    return Table(plan["model"], split, rows, [each["demos"] for each in sets], **columns)


def main() -> None:
    for path in sorted(FOLDER.glob("*.jsonl")):
        table = load(path.stem)
        print(f"{path.stem} on {table.model}, {len(table.rows)} items\nset  demos  train   test  reply tokens")
        for index, (demos, right, tokens) in enumerate(zip(table.demos, table.right, table.reply_tokens, strict=True)):
            train, test = (right[table.split == split].mean() for split in ("train", "test"))
            print(f"{index:3}  {len(demos):5}  {train:5.1%}  {test:5.1%}  {tokens.mean():12.0f}")


if __name__ == "__main__":
    main()
