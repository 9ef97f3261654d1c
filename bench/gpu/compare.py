"""Times cotan on an NVIDIA GPU beside eager and captured PyTorch, and prints that table of the docs.

python bench/gpu/compare.py --build build                             everything
python bench/gpu/compare.py --build build swin --sides cotan --folder out --profile

A row is printed once all its sides are known. "Differs" is the largest difference between cotan's results and eager
PyTorch's, over the largest of those: the outputs, or the first losses.
"""

import argparse
import statistics
from functools import partial

import numpy as np
from gpu_jobs import Job, Outcome, Side, add_options, run_benchmark, run_jobs
from gpu_tables import print_head, print_row
from gpu_torch import prepare as prepare_torch
from gpu_workloads import WORKLOADS, Workload

SIDES = ["cotan", "captured", "eager"]
HEADS = ["Workload", "cotan, ms", "Captured", "Eager", "Ratio", "cotan, MiB", "Captured", "Eager", "Differs"]


def tolerance(workload: Workload) -> float:
    if workload.is_f32:
        return 1e-4
    return 1e-2 if workload.labels else 5e-2


def prepare(name: str, side: str, options: argparse.Namespace) -> Side:
    if side != "cotan":
        return prepare_torch(WORKLOADS[name], side)
    import gpu_cotan  # once the build is on the path

    return gpu_cotan.prepare(WORKLOADS[name], options.folder / f"{name}.onnx", options.profile)


def report(name: str, outcomes: dict[str, Outcome]) -> tuple[float, float]:
    """Prints a row, and gives its ratio and its difference."""
    ours, captured, eager = sides = [outcomes.get(side, Outcome()) for side in SIDES]
    ratio = np.fmin(captured.seconds, eager.seconds) / ours.seconds
    expected = outcomes.get("eager", captured).results
    difference = np.abs(ours.results - expected).max() / np.abs(expected).max()
    times, sizes = [f"{side.seconds * 1e3:.3g}" for side in sides], [f"{side.mebibytes:.0f}" for side in sides]
    print_row([name, *times, f"{ratio:.2f}", *sizes, f"{difference:.0e}"])
    return ratio, difference


def compare(options: argparse.Namespace) -> list[str]:
    table: dict[str, dict[str, Outcome]] = {name: {} for name in options.workloads}
    jobs = [Job(name, side, partial(prepare, name, side, options)) for name in table for side in options.sides]
    ratios, faults = [], []
    print_head(HEADS)
    for job, outcome in run_jobs(jobs, options.jobs, options.seconds):
        row = table[job.workload]
        row[job.side] = outcome or Outcome()
        if not outcome:
            faults.append(f"{job.side} failed on {job.workload}")
        if len(row) < len(options.sides):
            continue
        ratio, difference = report(job.workload, row)
        ratios.append(ratio)
        if "cotan" in row and len(row) > 1 and not difference <= tolerance(WORKLOADS[job.workload]):
            faults.append(f"the results of {job.workload} differ")
    print_row(["geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}", "", "", "", ""])
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add_options(parser, SIDES)
    run_benchmark(parser, compare)


if __name__ == "__main__":
    main()
