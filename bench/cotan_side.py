"""cotan's side of serving and of 8-bit models, through its Python package, so that the same code drives every side."""

from collections.abc import Callable
from typing import Any

import cotan
import serving
from workloads import Arrays, Workload


def prepare(workload: Workload, data: Arrays, side: str, threads: int) -> Callable[[], Any]:
    def open_model() -> serving.Run:
        model, session = cotan.load_onnx(workload.model), cotan.Session("cpu", threads=threads)
        return lambda feeds: model.run_on(session, feeds)

    if workload.kind == "serving":
        return serving.job(workload.name, data, open_model)
    run = open_model()
    return lambda: run(data)[0]
