"""One peer on one GPU workload, in a process of its own. compare.py starts it.

It saves its first results and answers with the seconds that the very first took. Then for each line of input, a number
of seconds, it times the workload for that long and answers with the median.
"""

import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from gpu_networks import NETWORKS, Array
from safetensors.numpy import load_file

CALLS_PER_TIMING = 20  # back to back, as a training loop makes them, with one wait at the end


def median_seconds(call: Callable[[], Array], fetch: Callable[[Array], Array], seconds: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or not times:
        start = time.perf_counter()
        for _ in range(CALLS_PER_TIMING - 1):
            call()
        fetch(call())
        times.append((time.perf_counter() - start) / CALLS_PER_TIMING)
    return statistics.median(times)


def serve(library: ModuleType, prepare: Callable[[], Callable[[], Any]], compared_steps: int, output: Path) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    library.open_card()

    start = time.perf_counter()
    call = prepare()
    results = [library.fetch(call())]
    first_seconds = time.perf_counter() - start
    results += [library.fetch(call()) for _ in range(compared_steps - 1)]
    np.savez(output, results=results)
    print(first_seconds, file=answers, flush=True)
    for line in sys.stdin:
        print(median_seconds(call, library.fetch, float(line)), file=answers, flush=True)
    os._exit(0)  # the libraries take seconds to shut down


def main() -> None:
    side, workload, stem, output = sys.argv[1:]
    network, library = NETWORKS[workload], importlib.import_module("gpu_jax" if side == "jax" else "gpu_torch")
    weights, batch = load_file(f"{stem}-weights.safetensors"), load_file(f"{stem}-batch.safetensors")
    steps = network.compared_steps if network.labels else 1
    serve(library, lambda: library.prepare(network, weights, batch, side), steps, Path(output))


if __name__ == "__main__":
    main()
