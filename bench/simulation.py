"""How long a run would take on many cores, computed from the times of its tasks on one.

cotan_bench_cores runs a workload as it is cut for each number of threads, and times every task. This deals those tasks
out as the pool would. Words after "cores/" choose a row, as in cores/resnet50, and cores/resnet50-steps also lists
the steps that lose most.
"""

import argparse
import heapq
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import language
import numpy as np
from report import markdown, number
from workloads import Workload

THREADS = [8, 16, 64]
LISTED_THREADS = 16  # for which the steps are listed
LISTED_STEPS = 15
ROUNDS = 7
CLOCK_SECONDS = 1e-9  # no task takes less, whatever a coarse clock says

# The machine that is simulated.
HAND_OFF_SECONDS = 2e-6  # to post a loop and learn that it is done
THEFT_SECONDS = 0.2e-6  # to take a task from another thread's run
BYTES_PER_SECOND = 100e9  # of the memory, for all cores together

LANGUAGE_MODEL = language.Case("smol360", "q4_0", "short")
ROWS = {
    "resnet50": ("infer", "resnet50"),
    "mobilenetv2": ("infer", "mobilenetv2"),
    "minilm": ("infer", "minilm"),
    "distilbert": ("infer", "distilbert-128"),
    "gpt-mini": ("train", "gpt-mini"),
    "resnet18": ("train", "resnet18"),
    "prompt": ("prompt", "0+128"),
    "token": ("prompt", "128+1"),
}


class Loop(NamedTuple):
    threads: int
    tasks: list[float]

    def seconds(self) -> float:
        """Each thread does its own run of tasks, and then helps with the next run that has any left."""
        workers = min(self.threads, len(self.tasks))
        starts = [len(self.tasks) * worker // workers for worker in range(workers + 1)]
        runs = [self.tasks[starts[worker] : starts[worker + 1]][::-1] for worker in range(workers)]
        clocks = [(0.0, worker) for worker in range(workers)]
        for _ in self.tasks:
            now, worker = clocks[0]
            owner = next(seat % workers for seat in range(worker, worker + workers) if runs[seat % workers])
            heapq.heapreplace(clocks, (now + runs[owner].pop() + (0 if owner == worker else THEFT_SECONDS), worker))
        return max(clocks)[0] + HAND_OFF_SECONDS


class Step(NamedTuple):
    name: str
    serial_seconds: float
    loops: list[Loop]
    bytes: int = 0

    def seconds(self) -> float:
        return self.serial_seconds + sum(loop.seconds() for loop in self.loops)

    def work_seconds(self) -> float:
        return self.serial_seconds + sum(sum(loop.tasks) for loop in self.loops)


def steady_loop(takes: list[dict[str, Any]]) -> Loop:
    """The loop's quickest take, shared out among its tasks as it usually is."""
    seconds = np.array([take["tasks"] for take in takes]) + CLOCK_SECONDS
    totals = seconds.sum(axis=1, keepdims=True)
    shares = np.median(seconds / totals, axis=0)
    return Loop(takes[0]["threads"], (shares / shares.sum() * totals.min()).tolist())


def steady_step(takes: list[dict[str, Any]]) -> Step:
    """The step's quickest take. The least times of its pieces would add up to less, and so favour a fine cut."""
    layouts = [[len(loop["tasks"]) for loop in take["loops"]] for take in takes]
    takes = [take for take, layout in zip(takes, layouts, strict=True) if layout == max(layouts, key=layouts.count)]
    serial = min(max(0, take["seconds"] - sum(sum(loop["tasks"]) for loop in take["loops"])) for take in takes)
    loops = [steady_loop(list(same)) for same in zip(*(take["loops"] for take in takes), strict=True)]
    scale = min(take["seconds"] for take in takes) / (Step("", serial, loops).work_seconds() or 1)
    loops = [Loop(loop.threads, [seconds * scale for seconds in loop.tasks]) for loop in loops]
    return Step(takes[0]["name"], serial * scale, loops, takes[0]["bytes"])


def steady_runs(recording: str) -> dict[int, list[Step]]:
    """By the number of threads."""
    turns = defaultdict(list)
    for turn in map(json.loads, recording.splitlines()):
        turns[turn["threads"]].append(turn)
    return {
        threads: [
            Step("outside the programs", same[0]["host_seconds"], []),
            *(steady_step(list(takes)) for takes in zip(*(turn["steps"] for turn in same), strict=True)),
        ]
        for threads, same in turns.items()
    }


def cells(runs: dict[int, list[Step]]) -> list[str]:
    alone = sum(step.seconds() for step in runs[1])
    free, bound = [], []
    for threads, steps in runs.items():
        if threads > 1:
            seconds = [step.seconds() for step in steps]
            waiting = sum(max(own, step.bytes / BYTES_PER_SECOND) for own, step in zip(seconds, steps, strict=True))
            free.append(f"{alone / threads / sum(seconds):.0%}")
            bound.append(f"{alone / threads / waiting:.0%}")
    return [number(alone * 1e3), *free, *bound]


def losses(runs: dict[int, list[Step]], threads: int) -> str:
    """The steps that are furthest from their share of the time on one thread, with those of one name added up."""
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0] * 6)
    for step in runs[1]:
        sums[step.name][0] += step.seconds() / threads
    for step in runs[threads]:
        figures = [step.seconds(), step.work_seconds() / threads, step.serial_seconds, len(step.loops)]
        for index, figure in enumerate([*figures, sum(len(loop.tasks) for loop in step.loops)], 1):
            sums[step.name][index] += figure
    worst = sorted(sums.items(), key=lambda item: item[1][0] - item[1][1])[:LISTED_STEPS]
    header = [f"On {threads} threads, µs", "Ideal", "Simulated", "All work, evenly", "Serial", "Loops", "Tasks"]
    rows = [[name, *(f"{x * 1e6:.0f}" for x in row[:4]), *(f"{x:.0f}" for x in row[4:])] for name, row in worst]
    return markdown([header, *rows])


def arguments_of(name: str, build: Path) -> list[str | Path]:
    """Also makes the files that they name."""
    kind, subject = ROWS[name]
    if kind == "train":
        return [kind, subject, "adamw"]
    if kind == "prompt":
        language.write_file(LANGUAGE_MODEL, build)
        return [kind, LANGUAGE_MODEL.path, subject]
    workload = Workload("inference", subject)
    workload.write_files()
    return [kind, workload.model, workload.inputs]


def run(choices: list[str], options: argparse.Namespace, environment: dict[str, str]) -> str:
    header = ["Simulated efficiency", "One thread, ms", *map(str, THREADS)]
    rows = [header + [f"{threads}, at {BYTES_PER_SECOND / 1e9:.0f} GB/s" for threads in THREADS]]
    lists = []
    for choice in [word for given in choices for word in ([given] if given else ROWS)]:
        name = choice.removesuffix("-steps")
        if name not in ROWS:
            sys.exit(f"{name} is unknown; the rows are {', '.join(ROWS)}")
        counts = map(str, [1 if options.quick else ROUNDS, 1, *THREADS])
        command = [options.build / "bin" / "cotan_bench_cores", *arguments_of(name, options.build), *counts]
        runs = steady_runs(subprocess.check_output(command, text=True, env=environment))
        rows.append([name, *cells(runs)])
        lists += [losses(runs, LISTED_THREADS)] if name != choice else []
    return "\n\n".join([markdown(rows), *lists])
