"""Gets many sides ready at once, each in a process of its own, and times each while all the others are stopped."""

import argparse
import math
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch

ROUND_SECONDS = 0.05  # of calls back to back, as a training loop makes them, with one wait at the end
MOST_QUEUED_CALLS = 100

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking for a card must not open it, or no forked process could
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"  # for each job


@dataclass(frozen=True)
class Side:
    call: Callable[[], Any]  # queues a run or a step
    fetch: Callable[[Any], Any]  # gives that call's output or its loss, on the host
    compared_calls: int = 1
    after_timing: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Job:
    workload: str
    side: str
    prepare: Callable[[], Side]


@dataclass(frozen=True)
class Outcome:
    results: Any = math.nan  # of the first calls
    seconds: float = math.nan
    mebibytes: float = math.nan


def seconds_per_call(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def median_seconds(call: Callable[[], Any], seconds: float) -> float:
    seconds_per_call(call, 1)  # what the stopped processes had queued ends meanwhile
    count = min(max(round(ROUND_SECONDS / seconds_per_call(call, 1)), 3), MOST_QUEUED_CALLS)
    end = time.perf_counter() + seconds
    times = [seconds_per_call(call, count)]
    while time.perf_counter() < end:
        times.append(seconds_per_call(call, count))
    return statistics.median(times)


def own_mebibytes() -> float:
    """NaN in a container whose processes the driver knows by other numbers."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return float(used.get(str(os.getpid()), "nan"))


def work(job: Job, seconds: float, parent: Connection) -> None:
    """Sends None when it is ready, waits to have the machine to itself, and sends its outcome."""
    os.setpgid(0, 0)  # so that its compilers stop with it
    torch.set_num_threads(1)
    os.dup2(2, 1)  # whatever a library prints stays out of the tables
    try:
        side = job.prepare()
        results = np.array([side.fetch(side.call()) for _ in range(side.compared_calls)])
        torch.cuda.empty_cache()  # of what choosing among cuDNN's kernels took
        seconds_per_call(side.call, 3)
        parent.send(None)
        parent.recv()
        median = median_seconds(side.call, seconds)
        mebibytes = own_mebibytes()
        side.after_timing()
        parent.send(Outcome(results, median, mebibytes))
    except Exception:
        print(f"{job.side} failed on {job.workload}:", traceback.format_exc(), file=sys.stderr, flush=True)
    os._exit(0)  # the libraries take seconds to shut down


class Worker:
    def __init__(self, job: Job, seconds: float) -> None:
        self.job = job
        self.connection, other_end = multiprocessing.Pipe()
        sys.stdout.flush()
        self.process = os.fork()  # PyTorch is imported once, and has not opened the card
        if self.process == 0:
            work(job, seconds, other_end)
        os.setpgid(self.process, self.process)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process, number)

    def time_among(self, others: Iterable["Worker"]) -> Outcome | None:
        """None if it has failed."""
        try:
            self.connection.recv()
            for other in others:
                other.signal(signal.SIGSTOP)
            self.connection.send(None)
            outcome: Outcome = self.connection.recv()
            return outcome
        except (EOFError, ConnectionError):
            return None
        finally:
            self.signal(signal.SIGKILL)
            for other in others:
                other.signal(signal.SIGCONT)


def run_jobs(jobs: Iterable[Job], at_once: int, seconds: float) -> Iterator[tuple[Job, Outcome | None]]:
    subprocess.run(
        ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"], stdout=2, check=True
    )
    waiting = list(jobs)
    workers: list[Worker] = []
    try:
        while waiting or workers:
            while waiting and len(workers) < at_once:
                workers.append(Worker(waiting.pop(0), seconds))
            ready = wait([worker.connection for worker in workers])
            worker = next(worker for worker in workers if worker.connection in ready)
            workers.remove(worker)
            yield worker.job, worker.time_among(workers)
    finally:
        for worker in workers:
            worker.signal(signal.SIGKILL)


def add_options(parser: argparse.ArgumentParser, sides: list[str]) -> None:
    parser.add_argument("--build", type=Path, required=True, help="cotan's build folder")
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    parser.add_argument("--seconds", type=float, default=1, help="for timing each side")
    parser.add_argument("--jobs", type=int, default=1, help="sides to get ready at once, if the card has room")
    parser.add_argument("--folder", type=Path, help="where to keep the models")
    parser.add_argument("--profile", action="store_true", help="list cotan's steps with their times in that folder")


def run_benchmark(parser: argparse.ArgumentParser, compare: Callable[[argparse.Namespace], list[str]]) -> None:
    """`compare` gives what went wrong."""
    options = parser.parse_args()
    sys.path.insert(0, str(options.build / "python"))
    with tempfile.TemporaryDirectory() as temporary:
        options.folder = options.folder or Path(temporary)
        options.folder.mkdir(parents=True, exist_ok=True)
        sys.exit("\n".join(compare(options)) or None)
