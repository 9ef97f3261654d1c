"""Prints the tables of docs/limits.md: compiling large graphs, memory over long runs, and a model of over 2 GB."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cotan
import numpy as np
from system import peak_bytes, resident_bytes

WIDTH = 16
MIB = 2**20


def deep_graph(nodes: int) -> cotan.Graph:
    """A chain of residual layers, each with parameters of its own."""
    graph = cotan.Graph()
    x = graph.input("x", [4, WIDTH])
    for layer in range(nodes // 8):
        w, b = graph.param(f"w{layer}", np.eye(WIDTH, dtype="f")), graph.param(f"b{layer}", np.zeros(WIDTH, "f"))
        x = x + cotan.tanh(x @ w + b)
    graph.set_outputs([cotan.sum(x)])
    return graph


def compile_with_gradients(nodes: int) -> str:
    idle, graph = resident_bytes(), deep_graph(nodes)
    start = time.perf_counter()
    gradient = cotan.grad_with_loss(graph, list(graph.params()))
    loss, *_ = cotan.Session("cpu").compile(gradient).run({"x": np.ones((4, WIDTH), "f")})
    seconds = time.perf_counter() - start
    assert np.isfinite(np.asarray(loss))
    return f"| {len(graph.nodes()):,} | {seconds:.2f} | {(peak_bytes() - idle) / MIB:.0f} |"


def encoder(graph: cotan.Graph) -> Any:
    x = graph.input("x", [1, "length", 4, WIDTH])
    for layer in range(6):
        q = cotan.layer_norm(x, None, None) @ graph.param(f"w{layer}", np.eye(WIDTH, dtype="f"))
        x = x + cotan.gelu(cotan.attention(q, q, q, "BSHD"))
    return x


def repeat(title: str, lengths: list[int], cache_limit: int | None) -> str:
    if cache_limit:
        cotan.set_cache_limit(cache_limit)
    model, sizes = cotan.Func("encoder", encoder), []
    for count, length in enumerate(lengths, 1):
        model.run_on("cpu", {"x": np.ones((1, length, 4, WIDTH), "f")})
        if count * 10 in (len(lengths), 5 * len(lengths), 10 * len(lengths)):
            sizes.append(f"{resident_bytes() / MIB:.1f}")
    return f"| {title} | {' | '.join(sizes)} |"


def large_model() -> str:
    side, layers = 8192, 9

    def build(graph: cotan.Graph) -> Any:
        x = graph.input("x", [1, side])
        for layer in range(layers):
            x = x @ graph.param(f"w{layer}", cotan.Tensor.full([side, side], 2 / side))
        return x

    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "first.onnx"), Path(folder, "second.onnx")
        graph = cotan.Graph()
        graph.set_outputs([build(graph)])
        cotan.save_onnx(graph, first)
        start = time.perf_counter()
        cotan.save_onnx(cotan.load_onnx(first), second)
        saved = time.perf_counter()
        (y,) = cotan.load_onnx(second).run_on("cpu", {"x": np.ones((1, side), "f")})
        np.testing.assert_allclose(y, 2**layers, rtol=1e-4)
        saving, running = saved - start, time.perf_counter() - saved
        size = Path(f"{second}.data").stat().st_size / 1e9
        return f"A model of {size:.1f} GB opens and saves in {saving:.1f} s, and opens and runs in {running:.1f} s."


def main() -> None:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        print("| Nodes | Gradient, compiling and a run, s | Peak memory, MiB |\n|--:|--:|--:|")
        print(*fresh.map(compile_with_gradients, [1000, 10_000, 100_000]), sep="\n", flush=True)
        print("\n| Resident MiB, after | A tenth | Half | All |\n|---|--:|--:|--:|")
        growing = list(range(1, 1001))
        titles = ["100,000 runs", "1,000 growing shapes", "The same, with the cache held to 4 MiB"]
        rows = fresh.map(repeat, titles, [[8] * 100_000, growing, growing], [None, None, 4 * MIB])
        print(*rows, sep="\n", flush=True)
        print(f"\n{fresh.submit(large_model).result()}")


if __name__ == "__main__":
    main()
