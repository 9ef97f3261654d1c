"""Which stored tensors are weights to train, as `cotan inspect` shows them."""

import json

import numpy as np
import onnx
import pytest
from onnx_models import Runner, assert_close, make_model, normal


@pytest.fixture
def parameters(cotan, tmp_path):
    def inspect(model):
        shown = json.loads(cotan("inspect", Runner(cotan, tmp_path).save(model), "--json").stdout)
        return {parameter["name"]: parameter for parameter in shown["parameters"]}

    return inspect


def trainable(found):
    return {name for name, parameter in found.items() if parameter["trainable"]}


def test_a_cnn_trains_neither_its_statistics_nor_what_standardises_its_input(parameters):
    body = """centred = Sub(x, mean) scaled = Mul(centred, inverse_std) c = Conv(scaled, w, bias)
              n = BatchNormalization(c, gamma, beta, running_mean, running_var) bounded = Clip(n, zero, six)
              big = Resize(bounded, "", scales) y = Mul(big, layer_scale)"""
    stored = {"mean": normal(1, 3, 1, 1), "inverse_std": normal(3, 1, 1), "w": normal(2, 3, 1, 1), "bias": normal(2)}
    stored |= {
        "gamma": np.ones(2, "f"),
        "beta": np.zeros(2, "f"),
        "running_mean": normal(2),
        "running_var": np.ones(2, "f"),
    }
    stored |= {"zero": np.float32(0), "six": np.float32(6), "scales": np.array([1, 1, 2, 2], "f")}
    found = parameters(make_model(body, "float[n, 3, 4, 4] x", stored=stored | {"layer_scale": normal(2, 1, 1)}))
    assert trainable(found) == {"w", "bias", "gamma", "beta", "layer_scale"}
    assert {name: parameter["note"] for name, parameter in found.items() if not parameter["trainable"]} == {
        "mean": "only standardises an input",
        "inverse_std": "only standardises an input",
        "running_mean": "batch-norm statistics",
        "running_var": "batch-norm statistics",
    }


def test_a_zero_that_is_spread_into_an_absent_bias_is_no_weight(parameters):
    body = """zero = Constant<value = float {0}>() typed = CastLike(zero, x) count = Shape<end = 1>(w)
              bias = Expand(typed, count) y = Conv(x, w, bias)"""
    assert list(parameters(make_model(body, "float[n, 3, 4, 4] x", stored={"w": normal(2, 3, 1, 1)}))) == ["w"]


def test_a_transformer_trains_no_masks_tables_or_scalars(parameters):
    body = """e = Gather(words, ids) h = Add(e, places) length = Shape<start = 1>(ids)
              c = Slice(cos, zero, length) r = Mul(h, c) t = Transpose<perm = [0, 2, 1]>(r) s = MatMul(r, t)
              scaled = Mul(s, factor) hidden = Add(scaled, causal) kept = Mul(hidden, keep) stable = Add(kept, eps)
              p = Cast<to = 1>(ids) column = Unsqueeze(p, two) angles = Mul(column, frequencies)
              sines = Sin(angles) cosines = Cos(angles) y = Sum(stable, sines, cosines)"""
    stored = {"words": normal(9, 6), "places": np.zeros((4, 6), "f"), "zero": [0], "two": [2]}
    stored |= {"cos": np.cos(np.arange(16)[:, None] * 0.5 ** np.arange(6)).astype("f"), "frequencies": normal(4)}
    stored |= {"factor": np.array([0.125], "f"), "eps": np.float32(1e-5), "keep": np.tri(4, dtype="f")}
    stored |= {"causal": np.triu(np.full((4, 4), np.finfo("f").min), 1)}
    found = parameters(make_model(body, "int64[n, 4] ids", stored=stored))
    assert trainable(found) == {"words", "places"}
    assert [found[name]["note"] for name in ["causal", "keep"]] == ["a mask"] * 2
    assert all("rotary" in found[name]["note"] for name in ["cos", "frequencies"])
    assert found.keys().isdisjoint(["factor", "eps", "zero"])


def test_frequencies_are_not_trained_when_positions_come_from_a_shape(parameters):
    body = """n = Size(x) i = Range(zero, n, one) p = Cast<to = 1>(i) angles = Mul(p, frequencies) c = Cos(angles)
              turned = Mul(x, c) y = MatMul(turned, w)"""
    stored = {"zero": 0, "one": 1, "frequencies": normal(3, 1), "w": normal(4, 2)}
    assert trainable(parameters(make_model(body, "float[4] x", stored=stored))) == {"w"}


def test_weights_may_sit_in_constant_nodes(parameters):
    body = """w = Constant<value = float[2, 2] {1, 2, 3, 4}>() b = Constant<value = float[2] {0, 0}>()
              half = Constant<value = float {0.5}>() h = Gemm(x, w, b) y = Mul(h, half)"""
    assert trainable(parameters(make_model(body, "float[n, 2] x"))) == {"w", "b"}


def test_ones_and_zeros_that_stand_in_for_a_norms_weights_are_not_trained(parameters):
    body = """ones = Constant<value = float[2] {1, 1}>() h = MatMul(x, w) n = LayerNormalization(h, ones)
              grouped = Reshape(n, shape) y = InstanceNormalization(grouped, unit, nothing)"""
    stored = {"w": normal(2, 2), "shape": [1, 2, -1], "unit": np.ones(2, "f"), "nothing": np.zeros(2, "f")}
    assert trainable(parameters(make_model(body, "float[3, 2] x", stored=stored))) == {"w"}


def test_the_single_bias_of_a_regression_is_a_weight(parameters):
    stored = {"w": normal(3, 1), "b": normal(1), "v": normal(1, 1), "c": normal(1)}
    model = make_model("p = MatMul(x, w) h = Add(b, p) y = Gemm(h, v, c)", "float[n, 3] x", stored=stored)
    assert trainable(parameters(model)) == stored.keys()


def test_a_linear_model_is_not_mistaken_for_standardising(parameters):
    stored = {"w": normal(3), "b": normal(3, seed=1)}
    assert trainable(parameters(make_model("p = Mul(x, w) y = Add(p, b)", "float[n, 3] x", stored=stored))) == {
        "w",
        "b",
    }


def test_a_tied_copy_is_an_alias_and_a_merged_vector_a_parameter(parameters):
    body = """e = Gather(words, ids) copy = Identity(gain) a = LayerNormalization(e, gain) h = MatMul(a, other)
              b = LayerNormalization(h, copy) y = MatMul(b, head)"""
    stored = {"words": normal(9, 4), "head": normal(9, 4).T.copy(), "other": normal(4, 4), "gain": np.ones(4, "f")}
    found = parameters(make_model(body, "int64[n] ids", stored=stored))
    assert trainable(found) == found.keys() == {"words", "other", "gain", "copy"}
    assert (found["words"]["note"], found["words"]["aliases"]) == ('tied to "head"', ["head"])
    assert found["other"]["note"] == found["gain"]["note"] == ""


def test_a_weight_is_known_by_its_node_and_its_module(parameters):
    body = """t = Transpose(a) ["/layer1/layer1.0/query/MatMul"] h = MatMul(x, t) ["node_7"] y = MatMul(h, b)"""
    model = make_model(body, "float[n, 2] x", stored={"a": normal(2, 2), "b": normal(2, 3)})
    scopes = "['', 'encoder', 'encoder.value', 'linear_1']"
    model.graph.node[2].metadata_props.append(
        onnx.StringStringEntryProto(key="pkg.torch.onnx.name_scopes", value=scopes)
    )
    found = parameters(model)
    assert found["a"]["aliases"] == ["/layer1/layer1.0/query/MatMul", "layer1.0.query"]
    assert found["b"]["aliases"] == ["node_7", "encoder.value"]


def test_any_stored_float_can_be_differentiated(cotan, tmp_path):
    x, mask = normal(2, 2), np.tri(2, dtype="f")
    body = "shift = Constant<value = float {2}>() a = Mul(x, factor) b = Mul(a, mask) y = Add(b, shift)"
    model = make_model(body, {"x": x}, stored={"factor": np.float32(3), "mask": mask})
    runner = Runner(cotan, tmp_path)
    got = runner.grad(model, {"x": x}, ["factor", "mask", "shift"])
    assert_close(got, {"grad.factor": (x * mask).sum(), "grad.mask": 3 * x, "grad.shift": 4.0})
    assert '"factor"' in runner.call("grad", model, {"x": x}, "--wrt", "facter", status=1)
