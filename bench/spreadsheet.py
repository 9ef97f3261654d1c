"""The table of whole jobs: from a CSV of mixed lengths to a tuned MiniLM, beside Transformers' Trainer.

Numbers after "spreadsheet/" are the rows of the CSV, as in spreadsheet/300-3000. Each run is a fresh process.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from report import markdown, number
from spreadsheet_side import BATCH

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
USUAL_ROWS = [300, 2000]
HELD_OUT_SHARE = 0.1
# Both of the peer's pad each batch to its longest text. The first is its default.
SIDES = {"cotan": "cotan", "random": "Transformers", "group_by_length": "Transformers, grouped by length"}

# Like short reviews: half have under 20 words, one in ten over 55, and none is cut.
MEDIAN_WORDS, SPREAD, MOST_WORDS = 20, 0.8, 200
TOPICS = {
    "delivery": "parcel courier late arrived tracking address box shipping",
    "billing": "invoice charged refund price card payment receipt fee",
    "quality": "broken sturdy material scratched flimsy fabric cracked solid",
    "support": "agent phone polite answered email waiting helpful rude",
}
FILLERS = "the it was and my very after again with really that not when they week but so for this have"
TOPICAL_SHARE = 0.3

Figures = dict[str, float]


def write_reviews(path: Path, rows: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["review", "topic"])
        for topic in random.permutation(np.resize(list(TOPICS), rows)):
            count = int(np.clip(random.lognormal(np.log(MEDIAN_WORDS), SPREAD), 3, MOST_WORDS))
            choices = [random.choice(words.split(), count) for words in (TOPICS[topic], FILLERS)]
            table.writerow([" ".join(np.where(random.random(count) < TOPICAL_SHARE, *choices)), topic])


def measure(rows: int, options: argparse.Namespace, variables: dict[str, str]) -> dict[str, Figures]:
    """A run takes up to minutes, so each side has only one."""
    from huggingface_hub import snapshot_download

    model = snapshot_download(MODEL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    names = [name for name in SIDES if not options.sides or ("cotan" if name == "cotan" else "torch") in options.sides]
    sides: dict[str, Figures] = {}
    with tempfile.TemporaryDirectory() as folder:
        write_reviews(Path(folder, "train.csv"), rows, seed=0)
        write_reviews(Path(folder, "held_out.csv"), round(rows * HELD_OUT_SHARE), seed=1)
        for name in names:
            words = [
                sys.executable,
                Path(__file__).with_name("spreadsheet_side.py"),
                name,
                model,
                folder,
                options.threads,
            ]
            output = subprocess.check_output(list(map(str, words)), env=variables, text=True)
            sides[name] = json.loads(output.splitlines()[-1])
    return sides


def table(rows: int, sides: dict[str, Figures]) -> str:
    title = f"MiniLM, {rows:,} rows, batch {BATCH}"
    lines = [[title, "Seconds", "Ratio", "With imports", "Ratio", "Peak memory, MiB", "Held-out accuracy"]]
    for name, figures in sides.items():
        cells = []
        for figure in ("job", "with_imports"):
            is_compared = name != "cotan" and "cotan" in sides
            cells += [number(figures[figure]), f"{figures[figure] / sides['cotan'][figure]:.2f}" if is_compared else ""]
        lines.append([SIDES[name], *cells, number(figures["bytes"] / 2**20), f"{figures['accuracy']:.0%}"])
    return markdown(lines)


def run(choices: list[str], options: argparse.Namespace, variables: dict[str, str]) -> str:
    words = [word for choice in choices for word in choice.split("-") if word]
    if not all(word.isdigit() for word in words):
        sys.exit("spreadsheet takes numbers of rows, as in spreadsheet/300-3000")
    return "\n\n".join(table(rows, measure(rows, options, variables)) for rows in [*map(int, words)] or USUAL_ROWS)
