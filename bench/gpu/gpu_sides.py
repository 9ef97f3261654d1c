"""The processes that compare.py sets against each other. Each starts with empty caches."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gpu_networks import NETWORKS, Network

MEMORY_QUERY = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
CACHES = ["COTAN_CACHE", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"]


def script(name: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name(name))]


def used_mebibytes() -> int:
    return int(subprocess.check_output(MEMORY_QUERY))


class Side:
    """What is known of one side of one workload. `stem` starts the names of the workload's files."""

    def __init__(self, name: str, stem: Path) -> None:
        self.name, self.stem = name, stem
        self.saved = f"{stem}-{name}.npz"
        self.first_seconds = self.seconds = self.mebibytes = float("inf")

    @property
    def network(self) -> Network:
        return NETWORKS[self.stem.name]

    def start(self, *words: object) -> subprocess.Popen[str]:
        cache = tempfile.mkdtemp(prefix="cache-", dir=self.stem.parent)
        settings = dict.fromkeys(CACHES, cache) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        pipe = subprocess.PIPE
        return subprocess.Popen(list(map(str, words)), stdin=pipe, stdout=pipe, text=True, env=os.environ | settings)

    def results(self) -> Any:
        """The first losses, or the output."""
        saved = np.load(self.saved)
        return saved[saved.files[0]].flatten()


class Command(Side):
    """`cotan bench` on the exported file. It has run to its end once this is made."""

    def __init__(self, name: str, stem: Path, build: Path, seconds: float) -> None:
        super().__init__(name, stem)
        words: list[object] = [build / "bin/cotan", "bench", f"{stem}.onnx", "--input", f"{stem}-batch.safetensors"]
        words += ["--device", "cuda", "--precision", self.network.precision]
        words += ["--seconds", seconds, "--output", self.saved]
        if labels := self.network.labels:
            words += ["--train", "--target", "labels", "--loss", "cross-entropy" if labels.limit else "mse"]
            words += ["--update-statistics", "--steps", self.network.compared_steps]
        before = used_mebibytes()
        with subprocess.Popen([*MEMORY_QUERY, "--loop-ms=50"], stdout=subprocess.PIPE) as watcher:
            text = self.start(*words, "--json").communicate()[0]
            watcher.terminate()
            self.mebibytes = max(map(int, watcher.communicate()[0].split()), default=before) - before
        report = json.loads(text or sys.exit(f"{name} failed on {stem.name}"))
        self.first_seconds, self.seconds = report["compile_ms"] / 1e3, report["median_ms"] / 1e3


class Server(Side):
    """cotan's API or a peer, which sleeps between its rounds."""

    def __init__(self, name: str, stem: Path, words: Sequence[object]) -> None:
        super().__init__(name, stem)
        self.process = self.start(*words)

    def answer(self) -> float:
        assert self.process.stdout
        return float(self.process.stdout.readline() or sys.exit(f"{self.name} failed on {self.stem.name}"))

    def ask(self, line: object) -> float:
        print(line, file=self.process.stdin, flush=True)
        return self.answer()

    def wait(self) -> None:
        self.first_seconds = self.answer()

    def time(self, seconds: float) -> None:
        self.seconds = min(self.seconds, self.ask(seconds))

    def stop(self) -> None:
        before = used_mebibytes()
        self.process.communicate()
        self.mebibytes = before - used_mebibytes()


def network_server(name: str, stem: Path, build: Path) -> Server:
    saved = f"{stem}-{name}.npz"
    if name != "cotan":
        return Server(name, stem, [*script("gpu_peer.py"), name, stem.name, stem, saved])
    files = ["--weights", f"{stem}-weights.safetensors", "--input", f"{stem}-batch.safetensors", "--output", saved]
    steps = NETWORKS[stem.name].compared_steps
    return Server(name, stem, [build / "bin/cotan_bench_gpu", stem.name, *files, "--steps", steps])
