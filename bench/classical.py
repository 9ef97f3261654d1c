"""scikit-learn's models, as skl2onnx exports them, in cotan and in ONNX Runtime.

The model is opened anew, and each batch size is drawn at random and run once, so compiling counts.
Run it with .venv/peers/bin/python.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cotan
import numpy as np
import onnxruntime

FEATURES = 20
RANGES = [(1, 1), (10, 100), (100, 1000), (1000, 10_000), (10_000, 30_000)]
CALLS = [50, 40, 20, 5, 2]


def export(name: str) -> bytes:
    from skl2onnx import to_onnx
    from sklearn import datasets, ensemble, neural_network

    models = {
        "forest": ensemble.RandomForestClassifier(random_state=0),
        "boosted": ensemble.GradientBoostingClassifier(random_state=0),
        "mlp": neural_network.MLPClassifier(max_iter=20, random_state=0),
    }
    x, y = datasets.make_classification(2000, FEATURES, n_informative=10, n_classes=3, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return bytes(to_onnx(models[name].fit(x, y), x[:1].astype(np.float32)).SerializeToString())


def seconds_of(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def compare(name: str, model: bytes, threads: int) -> None:
    random = np.random.default_rng(0)
    x = (2 * random.standard_normal((RANGES[-1][1], FEATURES))).astype(np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = cotan.Session("cpu", threads=threads)
    batches = [
        [{"X": x[:rows]} for rows in random.integers(least, most + 1, calls)]
        for (least, most), calls in zip(RANGES, CALLS, strict=True)
    ]

    def open_cotan() -> Callable[[Any], Any]:
        func = cotan.load_onnx(model)
        return lambda feeds: func.run_on(session, feeds)

    def open_peer() -> Callable[[Any], Any]:
        peer = onnxruntime.InferenceSession(model, options)
        return lambda feeds: peer.run(None, feeds)

    def measure(open_model: Callable[[], Callable[[Any], Any]]) -> list[float]:
        start = time.perf_counter()
        run = open_model()
        run({"X": x[:7]})
        opening = time.perf_counter() - start
        return [opening] + [sum(seconds_of(run, feeds) for feeds in each) / len(each) for each in batches]

    ours, theirs = np.median([[measure(open_cotan), measure(open_peer)] for _ in range(3)], axis=0)
    labels = ["open, and 7 rows"] + [f"{least:,} to {most:,} rows" if least > 1 else "1 row" for least, most in RANGES]
    for label, own, peers in zip(labels, ours, theirs, strict=True):
        print(f"| {name} | {label} | {own * 1e3:.3f} | {peers * 1e3:.3f} | {peers / own:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/cotan", help="where models are kept")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print("| Model | Call | cotan, ms | ONNX Runtime, ms | Ratio |\n|---|---|--:|--:|--:|")
    for name in ("forest", "boosted", "mlp"):
        path = options.folder / f"sklearn-{name}.onnx"
        if not path.exists():
            path.write_bytes(export(name))
        compare(name, path.read_bytes(), options.threads)


if __name__ == "__main__":
    main()
