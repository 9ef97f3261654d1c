"""ONNX Runtime's side of the benchmarks, with all its graph optimisations."""

from collections.abc import Callable
from typing import Any

import onnxruntime
from workloads import Arrays, Workload


def prepare(workload: Workload, data: Arrays, side: str, threads: int) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(workload.model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, data)[0]
