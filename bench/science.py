"""Value and gradient in f64 against jax.jit, and ONNX's STFT against ONNX Runtime.

A first call builds, differentiates, compiles and runs, in a library that has already run one trivial program.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cotan
import numpy as np
from peer import median_seconds
from report import markdown, number
from science_models import MODELS, Array, Arrays, Model
from system import cores, held_to

Call = Callable[[], list[Array]]

SHARED_FUNCTIONS = ["exp", "log", "log1p", "mean", "sin", "tanh"]
STFT_POINTS = [512, 1024, 2048, 4096]
STFT_SAMPLES = 160_000  # ten seconds of speech
SETTLE_SECONDS = 0.05  # a side's threads spin for a while after its round


def as_doubles(arrays: Arrays) -> Arrays:
    return {name: np.asarray(array, np.float64) for name, array in arrays.items()}


def with_cotan(model: Model, threads: int) -> Call:
    def power_spectrum(x: Array) -> Array:
        bins = cotan.rfft(x)
        return cotan.sum(bins * bins, -1)

    m = SimpleNamespace(**vars(cotan), power_spectrum=power_spectrum)
    feeds = as_doubles(model.fitted | model.data)
    func = cotan.Func("loss", lambda g: model.loss(m, **{n: g.input(n, x.shape, "f64") for n, x in feeds.items()}))
    gradient, session = func.value_and_grad(sorted(model.fitted)), cotan.Session("cpu", threads=threads)
    return lambda: list(gradient.run_on(session, feeds))


def with_jax(model: Model, threads: int) -> Call:
    """It uses the cores that the process may."""
    import jax
    import jax.numpy as jnp

    def power_spectrum(x: Array) -> Array:
        bins = jnp.fft.rfft(x)
        return bins.real * bins.real + bins.imag * bins.imag

    jax.config.update("jax_enable_x64", True)
    m = SimpleNamespace(**vars(jnp), scan=jax.lax.scan, solve=jnp.linalg.solve, power_spectrum=power_spectrum)
    fitted, data = jax.device_put((as_doubles(model.fitted), as_doubles(model.data)))
    gradient = jax.jit(jax.value_and_grad(lambda fitted, data: model.loss(m, **fitted, **data)))
    return lambda: list(jax.tree.leaves(jax.block_until_ready(gradient(fitted, data))))


def check_agreement(name: str, ours: list[Array], theirs: list[Array], tolerance: float) -> None:
    for own, peers in zip(map(np.asarray, ours), map(np.asarray, theirs), strict=True):
        error = np.abs(own - peers).max() / np.abs(peers).max()
        if not error <= tolerance:
            raise SystemExit(f"{name}: the sides differ by {error:.1e} of the result's scale")


def best_milliseconds(calls: list[Call], options: argparse.Namespace) -> list[float]:
    """The sides take turns, and each keeps its round with the best median."""

    def one_round(call: Call) -> float:
        time.sleep(SETTLE_SECONDS)
        return median_seconds(call, options.seconds) * 1e3

    return [min(side) for side in zip(*([one_round(c) for c in calls] for _ in range(options.rounds)), strict=True)]


def gradient_table(names: list[str], options: argparse.Namespace) -> str:
    sides = [with_cotan, with_jax]
    for side in sides:
        side(Model("warm-up", lambda m, x: x * x, {"x": 1.0}, {}), options.threads)()
    rows, ratios = [["Value and gradient in f64", "cotan, ms", "JAX, ms", "Ratio", "First call, ms", "JAX's"]], []
    for name in names:
        model = MODELS[name]()
        calls, results, firsts = [], [], []
        for side in sides:
            start = time.perf_counter()
            calls.append(side(model, options.threads))
            results.append(calls[-1]())
            firsts.append((time.perf_counter() - start) * 1e3)
        check_agreement(name, results[0], results[1], 1e-9)
        ours, theirs = best_milliseconds(calls, options)
        ratios.append(theirs / ours)
        rows.append([model.description, number(ours), number(theirs), f"{ratios[-1]:.2f}", *map(number, firsts)])
    return markdown([*rows, ["Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}", "", ""]])


def stft_model(points: int) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    constants = {"hop": np.array(points // 4), "window": np.hanning(points).astype(np.float32)}
    graph = helper.make_graph(
        [helper.make_node("STFT", ["signal", *constants], ["frames"], onesided=1)],
        "stft",
        [helper.make_tensor_value_info("signal", TensorProto.FLOAT, [1, STFT_SAMPLES, 1])],
        [helper.make_tensor_value_info("frames", TensorProto.FLOAT, [1, None, points // 2 + 1, 2])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()
    )


def stft_row(points: int, options: argparse.Namespace) -> list[str]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    model, session = stft_model(points), cotan.Session("cpu", threads=options.threads)
    func, peer = cotan.load_onnx(model), onnxruntime.InferenceSession(model, settings)
    feeds: dict[str, Any] = {"signal": np.random.default_rng(0).standard_normal((1, STFT_SAMPLES, 1), np.float32)}
    calls: list[Call] = [lambda: list(func.run_on(session, feeds)), lambda: peer.run(None, feeds)]
    check_agreement(f"STFT of {points}", calls[0](), calls[1](), 1e-4)
    ours, theirs = best_milliseconds(calls, options)
    return [f"{points:,} points", number(ours), number(theirs), f"{theirs / ours:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*MODELS, "stft"], help=f"of {', '.join(MODELS)} and stft")
    parser.add_argument("--threads", type=int, default=len(cores()))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="of a round")
    options = parser.parse_args()
    with held_to(options.threads):
        if names := [name for name in options.names if name != "stft"]:
            print(gradient_table(names, options), end="\n\n")
        if "stft" in options.names:
            header = [f"STFT of {STFT_SAMPLES:,} samples", "cotan, ms", "ONNX Runtime, ms", "Ratio"]
            print(markdown([header, *(stft_row(points, options) for points in STFT_POINTS)]))


if __name__ == "__main__":
    main()
