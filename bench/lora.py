"""The table of LoRA steps: cotan on a published folder and on 4-bit GGUF files, beside PEFT in f32 on the folder.

Words after "lora/" choose the model and the rows, as in lora/smol135-folder-q4_0.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import language
import numpy as np
from language import MIB, PUBLISHED, Figures, Side
from lora_side import BATCH, RANK
from report import markdown, number

FORMS = ["folder", "q4_0", "q4_k_m"]
PEFT = "PEFT, f32"
TOLERANCE = 1e-3


def path_of(model: str, form: str, build: Path) -> Path:
    if form == "folder":
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(PUBLISHED[model], allow_patterns=["*.json", "model.safetensors"]))
    case = language.Case(model, form, "short")
    language.write_file(case, build)
    return case.path


def measure(model: str, forms: list[str], options: argparse.Namespace, variables: dict[str, str]) -> dict[str, Figures]:
    """Every step's figures, by row. The sides take turns, a step each."""
    runs = {f"cotan, {form}": ("cotan", path_of(model, form, options.build)) for form in forms}
    if not options.sides or "torch" in options.sides:
        runs[PEFT] = ("peft", path_of(model, "folder", options.build))
    script = [sys.executable, Path(__file__).with_name("lora_side.py")]
    with ExitStack() as stack:
        first_weights = Path(stack.enter_context(tempfile.TemporaryDirectory()), "lora_a.npz")
        sides = {
            name: Side(stack, [*script, *run, options.threads, first_weights], variables) for name, run in runs.items()
        }
        for side in [*sides.values()] * (2 if options.quick else 2 * options.rounds):
            side.ask("step")
    for name, side in sides.items():
        print(name, *(f"{seconds:.3g} s" for seconds in side.figures["seconds"]), sep="  ", file=sys.stderr)
    return {name: side.figures for name, side in sides.items()}


def check_agreement(rows: dict[str, Figures]) -> None:
    """Quantized weights are other weights, so only the folder's losses can be PEFT's."""
    if PEFT not in rows or "cotan, folder" not in rows:
        return
    error = np.abs(np.subtract(rows["cotan, folder"]["loss"], rows[PEFT]["loss"])).max()
    print(f"lora: the losses differ by at most {error:.1e}", file=sys.stderr)
    if not error <= TOLERANCE:
        sys.exit("lora: cotan's losses do not follow PEFT's")


def table(model: str, rows: dict[str, Figures]) -> str:
    rates = {name: np.prod(BATCH) / statistics.median(figures["seconds"]) for name, figures in rows.items()}
    peaks = {name: max(figures["bytes"]) / MIB for name, figures in rows.items()}
    title = f"{model}, rank {RANK}, {BATCH[0]} x {BATCH[1]} tokens"
    lines = [[title, "Tokens/s", "Ratio", "Peak memory, MiB", "Of PEFT's", "First step, s"]]
    for name, figures in rows.items():
        is_compared = PEFT in rows and name != PEFT
        ratio = f"{rates[name] / rates[PEFT]:.2f}" if is_compared else ""
        share = f"{peaks[name] / peaks[PEFT]:.0%}" if is_compared else ""
        lines.append([name, number(rates[name]), ratio, number(peaks[name]), share, number(figures["first"][0])])
    return markdown(lines)


def run(choices: list[str], options: argparse.Namespace, variables: dict[str, str]) -> str:
    tables = []
    for choice in choices:
        words = set(filter(None, choice.split("-")))
        if unknown := words.difference(PUBLISHED, FORMS):
            sys.exit(f"{', '.join(unknown)} is unknown; the words are {', '.join([*PUBLISHED, *FORMS])}")
        model = next((name for name in PUBLISHED if name in words), "smol360")
        rows = measure(model, [form for form in FORMS if form in words] or FORMS, options, variables)
        check_agreement(rows)
        tables.append(table(model, rows))
    return "\n\n".join(tables)
