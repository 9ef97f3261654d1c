"""One peer on one workload, in a process of its own. run.py starts it.

It saves its first result and answers with a line of JSON. Then for each line of input, a number of seconds, it times
the workload for that long, as cotan's command does, and answers again. A serving job is long, and runs once for a line.
"""

import importlib
import json
import os
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
from networks import COMPARED_STEPS
from system import peak_bytes, resident_bytes
from workloads import Workload

WARM_UP_SHARE = 0.1
FEWEST_CALLS = 5


def median_seconds(call: Callable[[], Any], seconds: float) -> float:
    warm = time.perf_counter() + WARM_UP_SHARE * seconds
    while time.perf_counter() < warm:
        call()
    times: list[float] = []
    spent = 0.0
    while spent < seconds or len(times) < FEWEST_CALLS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return statistics.median(times)


def main() -> None:
    side, table, name, threads, result_path = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    workload = Workload(table, name)
    library = importlib.import_module(side.removesuffix("-compile") + "_side")
    idle_bytes = resident_bytes()
    data = dict(np.load(workload.inputs))

    start = time.perf_counter()
    call = library.prepare(workload, data, side, int(threads))
    result = call()
    answer = {"compile_ms": (time.perf_counter() - start) * 1e3}
    if workload.kind == "training":
        result = [result] + [call() for _ in range(COMPARED_STEPS - 1)]
    np.save(result_path, np.asarray(result))
    print(json.dumps(answer), file=answers, flush=True)

    for line in sys.stdin:
        seconds = timeit.timeit(call, number=1) if workload.kind == "serving" else median_seconds(call, float(line))
        answer |= {"median_ms": seconds * 1e3, "peak_bytes": peak_bytes(), "idle_bytes": idle_bytes}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
