"""Kinds of model that other runtimes have got wrong, against JAX in f64 or values worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx_models import Runner, assert_close, make_model, normal

jax.config.update("jax_enable_x64", True)
DEVICES = ["cpu", "reference"]


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


def conv(x, w, strides, padding, **options):
    return jax.lax.conv_general_dilated(x, w, strides, padding, **options)


def attend(q, k, v, visible):
    scores = jnp.where(visible, q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]), -1e30)
    return (jax.nn.softmax(scores) * visible.any(-1, keepdims=True)) @ v


def normalize(x, axes):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 1e-5)


HIDDEN_ROW = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]], bool)
EXTREMES = f32(-1e4, -200, -90, -12, -1, 0.5, 12, 90, 200, 1e4)

# The nodes, their opset, the inputs, and the same function in JAX. Each float input is differentiated.
WITH_GRADIENTS = {
    "causal attention aligns the first query with the first key": (
        "y = Attention<is_causal = 1>(q, k, v)",
        23,
        {"q": normal(1, 3, 2, 4), "k": normal(1, 3, 6, 4), "v": normal(1, 3, 6, 4, seed=1)},
        lambda q, k, v: attend(q, k, v, np.tri(2, 6, dtype=bool)),
    ),
    "a fully masked row of attention gives zeros": (
        "y = Attention(q, k, v, mask)",
        23,
        {"q": normal(1, 2, 3, 4), "k": normal(1, 2, 3, 4, seed=1), "v": normal(1, 2, 3, 4, seed=2), "mask": HIDDEN_ROW},
        lambda q, k, v, mask: attend(q, k, v, mask),
    ),
    "an average does not count the overhang of ceil mode": (
        "y = AveragePool<kernel_shape = [3], strides = [3], ceil_mode = 1, count_include_pad = 1>(x)",
        21,
        {"x": normal(1, 2, 7)},
        lambda x: jnp.stack([x[..., :3].mean(-1), x[..., 3:6].mean(-1), x[..., 6]], -1),
    ),
    "concat takes many inputs": (
        f"y = Concat<axis = 0>({', '.join(f'x{i}' for i in range(70))})",
        21,
        {f"x{i}": normal(1 + i % 2, seed=i) for i in range(70)},
        lambda *parts: jnp.concatenate(parts),
    ),
    "a strided depthwise convolution has a tail of channels": (
        "y = Conv<group = 20, strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)",
        21,
        {"x": normal(2, 20, 8, 5), "w": normal(20, 1, 3, 3)},
        lambda x, w: conv(x, w, (2, 2), [(1, 1)] * 2, feature_group_count=20),
    ),
    "padding may be wider than the kernel": (
        "y = Conv<pads = [5, 3]>(x, w)",
        21,
        {"x": normal(2, 3, 3), "w": normal(2, 3, 2)},
        lambda x, w: conv(x, w, (1,), [(5, 3)]),
    ),
    "same padding counts the dilation": (
        'y = Conv<auto_pad = "SAME_UPPER", dilations = [3]>(x, w)',
        21,
        {"x": normal(1, 2, 9), "w": normal(2, 2, 2)},
        lambda x, w: conv(x, w, (1,), [(1, 2)], rhs_dilation=(3,)),
    ),
    "output padding extends a transposed convolution": (
        "y = ConvTranspose<strides = [3, 2], pads = [1, 0, 1, 0], output_padding = [2, 1]>(x, w)",
        21,
        {"x": normal(2, 3, 2, 4), "w": normal(3, 2, 3, 3)},
        lambda x, w: conv(x, w.swapaxes(0, 1)[..., ::-1, ::-1], (1, 1), [(1, 3), (2, 3)], lhs_dilation=(3, 2)),
    ),
    "uneven pads list all befores first": (
        "y = Conv<pads = [2, 0, 0, 1], strides = [2, 2]>(x, w)",
        21,
        {"x": normal(1, 2, 6, 9), "w": normal(3, 2, 3, 2)},
        lambda x, w: conv(x, w, (2, 2), [(2, 0), (0, 1)]),
    ),
    "repeated and negative indices add their gradients": (
        "y = Gather<axis = 1>(x, i)",
        21,
        {"x": normal(2, 5), "i": i64(-1, 4, 0, -5, 4)},
        lambda x, i: x[:, i],
    ),
    "tanh GELU saturates": ('y = Gelu<approximate = "tanh">(x)', 21, {"x": EXTREMES}, jax.nn.gelu),
    "softplus saturates": ("y = Softplus(x)", 21, {"x": EXTREMES}, jax.nn.softplus),
    "group norm keeps samples apart": (
        "y = GroupNormalization<num_groups = 3>(x, g, b)",
        21,
        {"x": normal(3, 6, 5), "g": normal(6), "b": normal(6, seed=1)},
        lambda x, g, b: normalize(x.reshape(3, 3, 10), -1).reshape(x.shape) * g[:, None] + b[:, None],
    ),
    "layer norm survives a large mean": (
        "y = LayerNormalization(x, g)",
        21,
        {"x": f32([0, 3, 1, 2, 7, 5], [1, 1, 4, 0, 2, 4]) + np.float32(80000), "g": normal(6)},
        lambda x, g: normalize(x, -1) * g,
    ),
    "a matmul's gradient sums over what was broadcast": (
        "y = MatMul(a, b)",
        21,
        {"a": normal(3, 1, 2, 5), "b": normal(4, 5, 3)},
        jnp.matmul,
    ),
    "the first of equal maxima takes the gradient": (
        "y = MaxPool<kernel_shape = [3], strides = [3]>(x)",
        21,
        {"x": f32([[2, 2, 2, 1, 5, 5]])},
        lambda x: x[..., np.array([0, 4])],
    ),
    "bilinear resize has a gradient": (
        'sizes = Constant<value_ints = [1, 1, 9, 7]>() y = Resize<mode = "linear">(x, "", "", sizes)',
        21,
        {"x": normal(1, 1, 4, 3)},
        lambda x: jax.image.resize(x, (1, 1, 9, 7), "linear"),
    ),
    "a slice steps backwards": (
        "y = Slice(x, start, stop, axis, step)",
        21,
        {"x": normal(2, 11), "start": i64(-2), "stop": i64(-(2**63)), "axis": i64(1), "step": i64(-4)},
        lambda x, *_: x[:, -2::-4],
    ),
    "softmax flattens before opset 13": (
        "y = Softmax<axis = 2>(x)",
        12,
        {"x": normal(2, 2, 3, 5)},
        lambda x: jax.nn.softmax(x, (2, 3)),
    ),
    "a negative base has whole powers": (
        "three = Constant<value_float = 3.0>() y = Pow(x, three)",
        21,
        {"x": f32(-3, -0.5, 0, 2)},
        lambda x: x**3,
    ),
}

# The nodes, the inputs and the output.
VALUES_ONLY = {
    "a cast to an integer truncates before the next cast": (
        "whole = Cast<to = 7>(x) y = Cast<to = 9>(whole)",
        {"x": f32(-0.9, 0.4, 1.5, -1)},
        np.array([False, False, True, True]),
    ),
    "integer division truncates": ("y = Div(a, b)", {"a": i64(-9, 9, -1), "b": i64(4, -4, 3)}, i64(-2, -2, 0)),
    "i64 keeps all its bits": ("y = Add(a, b)", {"a": i64(2**60, -(2**40)), "b": i64(1, 3)}, i64(2**60 + 1, 3 - 2**40)),
    "an empty inner axis gives zeros": ("y = MatMul(a, b)", {"a": normal(3, 0), "b": normal(0, 2)}, np.zeros((3, 2))),
    "relu keeps NaN": ("y = Relu(x)", {"x": np.tile(f32(np.nan, -1, 2), 23)}, np.tile(f32(np.nan, 0, 2), 23)),
    "nearest resize stays inside the input": (
        'y = Resize<nearest_mode = "floor">(x, "", "", sizes)',
        {"x": f32(1, 2, 3), "sizes": i64(9)},
        f32(1, 1, 1, 1, 2, 2, 2, 3, 3),
    ),
    "an f16 softmax sums in f32": (
        "p = Softmax(x) y = Cast<to = 1>(p)",
        {"x": np.zeros((1, 8192), np.float16)},
        np.full((1, 8192), 1 / 8192),
    ),
}


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_values_and_gradients(cotan, tmp_path, name):
    body, opset, feeds, function = WITH_GRADIENTS[name]
    floats = {key: value.astype(np.float64) for key, value in feeds.items() if value.dtype.kind == "f"}

    @jax.jit
    def expected(floats):
        y, pullback = jax.vjp(lambda given: function(*{**feeds, **given}.values()), floats)
        return {"y": y} | {f"grad.{key}": value for key, value in pullback(normal(*y.shape).astype(y.dtype))[0].items()}

    want = expected(floats)
    cotangent = {"d_output": normal(*want["y"].shape)}
    for device in DEVICES:
        model = make_model(body, feeds, opset=opset)
        assert_close(Runner(cotan, tmp_path).grad(model, feeds | cotangent, floats, device), want)


@pytest.mark.parametrize("name", VALUES_ONLY)
def test_values(cotan, tmp_path, name):
    body, feeds, want = VALUES_ONLY[name]
    for device in DEVICES:
        assert_close(Runner(cotan, tmp_path).run(make_model(body, feeds), feeds, device), {"y": want})
