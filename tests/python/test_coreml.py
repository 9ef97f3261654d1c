"""`cotan convert` to Core ML, and that the replay which proves the writer notices a wrong package."""

import contextlib

import numpy as np
import pytest
from coreml_replay import Package, model_file, operations_of, read_spec
from onnx_models import Runner, assert_close, make_model, normal

FEEDS = {"x": normal(2, 4, 6, 6)}
MODEL = make_model(
    "c = Conv <pads = [1, 1, 1, 1]> (x, w) e = Exp (c) s = Add (e, e) y = Log (s)",
    FEEDS,
    stored={"w": normal(4, 4, 3, 3) / 6},
)


@pytest.fixture
def runner(cotan, tmp_path):
    return Runner(cotan, tmp_path)


def convert(runner, *flags):
    runner.cotan("convert", runner.save(MODEL), runner.folder / "model.mlpackage", *flags)
    return runner.folder / "model.mlpackage"


@contextlib.contextmanager
def editing(package):
    spec = read_spec(package)
    yield spec
    model_file(package).write_bytes(spec.SerializeToString())


def find(spec, op_type):
    (op,) = (op for op in operations_of(spec) if op.type == op_type)
    return op


def test_frozen_weights_are_stored_and_differentiated_ones_are_inputs(runner):
    forward = Package(convert(runner))
    assert list(forward.inputs) == ["x"]
    assert_close(forward.run(FEEDS), runner.run(MODEL, FEEDS, "reference"))

    gradient = Package(convert(runner, "--wrt", "x,w"))
    assert set(gradient.inputs) == {"x", "w", "d_output"}
    found = gradient.run(FEEDS | {"w": normal(4, 4, 3, 3) / 6})
    assert_close(found, runner.grad(MODEL, FEEDS, ["x", "w"], "reference"))


def test_mixed_precision_convolves_in_f16(runner):
    package = Package(convert(runner, "--wrt", "x", "--precision", "mixed"))
    found = package.run(FEEDS)
    assert {op.x.val.dtype for op in package.steps if op.op_type.startswith("conv")} == {np.dtype(np.float16)}
    assert_close(found, runner.grad(MODEL, FEEDS, ["x"], "reference"), 1e-2)


def test_a_type_that_core_ml_lacks_is_refused_and_nothing_is_written(runner):
    done = runner.cotan("convert", runner.save(MODEL), runner.folder / "m.mlpackage", "--precision", "f64", status=1)
    assert "Core ML has no f64" in done.stderr
    assert [path.name for path in runner.folder.iterdir()] == ["model.onnx"]


def test_a_log_without_its_epsilon_is_noticed(runner):
    package = convert(runner)
    with editing(package) as spec:
        del find(spec, "log").inputs["epsilon"]
    with pytest.raises(AssertionError, match=r"log .* lacks \['epsilon'\]"):
        Package(package)


def test_a_convolution_in_place_of_its_transpose_is_noticed(runner):
    """The padding keeps the shape, so only the values can tell."""
    package, expected = convert(runner, "--wrt", "x"), runner.grad(MODEL, FEEDS, ["x"], "reference")
    assert_close(Package(package).run(FEEDS), expected)
    with editing(package) as spec:
        op = find(spec, "conv_transpose")
        op.type = "conv"
        del op.inputs["output_shape"]
        op.inputs["pad_type"].CopyFrom(next(op for op in operations_of(spec) if op.type == "conv").inputs["pad_type"])
        (padding,) = (
            each for each in operations_of(spec) if each.outputs[0].name == op.inputs["pad"].arguments[0].name
        )
        padding.attributes["val"].immediateValue.tensor.ints.values[:] = [2] * 4
    found = Package(package).run(FEEDS)
    with pytest.raises(AssertionError, match="grad.x"):
        assert_close(found, expected)


def test_an_output_that_the_description_misnames_is_noticed(runner):
    package = convert(runner)
    with editing(package) as spec:
        spec.description.output[0].name = "other"
    with pytest.raises(AssertionError):
        Package(package)
