"""OpenVINO's side of the benchmarks, pinned to f32, and with static shapes but for serving."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import serving
from workloads import Arrays, Workload

# Importing OpenVINO sends a usage report through this package, unless it is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402


def settings(threads: int, hint: str = "LATENCY") -> dict[str, Any]:
    return {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": hint, "INFERENCE_NUM_THREADS": threads}


def open_dynamic(workload: Workload, threads: int) -> serving.Run:
    hint = "THROUGHPUT" if serving.callers_of(workload.name) > 1 else "LATENCY"
    compiled = openvino.Core().compile_model(workload.model, "CPU", settings(threads, hint))
    caller = threading.local()

    def run(feeds: dict[str, Any]) -> list[Any]:
        if not hasattr(caller, "request"):
            caller.request = compiled.create_infer_request()
        return list(caller.request.infer(feeds, share_inputs=True).to_tuple())

    return run


def prepare(workload: Workload, data: Arrays, side: str, threads: int) -> Callable[[], Any]:
    if workload.kind == "serving":
        return serving.job(workload.name, data, lambda: open_dynamic(workload, threads))
    core = openvino.Core()
    model = core.read_model(workload.model)
    model.reshape({name: list(array.shape) for name, array in data.items()})
    request = core.compile_model(model, "CPU", settings(threads)).create_infer_request()
    return lambda: request.infer(data, share_inputs=True, share_outputs=True)[0]
