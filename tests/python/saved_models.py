"""Saves a `Func`, and compares the file in ONNX Runtime with the `Func` in cotan."""

import cotan
import numpy as np
import onnx
from onnx_models import normal, run_in_onnx_runtime


def load(model):
    return cotan.load_onnx(model.SerializeToString())


def saved(func):
    """The file for a `Func`, once it has passed the standard's checker."""
    model = onnx.load_from_string(cotan.to_onnx(func))
    onnx.checker.check_model(model, full_check=True)
    return model


def assert_runs_alike(model, func, feeds, label=""):
    """ONNX Runtime gives for the file what cotan gives for the `Func`. A gradient gets a random cotangent."""
    graph = func.graph(feeds)
    if "d_output" in graph.inputs():
        feeds = feeds | {"d_output": normal(*graph.inputs()["d_output"].shape)}
    got = run_in_onnx_runtime(model, feeds)
    assert list(got) == list(graph.outputs())
    for (name, value), want in zip(got.items(), map(np.asarray, func.run_on("cpu", feeds)), strict=True):
        where = f"{label} {name} for {[each.shape for each in feeds.values()]}"
        assert value.shape == want.shape, where
        assert np.isfinite(want).all(), where
        np.testing.assert_allclose(value, want, 0, 1e-4 * np.abs(want).max(initial=1e-3), err_msg=where)


def assert_saved_alike(func, *trials):
    model = saved(func)
    for feeds in trials:
        assert_runs_alike(model, func, feeds)
    return model
