"""Real models as Core ML packages, replayed through coremltools, forward and with gradients."""

import numpy as np
import onnx
import pytest
import zoo
from coreml_replay import Package
from onnx_models import Runner


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize(("name", "exporter"), [("resnet18", "script"), ("minilm", "hub")])
def test_the_replay_is_close_to_reference(cotan, tmp_path, name, exporter, with_gradients):
    path, feeds, runner = zoo.onnx_file(name, exporter), zoo.inputs(name, 1, 16), Runner(cotan, tmp_path)
    flags = [word for key, x in feeds.items() for word in ("--shape", f"{key}={'x'.join(map(str, x.shape))}")]
    expected, weights = runner.run(path, feeds, "reference"), {}
    if with_gradients:
        stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
        weights = {key: x for key, x in stored.items() if x.dtype == np.float32 and x.ndim > 1}
        feeds["d_output"] = np.random.default_rng(1).standard_normal(next(iter(expected.values())).shape, np.float32)
        expected = runner.grad(path, feeds, weights, "reference")
        flags += ["--wrt", ",".join(weights)]
        assert len(expected) > 20

    cotan("convert", path, tmp_path / "model.mlpackage", *flags)
    found = Package(tmp_path / "model.mlpackage").run(feeds | weights)
    for key, wanted in expected.items():
        assert np.linalg.norm(found[key] - wanted) < 1e-3 * np.linalg.norm(wanted), key
