"""Quantized models: their integer products are exact under every policy, and gradients pass through them."""

import re

import cotan
import numpy as np
import onnx
import pytest
from onnx_models import make_model, normal, run_in_cotan, run_in_onnx_runtime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

DEVICES = [device for device in ("cpu", "reference", "gpu", "mlx", "cuda") if cotan.is_available(device)]
POLICIES = ["f32", "tf32", "mixed", "mixed-bf16"]


def codes(*shape):
    return np.random.default_rng(shape).integers(100, 255, shape, np.uint8, endpoint=True)


ZEROS = {"x_zero": np.uint8(3), "w_zero": np.uint8(7)}
PRODUCTS = {
    "a long matmul": ("MatMulInteger", codes(2, 3, 700), codes(700, 5)),
    "a convolution that suits Winograd": (
        "ConvInteger<pads = [1, 1, 1, 1]>",
        codes(1, 24, 24, 24),
        codes(32, 24, 3, 3),
    ),
    "deep groups": (
        "ConvInteger<group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>",
        codes(2, 100, 6, 7),
        codes(4, 50, 3, 2),
    ),
    "a depthwise convolution": (
        'ConvInteger<group = 4, auto_pad = "SAME_UPPER">',
        codes(2, 4, 5, 5),
        codes(8, 1, 2, 3),
    ),
    "a long window": ("ConvInteger<strides = [3]>", codes(1, 1, 310), codes(2, 1, 300)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_integer_products_are_exact(name):
    op, x, w = PRODUCTS[name]
    model = make_model(f"y = {op}(x, w, x_zero, w_zero)", {"x": x}, stored={"w": w, **ZEROS})
    want = run_in_onnx_runtime(model, {"x": x})["y"]
    for device in DEVICES:
        for policy in POLICIES:
            got = run_in_cotan(model, {"x": x}, device, policy)["y"]
            np.testing.assert_array_equal(got, want, f"{device} {policy}", strict=True)


MODELS = {
    "perceptron": (
        "a = MatMul(x, w) b = Add(a, bias) c = Sigmoid(b) d = Mul(b, c) y = MatMul(d, u)",
        normal(4, 300),
        {"w": normal(300, 8) / 17, "bias": normal(8), "u": normal(8, 3)},
    ),
    "convolutions": (
        """a = Conv<pads = [1, 1, 1, 1]>(x, w, bias) b = Relu(a) c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
           d = Conv<group = 2>(c, u) e = LeakyRelu<alpha = 0.5>(d) f = Concat<axis = 1>(c, e)
           g = AveragePool<kernel_shape = [2, 2]>(f) h = GlobalAveragePool(g) i = Flatten(h)
           y = Gemm<transB = 1>(i, head, offset)""",
        normal(2, 3, 8, 8),
        {
            "w": normal(4, 3, 3, 3) / 5,
            "bias": normal(4),
            "u": normal(4, 2, 1, 1),
            "head": normal(3, 8),
            "offset": normal(3),
        },
    ),
    "attention": (
        """a = MatMul(x, w) b = Reshape(a, shape) q, k = Split<axis = 2, num_outputs = 2>(b)
           t = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, q)""",
        normal(6, 8),
        {"w": normal(8, 8) / 4, "shape": np.int64([2, 3, 8])},
    ),
}


class Samples(quantization.CalibrationDataReader):
    """They reach a little further than `x`, since a value that saturates has no gradient."""

    def __init__(self, x):
        self.batches = iter([{"x": x}, {"x": x * 1.2}])

    def get_next(self):
        return next(self.batches, None)


def quantized(model, x, form, path, **choices):
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, weight_type=QuantType.QUInt8)
    else:
        options = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8, "per_channel": True}
        quantization.quantize_static(model, path, Samples(x), QuantFormat[form], **options | choices)
    return onnx.load(path)


def input_gradient(model, x, cotangent, policy="f32"):
    graph = cotan.grad_with_loss(cotan.load_onnx(model.SerializeToString()).graph({"x": x}), ["x"])
    return np.asarray(cotan.Session("cpu", policy=policy).compile(graph).run({"x": x, "d_output": cotangent})[-1])


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("name", MODELS)
def test_values_are_onnx_runtimes_and_gradients_are_near_the_float_models(name, form, tmp_path):
    body, x, stored = MODELS[name]
    original = onnx.shape_inference.infer_shapes(make_model(body, {"x": x}, stored=stored))
    onnx.save(original, tmp_path / "float.onnx")
    model = quantized(tmp_path / "float.onnx", x, form, tmp_path / "quantized.onnx")
    y = run_in_onnx_runtime(model, {"x": x})["y"]
    assert distance(run_in_cotan(model, {"x": x})["y"], y) < 0.02
    # So small that it would vanish in f16 once the scales have multiplied it.
    cotangent = normal(*y.shape) / 1000
    for policy in ("f32", "mixed"):
        assert distance(input_gradient(model, x, cotangent, policy), input_gradient(original, x, cotangent)) < 0.05


def test_a_choice_between_quantized_values_is_onnx_runtimes():
    feeds = {"some": np.arange(6) % 2 > 0, "a": codes(2, 6), "b": codes(6)}
    stored = {"s": np.float32(0.3), "t": np.float32(0.17), **ZEROS}
    model = make_model(
        "y = com.microsoft.QLinearWhere(some, a, s, x_zero, b, t, w_zero, s, w_zero)", feeds, stored=stored
    )
    np.testing.assert_array_equal(run_in_cotan(model, feeds)["y"], run_in_onnx_runtime(model, feeds)["y"], strict=True)


def test_dynamic_quantization_keeps_the_gradient_of_its_extremes():
    x = np.float32([-1, 0.3, 1])
    model = make_model("q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero)", {"x": x})
    np.testing.assert_allclose(input_gradient(model, x, np.ones_like(x)), 1, 1e-6)


@pytest.mark.parametrize(
    "body",
    [
        "b = Pad(a, pads, zero)",
        "b = Gather<axis = 1>(a, places)",
        'b = Resize(a, "", scales)',
        "t = Transpose(a) b = Concat<axis = 0>(t, t)",
        "high = Greater(a, zero) b = Where(high, a, zero)",
        "b = Max(a, zero)",
        "t = Gather<axis = 1>(a, places) b = ScatterElements(a, rows, t)",
    ],
)
def test_gradients_follow_quantized_values_wherever_they_are_moved(body):
    x = np.float32([[-2, 1, 3], [4, -1, 2]])
    stored = {"pads": np.int64([1, 0, 0, 2]), "places": np.int32([2, 2, 0]), "scales": np.float32([2, 1])}
    stored["rows"] = np.int32([[0, 1, 1], [1, 0, 0]])
    ends = f"a = QuantizeLinear(x, scale, zero) {body} y = DequantizeLinear(b, scale, zero)"
    model = make_model(ends, {"x": x}, stored=stored | {"scale": np.float32(0.5), "zero": np.uint8(9)})
    original = make_model(f"a = Identity(x) {body} y = Identity(b)", {"x": x}, stored=stored | {"zero": np.float32(0)})
    cotangent = normal(*run_in_cotan(original, {"x": x})["y"].shape)
    np.testing.assert_allclose(input_gradient(model, x, cotangent), input_gradient(original, x, cotangent), 1e-6)


def signed(*shape):
    """So small that ONNX Runtime's products with u8 do not saturate."""
    return np.random.default_rng(shape).integers(-60, 60, shape, np.int8)


def scales(*shape):
    return np.random.default_rng(shape).uniform(0.002, 0.004, shape).astype(np.float32)


LAYER = {"w": signed(8, 24), "w_scale": scales(24), "w_zero": signed(24) // 8, "bias": normal(24)}
TABLES = {"words": codes(9, 8), "places": codes(5, 8), "kinds": codes(2, 8), "gain": codes(8), "s": scales()} | ZEROS
FUSED = {
    "DynamicQuantizeMatMul(x, w, w_scale, w_zero, bias)": ({"x": normal(2, 5, 8)}, LAYER),
    "MatMulIntegerToFloat(x, w, s, w_scale, x_zero, w_zero, bias)": ({"x": codes(2, 5, 8)}, TABLES | LAYER),
    "QAttention<num_heads = 2>(x, w, bias, s, w_scale, ends, x_zero, w_zero)": (
        {"x": codes(2, 5, 8), "ends": np.int32([5, 3])},
        TABLES | LAYER,
    ),
    'DynamicQuantizeLSTM<direction = "bidirectional", hidden_size = 6>(x, w, r, b, "", "", "", "", s, z, t, z)': (
        {"x": normal(4, 1, 8)},
        {"w": signed(2, 8, 24), "r": signed(2, 6, 24), "b": normal(2, 48), "z": np.zeros((2, 24), np.int8)}
        | {"s": scales(2, 24), "t": scales(2, 24) * 3},
    ),
    """QEmbedLayerNormalization(x, kind, words, places, kinds, gain, gain, "", s, s, s, s, s,
                                x_zero, w_zero, x_zero, w_zero, x_zero)""": (
        {"x": np.int32([[8, 0, 3]]), "kind": np.int32([[0, 1, 1]])},
        TABLES,
    ),
}


@pytest.mark.parametrize("call", FUSED, ids=lambda call: re.match(r"\w+", call)[0])
def test_onnx_runtimes_fused_integer_ops(call):
    feeds, stored = FUSED[call]
    results = "y, lengths" if call.startswith("QEmbed") else "y"
    model = make_model(f"{results} = com.microsoft.{call}", feeds, stored=stored)
    np.testing.assert_allclose(run_in_cotan(model, feeds)["y"], run_in_onnx_runtime(model, feeds)["y"], 1e-4, 1e-5)
    graph = cotan.load_onnx(model.SerializeToString()).graph(feeds)
    assert {name for name, param in graph.params().items() if param.trainable} <= {"bias", "b"}


def steps_of(graph):
    return [step.kernel for step in cotan.Session("cpu").compile(graph).plan().steps]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_narrow_integers_wrap_and_saturate_in_fused_kernels(dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    feeds = {name: random.integers(limits.min, limits.max, (7, 83), dtype, endpoint=True) for name in "ab"}
    feeds["x"] = normal(7, 83) * limits.max
    feeds["a"][0, :2], feeds["x"][0, :3] = (limits.min, limits.max), (np.nan, np.inf, -np.inf)
    graph = cotan.Graph()
    a, b, x = (graph.input(name, array.shape, array.dtype) for name, array in feeds.items())
    wrapped = [a + b, a - b, a * b, -a, cotan.abs(a), ~a, a << (b & 15), a >> (b & 15), cotan.cast(x, dtype)]
    wrapped += [cotan.cast(cotan.cast(a, "i64") * 3, dtype), a + graph.iota((7, 83), 1, dtype) * 5]
    reduced = [cotan.sum(a, [0]), cotan.sum(a, [1]), cotan.reduce_max(a * b, [0])]
    graph.set_outputs([*wrapped, *(cotan.cast(value, "f32") for value in wrapped + reduced), *reduced, a + b < b])
    assert not any("plain" in step for step in steps_of(graph))
    got, want = (cotan.Session(device).compile(graph).run(feeds) for device in ("cpu", "reference"))
    for one, other in zip(got, want, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_new_head_learns_on_a_quantized_model_and_is_saved(form, tmp_path):
    body, x, stored = MODELS["perceptron"]
    original = make_model(body, "float[batch, 300] x", "float[batch, 3] y", stored=stored)
    onnx.save(onnx.shape_inference.infer_shapes(original), tmp_path / "float.onnx")
    quantized(tmp_path / "float.onnx", x, form, tmp_path / "quantized.onnx")
    model = cotan.with_new_head(cotan.load_onnx(tmp_path / "quantized.onnx"), 2)
    trainer = cotan.Trainer(model, cotan.cross_entropy_loss("labels"), cotan.Adam(lr=0.1), device="cpu")
    losses = [trainer.step({"x": x, "labels": np.int64([0, 1, 1, 0])}).loss() for _ in range(30)]
    assert losses[-1] < 0.7 * losses[0]
    cotan.save_onnx(trainer.model(), tmp_path / "tuned.onnx")
    (saved,) = run_in_onnx_runtime(onnx.load(tmp_path / "tuned.onnx"), {"x": x}).values()
    assert distance(saved, np.asarray(trainer.model().run({"x": x})[0])) < 0.02


BLOCKS = (
    """a = Conv<pads = [1, 1, 1, 1]>(x, stem, bias) b = Relu(a) c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
       d = Conv<group = 24, pads = [1, 1, 1, 1]>(c, depthwise) e = Clip(d, low, high) f = Conv(e, mix, bias)
       g = Conv(c, shortcut) h = Add(f, g) i = Relu(h) j = Conv(i, last) k = Add(i, j)
       l = Flatten(k) y = Gemm<transB = 1>(l, head, offset)""",
    normal(2, 3, 10, 10),
    {"stem": normal(24, 3, 3, 3) / 5, "bias": normal(24), "depthwise": normal(24, 1, 3, 3), "offset": normal(70)}
    | {
        name: normal(24, 24, 1, 1)[::step] / size
        for name, step, size in [("mix", 1, 5), ("shortcut", -1, 4), ("last", 1, 7)]
    }
    | {"low": np.float32(0), "high": np.float32(6), "head": normal(70, 600) / 25},
)
SYMMETRIC = {"activation_type": QuantType.QInt8, "extra_options": {"ActivationSymmetric": True}}


@pytest.mark.parametrize(
    "form, options",
    [
        ("QDQ", {}),
        ("QDQ", {"activation_type": QuantType.QInt8, "weight_type": QuantType.QInt8, "per_channel": False}),
        ("QDQ", SYMMETRIC | {"weight_type": QuantType.QInt8}),
        ("QOperator", {"weight_type": QuantType.QInt8}),
        ("QOperator", {"per_channel": False}),
    ],
)
def test_a_static_network_stays_in_8_bits_from_its_first_layer_to_its_last(form, options, tmp_path):
    body, x, stored = BLOCKS
    onnx.save(onnx.shape_inference.infer_shapes(make_model(body, {"x": x}, stored=stored)), tmp_path / "float.onnx")
    model = quantized(tmp_path / "float.onnx", x, form, tmp_path / "quantized.onnx", **options)
    assert distance(run_in_cotan(model, {"x": x})["y"], run_in_cotan(model, {"x": x}, "reference")["y"]) < 0.005
    steps = steps_of(cotan.load_onnx(tmp_path / "quantized.onnx").graph({"x": x}))
    kinds = [re.match(r"\w+", step)[0] for step in steps]
    assert kinds[:7] == ["quantize", "integer_conv", "max_pool", *["integer_conv"] * 4], steps
    assert kinds[-2] == "integer_matmul" and len(steps) == 10, steps


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    "meeting",
    [
        "c = Add(a, b) y = Cast<to = 1>(c)",
        "e = Cast<to = 1>(a) f = Cast<to = 1>(b) y = Mul(e, f)",
        "e = DequantizeLinear(a, s) f = DequantizeLinear(b, t) g = Add(e, f) y = QuantizeLinear(g, step, middle)",
    ],
)
def test_two_layers_that_meet_both_run_on_kernels(meeting, rows):
    """A single row of one is also a bias or a scale for the other."""
    feeds = {"x": codes(rows, 8), "h": codes(rows, 6)}
    stored = {"w": signed(8, 24), "r": signed(6, 24), "s": np.float32(2**-9), "t": np.float32(2**-8)}
    stored |= {"step": np.float32(4), "middle": np.uint8(128)}
    model = make_model(f"a = MatMulInteger(x, w) b = MatMulInteger(h, r) {meeting}", feeds, stored=stored)
    np.testing.assert_array_equal(run_in_cotan(model, feeds)["y"], run_in_onnx_runtime(model, feeds)["y"], strict=True)
    steps = steps_of(cotan.load_onnx(model.SerializeToString()).graph(feeds))
    assert sum(step.startswith("integer_matmul") and "plain" not in step for step in steps) == 2, steps


def test_a_dynamic_layer_is_one_step_with_its_bias_and_activation():
    body = """q, s, z = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w, z, w_zero) f = Cast<to = 1>(sums)
              both = Mul(s, w_scale) a = Mul(f, both) b = Add(a, bias) c = Gelu(b) y = Add(c, skip)"""
    feeds = {"x": normal(2, 5, 8), "skip": normal(2, 5, 24)}
    model = make_model(body, feeds, stored=LAYER)
    np.testing.assert_allclose(run_in_cotan(model, feeds)["y"], run_in_onnx_runtime(model, feeds)["y"], 1e-5, 1e-5)
    first, _, last = steps_of(cotan.load_onnx(model.SerializeToString()).graph(feeds))
    assert first == "dynamic_quantize" and last.startswith("integer_matmul+")


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("use", ["Gather(real, rows)", "MatMul(x, real)", "Gemm<transB = 1>(x, real)"])
def test_weights_that_alone_are_quantized_stay_8_bit(use, axis):
    feeds = {"rows": np.int64([[3, -1], [0, 3]])} if "rows" in use else {"x": normal(3, 160)}
    stored = {"w": signed(160, 160), "s": scales(160), "z": signed(160) // 8}
    model = make_model(f"real = DequantizeLinear<axis = {axis}>(w, s, z) y = {use}", feeds, stored=stored)
    got, want = (run_in_cotan(model, feeds, device)["y"] for device in ("cpu", "reference"))
    np.testing.assert_allclose(got, want, 1e-5, 1e-5)
    plan = cotan.Session("cpu").compile(cotan.load_onnx(model.SerializeToString()).graph(feeds)).plan()
    assert plan.hoisted_bytes < 1.5 * stored["w"].nbytes


@pytest.mark.parametrize(
    "body",
    [
        "b = Pad(a, pads)",
        "c = Slice(a, one, three, one) b = Concat<axis = 1>(c, a)",
        "c = Transpose<perm = [0, 2, 1]>(a) b = MatMul(a, c)",
        "c = Transpose<perm = [1, 0, 2]>(a) b = Flatten(c)",
        "b = MaxPool<kernel_shape = [2], pads = [1, 1]>(a)",
        "b = Relu(a)",
    ],
)
def test_ops_between_dequantizing_and_quantizing_give_the_same_codes(body):
    x = normal(2, 4, 9)
    stored = {"s": np.float32(1 / 32), "z": np.int8(-9), "one": [1], "three": [3], "pads": [0, 1, 2, 0, 0, 1]}
    ends = f"q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) {body} y = QuantizeLinear(b, s, z)"
    model = make_model(ends, {"x": x}, stored=stored)
    np.testing.assert_array_equal(*(run_in_cotan(model, {"x": x}, device)["y"] for device in ("cpu", "reference")))
