"""Prints peak memory beside the peers', from opening a model's file to its first result, each in a fresh process.

PYTHONPATH=build/python .venv/peers/bin/python bench/memory.py [vit distilgpt2 f32 f16 int8 4-bit] [--external]
"""

import argparse
import importlib
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from system import peak_bytes, resident_bytes

sys.path.append(str(Path(__file__).parents[1] / "tools"))
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing OpenVINO sends a usage report

Arrays = dict[str, np.ndarray]

SIDES = {"cotan": "cotan", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
REAL = ["vit", "distilgpt2"]
FORMS = ["f32", "f16", "int8", "4-bit"]
WIDTH, HIDDEN, WORDS, GROUP, TOKENS = 2048, 5632, 32000, 32, 16
MIB = 2**20


class Network:
    """Feed-forward layers of a language model's sizes, and a head, with weights in one of the forms."""

    def __init__(self, form: str) -> None:
        self.form, self.dtype = form, np.dtype("f2" if form == "f16" else "f4")
        self.nodes: list[Any] = []
        self.stored: Arrays = {}
        self.random = np.random.default_rng(0)

    def node(self, op: str, *inputs: str, results: int = 1, **attributes: Any) -> list[str]:
        from onnx import helper

        outputs = [f"{op}_{len(self.nodes)}_{result}" for result in range(results)]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs

    def weight(self, shape: list[int], low: float, high: float, dtype: Any) -> str:
        """A short run of random numbers, repeated: it is quick to make, and no two weights are equal."""
        name = f"weight_{len(self.stored)}"
        self.stored[name] = np.resize(self.random.uniform(low, high, 65521).astype(dtype), shape)
        return name

    def product(self, x: str, depth: int, columns: int) -> str:
        size = depth**-0.5
        if self.form == "4-bit":
            codes = self.weight([columns, depth // GROUP, GROUP // 2], 0, 256, "u1")
            scales = self.weight([columns * depth // GROUP], -size / 8, size / 8, "f4")
            sizes = {"K": depth, "N": columns, "bits": 4, "block_size": GROUP, "accuracy_level": 4}
            return self.node("MatMulNBits", x, codes, scales, domain="com.microsoft", **sizes)[0]
        if self.form == "int8":
            codes, scale, zero = self.node("DynamicQuantizeLinear", x, results=3)
            sums = self.node("MatMulInteger", codes, self.weight([depth, columns], -64, 64, "i1"), zero)
            steps = self.node("Mul", scale, self.weight([columns], size / 128, size / 64, "f4"))
            return self.node("Mul", *self.node("Cast", *sums, to=1), *steps)[0]
        return self.node("MatMul", x, self.weight([depth, columns], -size, size, self.dtype))[0]

    def write(self, path: Path, megabytes: int, is_external: bool) -> Arrays:
        import onnx
        from onnx import helper, numpy_helper

        x, bytes_per_weight = "x", {"int8": 1, "4-bit": 0.5 + 4 / GROUP}.get(self.form, self.dtype.itemsize)
        for _ in range(round((megabytes * 1e6 / bytes_per_weight - WIDTH * WORDS) / (2 * WIDTH * HIDDEN))):
            (hidden,) = self.node("Tanh", self.product(x, WIDTH, HIDDEN))
            (x,) = self.node("Add", x, self.product(hidden, HIDDEN, WIDTH))
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        inputs = [helper.make_tensor_value_info("x", element, [1, TOKENS, WIDTH])]
        outputs = [helper.make_tensor_value_info(self.product(x, WIDTH, WORDS), element, [1, TOKENS, WORDS])]
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(self.nodes, self.form, inputs, outputs)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in self.stored.items())
        onnx.save(model, path, save_as_external_data=is_external, location=f"{path.name}.data")
        return {"x": self.random.standard_normal([1, TOKENS, WIDTH]).astype(self.dtype)}


def make_files(name: str, folder: Path, megabytes: int, is_external: bool) -> tuple[Path, Arrays]:
    if name in FORMS:
        return folder / "model.onnx", Network(name).write(folder / "model.onnx", megabytes, is_external)
    import zoo

    return zoo.onnx_file(name), zoo.inputs(name, 1, TOKENS)


def measure(side: str, path: Path, feeds: Arrays, threads: int) -> int:
    """The most that the process had resident, less what it had after its imports."""
    library = importlib.import_module(side)
    idle = resident_bytes()
    if side == "cotan":
        library.load_onnx(path).run_on(library.Session("cpu", threads=threads), feeds)
    elif side == "onnxruntime":
        options = library.SessionOptions()
        options.intra_op_num_threads = threads
        library.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, feeds)
    else:
        import openvino_side

        library.Core().compile_model(path, "CPU", openvino_side.settings(threads))(feeds)
    return peak_bytes() - idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=REAL + FORMS, help="forms of a made-up model, or names in the zoo")
    parser.add_argument("--sides", nargs="+", default=list(SIDES), choices=SIDES)
    parser.add_argument("--megabytes", type=int, default=1000, help="about the size of each made-up model")
    parser.add_argument("--external", action="store_true", help="keeps made-up weights in a second file")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print("| Peak memory, MiB | File |", *(f"{SIDES[side]} |" for side in options.sides))
    print("|---|--:|" + "--:|" * len(options.sides))
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
            path, feeds = fresh.submit(make_files, name, Path(folder), options.megabytes, options.external).result()
            sizes = [sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))]
            sizes += [fresh.submit(measure, side, path, feeds, options.threads).result() for side in options.sides]
        print(f"| {name} |", *(f"{size / MIB:.0f} |" for size in sizes), flush=True)


if __name__ == "__main__":
    main()
