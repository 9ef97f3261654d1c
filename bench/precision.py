"""What 16-bit floats gain or cost on the CPU: the mixed policies, and models that are stored in f16, beside f32.

PYTHONPATH=build/python:tools:examples python bench/precision.py [WORKLOAD ...]

cotan's columns take turns, call by call, and a time is a median. ONNX Runtime runs after them, since its threads spin.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cotan
import numpy as np
from workloads import Arrays, Workload

POLICIES = ["f32", "mixed-bf16", "mixed"]
STORED, PEER = "f16 weights", "ONNX Runtime, f16"
LAYERS, WIDTH = 8, 2048  # 128 MiB in f32, which outgrows the caches
Calls = dict[str, Callable[[], Any]]


def f16_file(workload: Workload) -> Path:
    """As published fp16 files are made: all but the inputs and outputs is f16."""
    path = workload.folder / "f16.onnx"
    if not path.exists():
        import onnx
        from onnxruntime.transformers.float16 import convert_float_to_float16

        onnx.save(convert_float_to_float16(onnx.load(workload.model), keep_io_types=True), path)
    return path


def under_each_policy(model: cotan.Func, feeds: Arrays) -> Calls:
    return {policy: partial(model.run_on, cotan.Session("cpu", policy=policy), feeds) for policy in POLICIES}


def inference(name: str) -> Calls:
    import onnxruntime

    workload = Workload("inference", name)
    workload.write_files()
    feeds, path = dict(np.load(workload.inputs)), f16_file(workload)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cotan.Session("cpu").threads
    return under_each_policy(cotan.load_onnx(workload.model), feeds) | {
        STORED: partial(cotan.load_onnx(path).run_on, "cpu", feeds),
        PEER: partial(onnxruntime.InferenceSession(path, options).run, None, feeds),
    }


def products(rows: int) -> Calls:
    """A language model's layers: f32 activations times weights that are cast to that."""
    weights = np.asarray(cotan.Tensor.normal([WIDTH, WIDTH], seed=1)) / np.float32(WIDTH**0.5)

    def layers(graph: Any, dtype: Any) -> Any:
        x = graph.input("x", [rows, WIDTH])
        for layer in range(LAYERS):
            x = x @ cotan.transpose(cotan.cast(graph.param(f"w{layer}", weights.astype(dtype)), "f32"))
        return x

    feeds = {"x": np.ones((rows, WIDTH), np.float32)}
    plain, stored = (cotan.Func("products", partial(layers, dtype=dtype)) for dtype in (np.float32, np.float16))
    return under_each_policy(plain, feeds) | {STORED: partial(stored.run_on, "cpu", feeds)}


def seeded(graph: Any, *shape: int) -> Any:
    index = len(graph.params())
    return graph.param(f"w{index}", np.asarray(cotan.Tensor.normal(shape, seed=index)) * np.float32(0.05))


def mlp(graph: Any) -> Any:
    return cotan.relu(graph.input("x", [128, 784]) @ seeded(graph, 784, 256)) @ seeded(graph, 256, 10)


def cnn(graph: Any) -> Any:
    x = graph.input("x", [64, 1, 28, 28])
    for channels in (32, 64):
        x = cotan.maxpool2d(cotan.relu(cotan.conv2d(x, seeded(graph, channels, x.shape[1], 3, 3), padding=1)), window=2)
    return cotan.flatten(x, 1) @ seeded(graph, 64 * 7 * 7, 10)


def transformer(graph: Any) -> Any:
    x = graph.input("x", [4, 128, 256])
    for _ in range(2):
        normed = cotan.layer_norm(x, seeded(graph, 256), seeded(graph, 256))
        q, k, v = (cotan.reshape(normed @ seeded(graph, 256, 256), [4, 128, 4, 64]) for _ in range(3))
        x = x + cotan.reshape(cotan.attention(q, k, v, "BSHD", causal=True), x.shape) @ seeded(graph, 256, 256)
        x = x + cotan.gelu(x @ seeded(graph, 256, 1024)) @ seeded(graph, 1024, 256)
    return cotan.mean(x, [1])


def training(build: Callable[[Any], Any], *shape: int) -> Calls:
    batch = {"x": np.asarray(cotan.Tensor.normal(shape, seed=99)), "labels": np.arange(shape[0]) % 10}
    model, loss = cotan.Func(build.__name__, build), cotan.cross_entropy_loss("labels")
    trainers = {policy: cotan.Trainer(model, loss, cotan.AdamW(), device="cpu", policy=policy) for policy in POLICIES}
    return {policy: partial(trainer.step, batch) for policy, trainer in trainers.items()}


WORKLOADS: dict[str, Callable[[], Calls]] = {
    **{name: partial(inference, name) for name in ("minilm", "resnet18", "mobilenetv2")},
    **{f"products-{rows}": partial(products, rows) for rows in (1, 4, 8, 32, 128)},
    "mlp-step": partial(training, mlp, 128, 784),
    "cnn-step": partial(training, cnn, 64, 1, 28, 28),
    "transformer-step": partial(training, transformer, 4, 128, 256),
}


def median_milliseconds(calls: Calls, seconds: float) -> dict[str, float]:
    for call in calls.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    end = time.perf_counter() + seconds * len(calls)
    while time.perf_counter() < end:
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=1, help="for each time in the table")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"{', '.join(unknown)} is unknown")
    columns = [*POLICIES, STORED, PEER]
    print(f"| ms, and speed against f32 | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in options.workloads:
        calls = WORKLOADS[name]()
        peer = {PEER: calls.pop(PEER)} if PEER in calls else {}
        times = median_milliseconds(calls, options.seconds) | median_milliseconds(peer, options.seconds)
        cells = (f"{times[each]:.3g} ({times['f32'] / times[each]:.2f})" if each in times else "" for each in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
