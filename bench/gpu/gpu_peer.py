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


def main() -> None:
    side, workload, stem, output = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    network, library = NETWORKS[workload], importlib.import_module("gpu_jax" if side == "jax" else "gpu_torch")
    weights, batch = load_file(f"{stem}-weights.safetensors"), load_file(f"{stem}-batch.safetensors")
    library.open_card()

    start = time.perf_counter()
    call = library.prepare(network, weights, batch, side)
    results = [library.fetch(call())]
    first_seconds = time.perf_counter() - start
    while network.labels and len(results) < network.compared_steps:
        results.append(library.fetch(call()))
    np.savez(output, results=results)
    print(first_seconds, file=answers, flush=True)
    for line in sys.stdin:
        print(median_seconds(call, library.fetch, float(line)), file=answers, flush=True)
    os._exit(0)  # the libraries take seconds to shut down


if __name__ == "__main__":
    main()
