"""Compare text encoders on training rows: as the light classifier's input, and at finding rows like the query.

    python scripts/encoder_study.py --data-dir DATA

No language model is called. Each seed draws its rows from one sample of the task's, so the draws overlap.
"""

import argparse
import re
from pathlib import Path

import numpy as np
from auto_record import load

from shotsmith.benchmarks.tasks import get_task
from shotsmith.models.encoder import DEFAULT_ENCODER, JOINED_ENCODER, encode_cached
from shotsmith.optimizers.auto.classifier import fit_classifier
from shotsmith.programs.content import text_of

ENCODERS = {"MiniLM": DEFAULT_ENCODER, "joined": JOINED_ENCODER}
SAMPLE, NEIGHBOURS, SEEDS = 1150, 6, 6


def program_shapes(data_dir: Path | None) -> tuple[list[str], np.ndarray]:
    """SMCalFlow's requests. Two have the same label if their programs differ only in strings and numbers."""
    rows = get_task("smcalflow").load(data_dir).train
    shapes = [re.sub(r'"[^"]*"|\d+', "", row.lispress) for row in rows]
    return [text_of(row, row.inputs()) for row in rows], np.unique(shapes, return_inverse=True)[1]


def scores(texts: list[str], gold: np.ndarray, encoder: str) -> np.ndarray:
    """The classifier's leave-one-out accuracy, and the share of a row's neighbours that have its label."""
    sample = np.random.default_rng(0).permutation(len(texts))[:SAMPLE]
    vectors, results = encode_cached([texts[row] for row in sample], encoder), []
    for seed in range(SEEDS):
        drawn = np.random.default_rng(seed).permutation(len(sample))[: len(sample) // 2]
        own, (labels, right) = vectors[drawn], np.unique(gold[sample[drawn]], return_inverse=True)
        rows = [texts[row] for row in sample[drawn]]
        _, logits = fit_classifier(rows, own, right, len(labels), np.arange(len(rows)), encoder)
        nearest = np.argsort(2 * np.eye(len(own)) - own @ own.T, axis=1)[:, :NEIGHBOURS]
        results.append([(logits.argmax(axis=1) == right).mean(), (right[nearest] == right[:, None]).mean()])
    return 100 * np.mean(results, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path)
    data_dir = parser.parse_args().data_dir
    tasks = {name: load(name, data_dir)[2:] for name in ("trec", "sst2", "cola", "tickets", "clinc150")}
    header = [f"{what}, {name}" for what in ("Classifier", "Neighbours") for name in ENCODERS]
    print(f"| Task | {' | '.join(header)} |\n{'| --- ' * (1 + len(header))}|")
    for name, (texts, gold) in (tasks | {"smcalflow": program_shapes(data_dir)}).items():
        table = np.column_stack([scores(texts, gold, encoder) for encoder in ENCODERS.values()])
        print(f"| {name} | {' | '.join(f'{score:.1f}' for score in table.flat)} |", flush=True)


if __name__ == "__main__":
    main()
