"""Saved models pass the standard's checker, and give cotan's numbers in ONNX Runtime at sizes not seen before."""

import os
import subprocess

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx_models import Runner, assert_close, make_model, normal, run_in_onnx_runtime


@pytest.fixture
def runner(cotan, tmp_path):
    return Runner(cotan, tmp_path)


def convert(runner, model, *flags):
    runner.cotan("convert", runner.save(model), runner.folder / "saved.onnx", *flags)
    return onnx.load(runner.folder / "saved.onnx")


def test_an_imported_model_is_saved_as_it_came(runner):
    functions = '<domain: "local", opset_import: ["": 21]> Double (a) => (b) { b = Add(a, a) }'
    body = """["product"] h = MatMul(x, w) unused = Neg(h) d = local.Double(h) c = Constant<value_floats = [1.0, 2.0]>()
              e = DequantizeLinear(nibbles, c) y = If(flag) <then_branch = t () => (a) { a = Elu<alpha = 0.5>(d) },
              else_branch = e () => (b) { b = Pad<mode = "edge">(d, pads) }>"""
    stored = {"w": normal(3, 400), "pads": [0, 0, 0, 0]}
    model = make_model(body, "float[batch, 3] x, bool flag", "float[batch, 400] y", stored=stored, functions=functions)
    model.graph.initializer.append(onnx.helper.make_tensor("nibbles", onnx.TensorProto.INT4, [1, 2], b"\x9f", raw=True))
    model.producer_name, model.doc_string, model.model_version = "someone", "about the model", 7
    model.graph.doc_string = model.graph.node[0].doc_string = model.graph.initializer[0].doc_string = "about this"
    onnx.helper.set_model_props(model, {"labels": "cat, dog"})
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", onnx.TensorProto.FLOAT, ["batch", 400]))
    saved = convert(runner, model)
    assert onnx.printer.to_text(saved.graph) == onnx.printer.to_text(model.graph)
    assert sorted(map(str, saved.opset_import)) == sorted(map(str, model.opset_import))
    for part in ["initializer", "input", "output", "value_info", "doc_string"]:
        assert getattr(saved.graph, part) == getattr(model.graph, part)
    for part in ["ir_version", "producer_name", "doc_string", "model_version", "metadata_props", "functions"]:
        assert getattr(saved, part) == getattr(model, part)
    assert saved.graph.node[0].doc_string == "about this"


def test_a_model_that_takes_only_one_size_is_still_saved(runner):
    model = make_model("y = Add(x, table)", "float[batch, length] x", stored={"table": normal(1, 197)})
    assert convert(runner, model).graph.initializer == model.graph.initializer


# The nodes, the inputs with dynamic axes, and the weights. All floats are differentiated.
GRADIENTS = {
    "a CNN": (
        """c = Conv<strides = [2, 2], pads = [1, 1, 1, 1], group = 2>(x, w, b) r = HardSwish(c)
           m = MaxPool<kernel_shape = [2, 2]>(r) d = Conv<dilations = [2, 1], pads = [2, 0, 2, 0]>(m, v)
           y = GlobalAveragePool(d)""",
        "float[batch, 4, height, width] x",
        {"x": normal(4, 4, 16, 9)},
        {"w": normal(6, 2, 3, 3), "b": normal(6), "v": normal(2, 6, 2, 1)},
    ),
    "pools, norms and resizing": (
        """a = AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1]>(x) t = ConvTranspose<strides = [2]>(a, w)
           n = GroupNormalization<num_groups = 2>(t, g, b) s = Constant<value_floats = [1.0, 1.0, 1.5]>()
           r = Resize<mode = "linear">(n, "", s) y = Softplus(r)""",
        "float[batch, 3, 9] x",
        {"x": normal(4, 3, 9)},
        {"w": normal(3, 4, 3), "g": normal(4), "b": normal(4, seed=1)},
    ),
    "a transformer": (
        """e = Gather(words, ids) zero = Constant<value_int = 0>() one = Constant<value_int = 1>() sizes = Shape(ids)
           length = Gather(sizes, one) positions = Range(zero, length, one) p = Gather(places, positions) h = Add(e, p)
           n = LayerNormalization(h, g) q = MatMul(n, w)
           a = Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(q, n, n) f = Gelu(a) y = LogSoftmax(f)""",
        "int64[batch, length] ids",
        {"ids": np.arange(4 * 16).reshape(4, 16) % 7},
        {"words": normal(7, 8), "places": normal(32, 8), "g": normal(8), "w": normal(8, 8)},
    ),
    "slices, sorts and sums": (
        """a = Constant<value_ints = [-2]>() b = Constant<value_ints = [0]>() c = Constant<value_ints = [1]>()
           k = Constant<value_ints = [3]>() s = Slice(x, a, b, c, a) j = Concat<axis = 1>(s, x) t, i = TopK(j, k)
           axis = Constant<value_int = 0>() r = CumSum(t, axis) m = ReduceMax(x, c) q = Sinh(m) y = Mul(r, q)""",
        "float[batch, 7] x",
        {"x": normal(4, 7)},
        {},
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_graph_keeps_its_dynamic_axes(runner, name):
    body, inputs, feeds, stored = GRADIENTS[name]
    model = make_model(body, inputs, opset=23, stored=stored)
    wrt = [*stored, *(key for key, value in feeds.items() if value.dtype.kind == "f")]
    saved = convert(runner, model, "--wrt", ",".join(wrt))
    onnx.checker.check_model(saved, full_check=True)
    assert saved.graph.input[0] == model.graph.input[0]
    feeds = feeds | {"d_output": normal(*runner.run(model, feeds)["y"].shape)}
    assert_close(run_in_onnx_runtime(saved, feeds), runner.grad(model, feeds, wrt))


def test_what_the_library_saves_runs_in_onnx_runtime(command, tmp_path):
    """The C++ tests leave each model that they save, with inputs and cotan's outputs for them."""
    environment = os.environ | {"COTAN_KEEP_SAVED_MODELS": str(tmp_path)}
    subprocess.run([command.with_name("cotan_tests"), "--gtest_filter=SaveOnnx.*"], env=environment, check=True)
    paths = sorted(tmp_path.glob("*.onnx"))
    assert len(paths) >= 8
    for path in paths:
        onnx.checker.check_model(path, full_check=True)
        feeds, expected = (
            safetensors.numpy.load_file(path.with_suffix(f".{role}.safetensors")) for role in ["in", "out"]
        )
        got = run_in_onnx_runtime(onnx.load(path), feeds)
        assert got.keys() == expected.keys(), path.name
        assert_close(got, expected)
