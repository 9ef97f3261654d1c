"""Floats of 8 bits or fewer and integers of 4 or fewer, against ml_dtypes; BitCast; and the ops that pack codes."""

import cotan
import cotan.onnx_backend
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_models import make_model, normal, run_in_cotan

ROUNDED = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT6E2M3", "FLOAT6E3M2", "FLOAT4E2M1"]
INTEGERS = ["INT4", "UINT4", "INT2", "UINT2"]
NARROW = [*ROUNDED, "FLOAT8E8M0", *INTEGERS]
RANDOM = np.random.default_rng(0)


def number_of(name):
    return getattr(TensorProto, name)


def every_value(name):
    dtype = helper.tensor_dtype_to_np_dtype(number_of(name))
    bits = (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(dtype).bits
    return np.arange(1 << bits, dtype=np.uint8).view(dtype)


def run(body, feeds, stored=None, opset=29):
    return run_in_cotan(make_model(body, feeds, opset=opset, stored=stored), feeds)["y"]


def assert_same(got, expected):
    """Tells zeros apart by their sign."""
    got, expected = np.asarray(got).astype(float), np.asarray(expected).astype(float)
    np.testing.assert_array_equal(got, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("name", NARROW)
def test_every_code_is_read_and_saved_unchanged(name):
    values = every_value(name)
    tensors = {
        "whole": values.reshape(-1, 4),
        "ragged": np.resize(values[::-1], (5, 3)),
        "one": values[3:4].reshape(()),
    }
    model = make_model(
        " ".join(f"{key}_out = Identity({key})" for key in tensors), "", "whole_out, ragged_out, one_out"
    )
    model.graph.initializer.extend(numpy_helper.from_array(value, key) for key, value in tensors.items())
    loaded = cotan.load_onnx(model.SerializeToString())
    for got, expected in zip(loaded.run_on("cpu"), tensors.values(), strict=True):
        assert_same(got, expected)
    saved = onnx.load_from_string(cotan.to_onnx(loaded))
    assert list(saved.graph.initializer) == list(model.graph.initializer)


@pytest.mark.parametrize("name", ["FLOAT6E2M3", "FLOAT4E2M1", "FLOAT8E5M2", "INT2"])
def test_codes_may_be_in_integer_fields_and_must_all_be_there(name):
    values = np.resize(every_value(name)[:4], 7)
    model = make_model("y = Cast<to = 1>(w)", "")
    model.graph.initializer.append(helper.make_tensor("w", number_of(name), [7], values.astype(float)))
    assert_same(run_in_cotan(model, {})["y"], values)
    model.graph.initializer[0].dims[0] = 2**40 + 1
    with pytest.raises(cotan.Error, match="the file has"):
        cotan.load_onnx(model.SerializeToString())


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", ROUNDED)
def test_casts_round_every_tie_and_its_neighbours(name, saturate):
    values = every_value(name)
    levels = np.unique(values.astype(np.float32))
    levels = levels[np.isfinite(levels)]
    ties = np.append((levels[1:] + levels[:-1]) / 2, levels[-1] + (levels[-1] - levels[-2]) / 2)
    x = np.concatenate([levels, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [-0.0, 3e38, -np.inf]])
    x = x.astype(np.float32)
    expected = (x.clip(levels[0], levels[-1]) if saturate else x).astype(values.dtype)
    assert_same(run(f"y = Cast<to = {number_of(name)}, saturate = {saturate}>(x)", {"x": x}), expected)


def test_a_double_is_rounded_once_and_older_opsets_make_infinity_nan():
    assert run("y = Cast<to = 17>(x)", {"x": np.float64([1.0625 + 1e-12])}) == 1.125
    infinity = {"x": np.float32([np.inf, 1e9])}
    assert_same(run("y = Cast<to = 18>(x)", infinity, opset=23), [np.nan, 240])
    assert_same(run("y = Cast<to = 18>(x)", infinity, opset=24), [240, 240])


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("", [2.0**-127, 1, 2, 2, 2.0**127, np.nan]),
        (', round_mode = "down"', [2.0**-127, 1, 1, 1, 2.0**127, np.nan]),
        (', round_mode = "nearest", saturate = 0', [np.nan, 1, 1, 2, np.nan, np.nan]),
    ],
)
def test_casts_to_powers_of_two(attributes, expected):
    assert_same(run(f"y = Cast<to = 24{attributes}>(x)", {"x": np.float32([0, 1, 1.4, 1.5, np.inf, np.nan])}), expected)


def test_floats_round_to_small_integers_and_integers_wrap():
    assert run("y = Cast<to = 22>(x)", {"x": np.float32([-2.5, -0.6, 1.5, 6.7])}).tolist() == [-2, -1, 2, 7]
    assert run("y = Cast<to = 22>(x)", {"x": np.int64([8, -9, 2**40 + 3])}).tolist() == [-8, 7, 3]


def test_the_type_goes_with_the_name_and_not_with_the_numbers():
    feeds = {"x": np.float32([0.3, 1000]), "like": every_value("FLOAT8E4M3FN")[:4]}
    assert_same(run("t = Transpose(like) y = CastLike(x, t)", feeds), [0.3125, 448])
    assert_same(run("t = Cast<to = 1>(like) y = CastLike(x, t)", feeds), feeds["x"])
    zero = "z = ConstantOfShape<value = int4[1] {1}>(one) y = QuantizeLinear(x, s, z)"
    assert run(zero, feeds, {"one": [1], "s": np.float32(0.1)}).tolist() == [4, 7]


def test_what_is_fed_is_rounded_and_the_backend_gives_ml_dtypes():
    model = make_model("y = Identity(x)", "float8e4m3fn[1] x", "float8e4m3fn[1] y")
    assert run_in_cotan(model, {"x": np.float32([0.3])})["y"] == 0.3125
    assert cotan.onnx_backend.run_model(model, [np.float32([0.3])])[0].dtype == ml_dtypes.float8_e4m3fn


def test_gradients_pass_through_eight_bit_floats_unless_they_saturate():
    stored = {"s": np.float32(0.5), "z": every_value("FLOAT8E4M3FN")[0]}
    model = make_model("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", "float[3] x", stored=stored)
    y, slope = cotan.load_onnx(model.SerializeToString()).value_and_grad(["x"]).run({"x": np.float32([0.3, -7, 300])})
    assert_same(y, [0.3125, -7, 224])
    assert_same(slope, [1, 1, 0])


@pytest.mark.parametrize(("name", "scales"), [("INT2", "FLOAT"), ("UINT2", "FLOAT"), ("FLOAT4E2M1", "FLOAT8E8M0")])
def test_weights_in_blocks(name, scales):
    w, x = RANDOM.choice(every_value(name), (8, 64)), normal(3, 64)
    s = (2.0 ** RANDOM.integers(-3, 3, (8, 2))).astype(helper.tensor_dtype_to_np_dtype(number_of(scales)))
    body = "f = DequantizeLinear<axis = 1, block_size = 32, output_dtype = 1>(w, s) y = Gemm<transB = 1>(x, f)"
    expected = x @ (w.astype(float) * s.astype(float).repeat(32, 1)).T
    np.testing.assert_allclose(run(body, {"x": x}, {"w": w, "s": s}), expected, atol=1e-4)


def test_a_quantized_matmul_of_eight_bit_floats():
    dtype = ml_dtypes.float8_e4m3fn
    a, b, zero = normal(3, 4).astype(dtype), normal(4, 2).astype(dtype), np.zeros((), dtype)
    y = run("y = QLinearMatMul(a, s, z, b, s, z, s, z)", {"a": a, "b": b}, {"s": np.float32(0.5), "z": zero})
    assert_same(y, (a.astype(float) @ b.astype(float) / 2).astype(dtype))


def test_a_model_that_is_called_by_another_is_saved_with_the_right_types():
    inner = make_model("y = Transpose(x)", "float8e5m2[2, 2] x", "float8e5m2[2, 2] y")
    model = cotan.load_onnx(inner.SerializeToString())
    fed = cotan.Func("fed", lambda g: model.call(g)[0] * 3)
    computed = cotan.Func("computed", lambda g: model.call(g, {"x": g.input("x", [2, 2]) * 3})[0] + 0.1)
    for outer in (fed, computed):
        saved = cotan.to_onnx(outer)
        onnx.checker.check_model(saved, full_check=True)
        assert_same(cotan.load_onnx(saved).run({"x": normal(2, 2)})[0], outer.run({"x": normal(2, 2)})[0])


@pytest.mark.parametrize(
    "name", ["FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E8M0", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"]
)
def test_bit_casts_both_ways(name):
    dtype = helper.tensor_dtype_to_np_dtype(number_of(name))
    words, limits = np.dtype(f"u{dtype.itemsize}"), ml_dtypes.finfo(dtype)
    edges = np.array([-0.0, np.inf, -np.inf, limits.max, limits.tiny, limits.smallest_subnormal]).astype(dtype)
    bits = np.concatenate([np.frombuffer(RANDOM.bytes(4096), words), edges.view(words)])
    with np.errstate(invalid="ignore"):
        floats = bits.view(dtype)
        assert_same(run(f"y = BitCast<to = {number_of(name)}>(x)", {"x": bits}), floats)
        numbers = ~np.isnan(floats.astype(float))
    back = run(f"y = BitCast<to = {helper.np_dtype_to_tensor_dtype(words)}>(x)", {"x": floats})
    np.testing.assert_array_equal(back[numbers], bits[numbers])
    assert np.isnan(back[~numbers].view(dtype).astype(float)).all()


@pytest.mark.parametrize("words", [TensorProto.UINT8, TensorProto.UINT32])
@pytest.mark.parametrize(("radix", "group"), [(2, 1), (128, 1), (256, 4), (2, 31), (3, 39), (7, 4)])
def test_packing_and_unpacking(radix, group, words):
    feeds = {"x": RANDOM.integers(0, radix, (83, 2)).astype(np.uint8)}
    feeds["x"][:40, 0] = radix - 1
    form = f"axis = 0, radix = {radix}, group_size = {group}"
    body = f"p = Pack<{form}, output_type = {words}>(x) y = Unpack<{form}>(p, count)"
    model = make_model(body, feeds, "p, y", opset=29, stored={"count": np.int64(83)})
    got = run_in_cotan(model, feeds)
    np.testing.assert_array_equal(got["p"], ReferenceEvaluator(model).run(["p"], feeds)[0], strict=True)
    np.testing.assert_array_equal(got["y"], feeds["x"], strict=True)


BLOCKS = {"mxfp4": (32, 17), "nvfp4": (64, 36), "q1_0": (128, 18), "q2_0": (64, 18), "q8_1": (32, 36)}
BLOCKS |= {"q8_k": (256, 292), "tq1_0": (256, 54), "tq2_0": (256, 66), "q4_k": (256, 144)}


@pytest.mark.parametrize("name", BLOCKS)
def test_packed_weights_of_any_bytes(name):
    weights, size = BLOCKS[name]
    blocks = np.frombuffer(RANDOM.bytes(256 * size), np.uint8).reshape(256, size).copy()
    blocks[:, 0] = np.arange(256)
    feeds = {"x": blocks.ravel()}
    model = make_model(
        f'y = DequantizePacked<format = "gguf:{name}", shape = [128, {2 * weights}]>(x)', feeds, opset=29
    )
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run_in_cotan(model, feeds)["y"], ReferenceEvaluator(model).run(None, feeds)[0], 1e-3)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('y = DequantizePacked<format = "gguf:iq1_s", shape = [256]>(x)', '"gguf:iq1_s" is not supported'),
        ('y = DequantizePacked<format = "gguf:q4_0", shape = [64]>(x)', r"u8\[36\]"),
        ("y = Pack<radix = 3, group_size = 1000000000>(x)", "do not fit"),
        ("y = Pack<bits = 3, radix = 8>(x)", "either"),
        ("n = Constant<value_int = 99>() y = Unpack<bits = 3>(x, n)", "do not hold"),
        ("y = BitCast<to = 22>(x)", "differ in width"),
    ],
)
def test_what_does_not_fit_is_refused(body, message):
    with pytest.raises(cotan.Error, match=message):
        run(body, {"x": np.zeros(18, np.uint8)})


@pytest.mark.parametrize(
    "passage",
    [
        "like = If(yes) <then_branch = a () => (p) { p = Identity(n) }, else_branch = b () => (q) { q = Identity(n) }>",
        "like = Loop(two, yes, n) <body = step (i, again, h) => (again, next) { next = Identity(h) }>",
    ],
)
def test_a_narrow_type_is_not_lost_in_a_subgraph_that_declares_none(passage):
    body = f"n = Cast<to = 17>(x) {passage} rounded = CastLike(x, like) y = Cast<to = 1>(rounded)"
    feeds = {"x": normal(3)}
    with pytest.raises(cotan.Error, match=r"must declare.*FLOAT8E4M3FN"):
        run_in_cotan(make_model(body, feeds, stored={"yes": True, "two": 2}), feeds)
