"""OpenVINO's side of the benchmarks, with static shapes and pinned to f32."""

import sys
from collections.abc import Callable
from typing import Any

from workloads import Arrays, Workload

# Importing OpenVINO sends a usage report through this package, unless it is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402


def prepare(workload: Workload, data: Arrays, side: str, threads: int) -> Callable[[], Any]:
    core = openvino.Core()
    model = core.read_model(workload.model)
    model.reshape({name: list(array.shape) for name, array in data.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(data, share_inputs=True, share_outputs=True)[0]
