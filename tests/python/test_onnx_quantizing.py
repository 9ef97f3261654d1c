"""Quantized ONNX files are valid, and stay close to the float model in ONNX Runtime and in cotan."""

import json
from collections import Counter
from pathlib import Path

import cotan as package
import numpy as np
import onnx
import pytest
from onnx_models import make_model, normal, run_in_cotan, run_in_onnx_runtime

TOLERANCES = {"dynamic": 0.03, "static": 0.04, "q8_0": 0.02, "q4_0": 0.17}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def distance(got, expected):
    expected = expected.astype(np.float64)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def ops_of(model):
    return Counter(node.op_type for node in model.graph.node)


def quantize(model, feeds, method, tolerance=None):
    """Gives the new model and the report, after holding both runtimes and the report to the float model."""
    onnx.save(model, "float.onnx")
    samples = {"data" if method == "static" else "inputs": feeds}
    report = package.quantize_onnx(
        "float.onnx", "small.onnx", method if "_" in method else "int8", **samples, session="cpu"
    )
    small = onnx.load("small.onnx")
    onnx.checker.check_model(small, full_check=True)
    expected = run_in_onnx_runtime(model, feeds)
    theirs, ours = run_in_onnx_runtime(small, feeds), run_in_cotan(small, feeds)
    for output in report.outputs:
        name = output.name
        assert theirs[name].dtype == expected[name].dtype and theirs[name].shape == expected[name].shape
        assert max(distance(got[name], expected[name]) for got in (theirs, ours)) < (tolerance or TOLERANCES[method])
        assert output.relative_error == pytest.approx(distance(ours[name], expected[name]), rel=0.5)
    assert [output.name for output in report.outputs] == list(expected)
    return small, report


def perceptron(dtype=np.float32, opset=17):
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    stored = {"w": normal(40, 64) / 6, "b": normal(64), "v": normal(10, 64) / 8, "c": normal(10)}
    body = "p = MatMul(x, w) s = Add(p, b) r = Relu(s) y = Gemm<transB = 1>(r, v, c)"
    stored = {name: value.astype(dtype) for name, value in stored.items()}
    return make_model(body, f"{kind}[batch, 40] x", f"{kind}[batch, 10] y", opset, stored), {
        "x": normal(8, 40).astype(dtype)
    }


def residual_network(dtype=np.float32, opset=17):
    kind = "float" if dtype == np.float32 else "float16"
    stored = {"stem": normal(8, 3, 3, 3) / 5, "inner": normal(8, 8, 3, 3) / 8, "depthwise": normal(8, 1, 3, 3) / 3}
    stored |= {"gain": normal(8), "shift": normal(8, seed=1), "mean": normal(8, seed=2), "variance": normal(8) ** 2 + 1}
    stored |= {"bias": normal(8, seed=3), "head": normal(5, 16), "low": np.float32(0), "high": np.float32(2)}
    body = """
        a = Conv<pads = [1, 1, 1, 1]>(x, stem, bias)
        b = BatchNormalization(a, gain, shift, mean, variance)
        c = Relu(b)
        d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
        e = Conv<pads = [1, 1, 1, 1]>(d, inner)
        f = Add(e, d)
        g = Clip(f, low, high)
        h = Conv<pads = [1, 1, 1, 1], group = 8>(g, depthwise, bias)
        i = Concat<axis = 1>(g, h)
        j = AveragePool<kernel_shape = [2, 2]>(i)
        k = GlobalAveragePool(j)
        l = Flatten(k)
        y = Gemm<transB = 1>(l, head)"""
    stored = {name: value.astype(dtype) for name, value in stored.items()}
    model = make_model(body, f"{kind}[batch, 3, 8, 8] x", f"{kind}[batch, 5] y", opset, stored)
    return model, {"x": normal(8, 3, 8, 8).astype(dtype)}


@pytest.mark.parametrize("method", TOLERANCES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_products_are_quantized_and_the_interface_stays(method, dtype):
    model, feeds = perceptron(dtype)
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    small, report = quantize(model, feeds, method)
    assert [layer.format for layer in report.layers] == [method if "_" in method else "int8"] * 2
    assert ops_of(small)[{"dynamic": "MatMulInteger", "static": "QuantizeLinear"}.get(method, "MatMulNBits")] == 2
    assert (small.graph.input, small.graph.output) == (model.graph.input, model.graph.output)
    assert small.metadata_props == model.metadata_props and not {"w", "v"} & {t.name for t in small.graph.initializer}
    assert (report.bytes_before, report.bytes_after) == (model.ByteSize(), Path("small.onnx").stat().st_size)


@pytest.mark.parametrize(("dtype", "opset"), [(np.float32, 21), (np.float32, 11), (np.float16, 17)])
def test_a_calibrated_network_stays_in_bytes(dtype, opset):
    small, report = quantize(*residual_network(dtype, opset), "static")
    ops = ops_of(small)
    assert ops["QuantizeLinear"] == 10 and not {"BatchNormalization", "Relu", "Clip"} & set(ops)
    assert report.calibrated_rows == 8


def test_convolutions_are_dynamic_without_data():
    small, report = quantize(*residual_network(), "dynamic")
    assert ops_of(small)["ConvInteger"] == 2 and "BatchNormalization" not in ops_of(small)
    assert ["depthwise" in layer.reason for layer in report.layers] == [False, False, True, False]


@pytest.mark.parametrize("method", TOLERANCES)
@pytest.mark.parametrize(
    "body",
    [
        "y = Gemm<alpha = 0.5, beta = 2.0>(x, w, c)",
        "t = Transpose(x) y = Gemm<transA = 1, transB = 1>(t, w, x)",
        "t = Transpose(w) i = Identity(t) y = MatMul(x, i)",
        "f = Cast<to = 1>(half) y = MatMul(x, f)",
        "a = MatMul(x, w) b = Gemm(a, w, c) y = Gemm<transB = 1>(b, w)",
        "a = Gemm(x, w, c) y = BatchNormalization(a, c, c, c, positive)",
        "y = If(yes) <then_branch = t () => (float[n, 32] a) { a = MatMul(x, w) },"
        "             else_branch = e () => (float[n, 32] b) { b = Gemm(x, w, c) }>",
    ],
)
def test_every_spelling_of_a_product(method, body):
    stored = {"w": normal(32, 32) / 6, "c": normal(32), "positive": normal(32) ** 2 + 1, "yes": np.bool_(True)}
    model = make_model(body, "float[n, 32] x", "float[n, 32] y", 17, stored | {"half": normal(32, 32).astype("f2")})
    small, report = quantize(model, {"x": normal(8, 32)}, method)
    assert all(layer.format for layer in report.layers)
    assert not {"w", "half"} & {tensor.name for tensor in small.graph.initializer}


@pytest.mark.parametrize("method", TOLERANCES)
@pytest.mark.parametrize(("head", "width"), [("h = Transpose(table)", 64), ("h = Identity(copy)", 40)])
def test_a_tied_embedding_is_stored_once(method, head, width):
    table = normal(200, width)
    body = f"rows = Gather(table, ids) {head} y = MatMul(rows, h)"
    model = make_model(body, "int64[n, s] ids", "float[n, s, 200] y", 17, {"table": table, "copy": table.T})
    small, report = quantize(model, {"ids": np.arange(-8, 16).reshape(8, 3)}, method)
    assert [layer.format for layer in report.layers] == ["q8_0", "q8_0"]
    assert sum(np.prod(tensor.dims) >= table.size / 2 for tensor in small.graph.initializer) == 1


@pytest.mark.parametrize(
    ("method", "rows", "stored"), [("dynamic", 50, "int8"), ("q4_0", 50, "q8_0"), ("q4_0", 4100, "q4_0")]
)
def test_an_embedding_keeps_rows_of_any_size(method, rows, stored):
    table = normal(rows, 32) * np.logspace(-3, 3, rows, dtype=np.float32)[:, None]
    model = make_model("y = Gather(table, ids)", "int32[n] ids", "float[n, 32] y", 17, {"table": table})
    assert quantize(model, {"ids": np.int32([0, 1, 2, -rows])}, method)[1].layers[0].format == stored


@pytest.mark.parametrize("method", ["dynamic", "static"])
@pytest.mark.parametrize(("op", "shape"), [("MatMul", (64, 16)), ("Conv", (16, 64, 3, 3)), ("Conv", (16, 3, 3, 3))])
def test_the_largest_weights_and_activations_do_not_saturate(method, op, shape):
    x = np.ones((2, 64) if op == "MatMul" else (2, shape[1], 5, 5), np.float32)
    weights = np.where(normal(*shape) > -1, np.float32(1), np.float32(0.01))
    sizes = ", ".join("n" + "c" * axis for axis in range(x.ndim))
    model = make_model(f"z = {op}(x, w) y = Neg(z)", {"x": x}, f"float[{sizes}] y", 17, {"w": weights})
    quantize(model, {"x": x}, method, tolerance=0.015)


@pytest.mark.parametrize(
    "window",
    ["dilations = [1]", "dilations = [2]", "ceil_mode = 1", "ceil_mode = 1, count_include_pad = 1, pads = [1, 1]"],
)
def test_any_average_pool_runs_between_bytes(window):
    body = f"a = Conv<group = 2>(x, w) p = AveragePool<kernel_shape = [3], strides = [2], {window}>(a) y = Conv(p, v)"
    model = make_model(body, "float[n, 8, 10] x", "float[n, 4, t] y", 19, {"w": normal(6, 4, 3), "v": normal(4, 6, 1)})
    quantize(model, {"x": normal(8, 8, 10)}, "static")


@pytest.mark.parametrize("method", TOLERANCES)
def test_layers_inside_functions_are_found(method):
    function = '<domain: "local", opset_import: ["": 17]> Layer (a, m) => (r) { p = MatMul(a, m) r = Tanh(p) }'
    body, stored = "h = local.Layer(x, w) y = local.Layer(h, w)", {"w": normal(32, 32) / 6}
    model = make_model(body, "float[n, 32] x", "float[n, 32] y", 17, stored, function)
    assert len(quantize(model, {"x": normal(8, 32)}, method)[1].layers) == 2


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_outliers_cost_a_layer_its_fixed_range_only_if_the_output_feels_them(dtype):
    x, w = normal(8, 128), normal(128, 16) / 10
    x[:, 0], w[:32] = 300, 0
    stored = {"w": w, "v": w / 1000, "u": normal(128, 16, seed=1) / 10}
    body = (
        "n = Neg(x) t = Tanh(x) felt = MatMul(x, w) faint = MatMul(n, v) calm = MatMul(t, u) y = Sum(felt, faint, calm)"
    )
    kind = "float" if dtype == np.float32 else "float16"
    stored = {name: value.astype(dtype) for name, value in stored.items()}
    model = make_model(body, f"{kind}[batch, 128] x", f"{kind}[batch, 16] y", 17, stored)
    _, report = quantize(model, {"x": x.astype(dtype)}, "static")
    assert [layer.format for layer in report.layers] == ["q8_0", "int8", "int8"]


@pytest.mark.parametrize(("outlier", "stored_as"), [(0, "int8"), (300, "")])
def test_patches_stay_floats_if_the_output_is_sensitive_to_them(outlier, stored_as):
    bias = np.float32([outlier] + [0] * 15)
    stored = {"f": normal(16, 3, 2, 2) / 4, "b": bias, "c": -bias.reshape(16, 1, 1), "w": normal(64, 8)}
    body = "p = Conv<strides = [2, 2]>(x, f, b) s = Add(p, c) t = Flatten(s) y = MatMul(t, w)"
    model = make_model(body, "float[batch, 3, 4, 4] x", "float[batch, 8] y", 17, stored)
    _, report = quantize(model, {"x": normal(8, 3, 4, 4)}, "static")
    assert [layer.format for layer in report.layers] == [stored_as, "int8"]


def test_a_dead_channel_keeps_its_bias():
    weights = normal(4, 8, 1, 1) * np.float32([1, 1e-12, 0, 1]).reshape(4, 1, 1, 1)
    stored = {"w": weights, "b": np.float32([0, 9, -9, 0])}
    model = make_model("z = Conv(x, w, b) y = Neg(z)", "float[n, 8, 2, 2] x", "float[n, 4, 2, 2] y", 17, stored)
    quantize(model, {"x": normal(8, 8, 2, 2)}, "static")


def test_a_dead_neuron_keeps_its_bias():
    stored = {"w": normal(16, 8) * np.float32([1, 0] * 4), "b": np.float32([0, 9] * 4), "v": normal(8, 4)}
    body = "p = MatMul(x, w) s = Add(p, b) r = Relu(s) y = MatMul(r, v)"
    quantize(make_model(body, "float[n, 16] x", "float[n, 4] y", 17, stored), {"x": normal(8, 16)}, "static")


def test_an_old_file_lists_its_weights_as_inputs():
    model, feeds = perceptron(opset=9)
    model.ir_version = 3
    for tensor in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    for method in "static", "q4_0":
        assert [info.name for info in quantize(model, feeds, method)[0].graph.input] == ["x"]
    with pytest.raises(package.Error, match="needs opset 11, but it has 9; give data"):
        quantize(model, feeds, "dynamic")


@pytest.mark.parametrize(("batch", "rows", "used"), [("n", 21, 21), ("n", 2000, 512), (1, 5, 5), (4, 10, 8)])
def test_calibration_takes_rows_from_all_over_the_data(batch, rows, used):
    onnx.save(make_model("y = MatMul(x, w)", f"float[{batch}, 16] x", stored={"w": normal(16, 8)}), "float.onnx")
    data = {"x": normal(rows, 16) * np.linspace(0.1, 10, rows, dtype=np.float32)[:, None], "labels": np.arange(rows)}
    report = package.quantize_onnx("float.onnx", "small.onnx", "int8", data=data, session="cpu")
    assert (report.calibrated_rows, report.measured_rows) == (used, used)
    assert report.outputs[0].relative_error < 0.04


@pytest.mark.parametrize(
    ("body", "weights", "data", "message"),
    [
        ("y = Relu(x)", normal(16, 16), {}, "nothing to quantize: no MatMul"),
        ("y = MatMul(w, x)", normal(16, 16), {}, "nothing to quantize.*left operand"),
        ("y = MatMul(x, w)", normal(2, 16, 16), {}, "nothing to quantize.*batch of matrices"),
        ("y, s, z = DynamicQuantizeLinear(x)", normal(2), {}, "already quantized"),
        ("y = MatMul(x, w)", normal(16, 16) * np.inf, {}, 'must be finite, but "w" holds'),
        ("y = MatMul(x, w)", normal(16, 16), {"z": normal(2)}, 'lacks the model\'s input "x"'),
        ("y = MatMul(x, w)", normal(16, 16), {"x": normal(2, 16) * np.nan}, '"x" reaches -?nan'),
        ("y = MatMul(x, w)", normal(16, 16), {"x": normal(0, 16)}, "no rows"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(body, weights, data, message):
    onnx.save(make_model(body, "float[n, 16] x", stored={"w": weights}), "float.onnx")
    with pytest.raises(package.Error, match=message):
        package.quantize_onnx("float.onnx", "small.onnx", "int8", data=data, session="cpu")
    assert not Path("small.onnx").exists()


def test_the_command_reports_what_it_did_and_what_it_measured_on(cotan):
    model, feeds = residual_network()
    onnx.save(model, "float.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    np.savez("data.npz", x=feeds["x"].astype(np.float64), labels=np.arange(8))
    words = ["convert", "float.onnx", "small.onnx", "--device", "cpu", "--quantize"]
    shown = cotan(*words, "q4_0").stdout
    assert "1 row of made-up inputs" in shown and "only int8 quantizes convolutions" in shown
    report = json.loads(cotan(*words, "int8", "--data", "data.npz", "--json").stdout)
    assert (report["method"], report["measured_on"], report["measured_rows"]) == ("static", "data", 8)
    assert report["bytes_before"] == sum(Path(name).stat().st_size for name in ("float.onnx", "weights"))
    assert 0 < report["outputs"][0]["relative_error"] < TOLERANCES["static"]
    assert "int8, q8_0 or q4_0" in cotan(*words, "q4_k", status=2).stderr


def test_the_command_supplies_inputs_that_the_data_lacks(cotan):
    body = "i = Add(input_ids, token_type_ids) rows = Gather(table, i) y = MatMul(rows, w)"
    inputs = "int64[n, s] input_ids, int64[n, s] token_type_ids"
    onnx.save(make_model(body, inputs, stored={"table": normal(20, 16), "w": normal(16, 4)}), "model.onnx")
    np.savez("data.npz", input_ids=np.arange(20).reshape(10, 2))
    done = cotan("convert", "model.onnx", "small.onnx", "--quantize", "int8", "--data", "data.npz", "--device", "cpu")
    assert "supplying zeros" in done.stderr and "calibrated on 10 rows" in done.stdout


@pytest.mark.parametrize(
    ("body", "inputs", "cause"),
    [
        ("k = Sub(i, far) y = Gather(w, k)", "int64[n] i", "out of range"),
        ("r = Log(x) y = MatMul(r, w)", "float[n, 32] x", "no output is finite"),
    ],
)
def test_made_up_inputs_that_do_not_suit_the_model_measure_nothing(cotan, body, inputs, cause):
    onnx.save(make_model(body, inputs, stored={"w": normal(32, 32), "far": np.int64(1000)}), "float.onnx")
    done = cotan("convert", "float.onnx", "small.onnx", "--quantize", "q8_0", "--device", "cpu")
    assert "not measured" in done.stderr and cause in done.stderr and "% off" not in done.stdout
    assert Path("small.onnx").exists()


@pytest.mark.parametrize("method", ["q8_0", "q4_0"])
def test_check_allows_for_rounded_activations(cotan, method):
    quantize(*perceptron(), method)
    words = ["check", "small.onnx", "--device", "cpu", "--grad"]
    cotan(*words)
    assert "first at quantized_matmul" in cotan(*words, "--tolerance", 1e-4, status=1).stdout


@pytest.mark.parametrize(
    "coding", ["q, step, zero = DynamicQuantizeLinear(h)", "step = Identity(one) q = QuantizeLinear(h, step)"]
)
def test_check_allows_for_a_code_that_rounding_decides(cotan, coding):
    # Each row sums to a half but for rounding, which f32 and reference's f64 sums do differently.
    x = normal(200, 64)
    x += (0.5 - x.sum(1, keepdims=True)) / 64
    x[0] = 255 / 64  # so that the range has steps of 1
    np.save("x.npy", x)
    body = f"h = MatMul(x, w) {coding} y = DequantizeLinear(q, step)"
    stored = {"w": np.ones((64, 2), np.float32), "one": np.float32(1)}
    onnx.save(make_model(body, "float[n, 64] x", stored=stored), "model.onnx")
    words = ["check", "model.onnx", "--input", "x.npy", "--device", "cpu"]
    assert "which rounding explains" in cotan(*words).stdout
    assert "diverges" in cotan(*words, "--tolerance", 0.001, status=1).stdout


def test_the_float_model_is_never_replaced_by_its_quantized_form(cotan):
    onnx.save(perceptron()[0], "float.onnx")
    before = Path("float.onnx").read_bytes()
    Path("link.onnx").symlink_to("float.onnx")
    for output in "float.onnx", "link.onnx":
        assert "over itself" in cotan("convert", "float.onnx", output, "--quantize", "int8", status=None).stderr
    assert Path("float.onnx").read_bytes() == before
