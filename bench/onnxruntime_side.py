"""ONNX Runtime's side of the benchmarks, with all its graph optimisations."""

from collections.abc import Callable
from typing import Any

import onnxruntime
import serving
from workloads import Arrays, Workload


def prepare(workload: Workload, data: Arrays, side: str, threads: int) -> Callable[[], Any]:
    def open_model() -> serving.Run:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(1, threads // serving.callers_of(workload.name))
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = onnxruntime.InferenceSession(workload.model, options, providers=["CPUExecutionProvider"])
        return lambda feeds: session.run(None, feeds)

    if workload.kind == "serving":
        return serving.job(workload.name, data, open_model)
    run = open_model()
    return lambda: run(data)[0]
