"""Each op's arguments and options reach the right place. The C++ tests check the ops themselves."""
# ruff: noqa: SIM905

import cotan
import jax
import jax.numpy as jnp
import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((2, 2, 4, 5, 6), np.float32)
ROW, OTHER_ROW = RANDOM.standard_normal((2, 6), np.float32)
FILTERS = RANDOM.standard_normal((4, 2, 3, 2), np.float32)
INDICES = RANDOM.integers(5, size=(2, 4, 1, 6))


def run(build, *arrays):
    def builder(g):
        return build(*(g.input(f"x{i}", array.shape, array.dtype) for i, array in enumerate(arrays)))

    feeds = {f"x{i}": array for i, array in enumerate(arrays)}
    return [result.numpy() for result in cotan.Func("op", builder).run_on("cpu", feeds)]


def assert_close(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def normalised(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def attended(q, k, v, scale, visible):
    scores = np.where(visible, q @ k.swapaxes(-1, -2) * scale, -np.inf)
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True) @ v


@pytest.mark.parametrize(
    "expression",
    [
        *"x+y 2-x x*np.float32(3) np.float32(3)/y x%y 2**x abs(x)**y -x".split(),
        *"x<y 0<=x x>y x>=0 x==x x!=y (x>0)&(y>0) (x>0)|(y>0) (x>0)^(y>0) ~(x>0) x[...,:5]@y".split(),
        *"i<<2 i>>1 6&i i%3 x[1] x[-1,::-2] x[...,None,2] x[None,:,1:3,...,0] x[:,:,9:] x[np.int64(1)]".split(),
    ],
)
def test_operators_and_indexing_are_numpys(expression):
    function = eval(f"lambda x, y, i: {expression}")
    assert_close(run(function, X, Y, INDICES)[0], function(X, Y, INDICES))


FUNCTIONS = {
    **{name: getattr(np, name) for name in "abs sign exp expm1 log log1p sqrt reciprocal sin cos tan tanh".split()},
    **{name: getattr(np, name) for name in "floor ceil round sum mean prod".split()},
    **{name: getattr(jax.nn, name) for name in "relu sigmoid silu softplus elu leaky_relu hard_swish mish".split()},
    **{name: getattr(jax.nn, name) for name in "hard_sigmoid log_sigmoid softmax log_softmax".split()},
    "neg": np.negative, "atan": np.arctan, "rsqrt": jax.lax.rsqrt, "erf": jax.lax.erf, "softsign": jax.nn.soft_sign,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False), "gelu_tanh": jax.nn.gelu, "is_nan": np.isnan,
    "is_finite": np.isfinite, "reduce_max": np.max, "reduce_min": np.min, "sort": np.sort, "argsort": np.argsort,
    "argmax": np.argmax, "argmin": np.argmin, "cumsum": np.cumsum, "stop_gradient": np.copy, "flatten": np.ravel,
}  # fmt: skip


def test_functions_of_one_value():
    results = run(lambda x: [getattr(cotan, name)(x) for name in FUNCTIONS], ROW)
    with np.errstate(invalid="ignore"):
        expected = jax.jit(lambda: [function(ROW) for function in FUNCTIONS.values()])()
    for name, actual, wanted in zip(FUNCTIONS, results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-6, err_msg=name)


OPTIONS = [
    ("sum(x, 1)", lambda: X.sum(1)),
    ("mean(x, (0, -1), keep_dims=True)", lambda: X.mean((0, -1), keepdims=True)),
    ("argmin(x, 1, keep_dims=True)", lambda: X.argmin(1, keepdims=True)),
    ("sort(x, 2, descending=True)", lambda: -np.sort(-X, 2)),
    ("where(x > 0, maximum(x, y), minimum(0, y))", lambda: np.where(X > 0, np.maximum(X, Y), np.minimum(0, Y))),
    ("fmod(x, y) + remainder(1, y)", lambda: np.fmod(X, Y) + np.remainder(1, Y)),
    ("cast(x * 3, 'int32')", lambda: (X * 3).astype(np.int32)),
    ("transpose(x)", lambda: X.swapaxes(-1, -2)),
    ("transpose(x, [1, 2, 0, 3])", lambda: X.transpose(1, 2, 0, 3)),
    ("move_axis(x, 0, 2)", lambda: np.moveaxis(X, 0, 2)),
    ("squeeze(unsqueeze(reshape(x, [-1, 6]), [0, 2]), 0)", lambda: X.reshape(-1, 1, 6)),
    ("tile(broadcast_to(reverse(row, 0), [2, 6]), [1, 2])", lambda: np.tile(ROW[::-1], (2, 2))),
    ("slice(x, 2, 1, None, 2)", lambda: X[:, :, 1::2]),
    ("stack([concat(split(x, [1, 3], 1)[::-1], 1), y], -1)", lambda: np.stack([np.roll(X, -1, 1), Y], -1)),
    ("pad(row, [1], [2], mode='reflect')", lambda: np.pad(ROW, (1, 2), "reflect")),
    ("pad(row, [1], [2], value=7)", lambda: np.pad(ROW, (1, 2), constant_values=7)),
    ("gather(x, i[0, 0], 2)", lambda: np.take(X, INDICES[0, 0], 2)),
    ("gather_along(x, i, 2)", lambda: np.take_along_axis(X, INDICES, 2)),
    ("scatter_along(x, i, y[:, :, :1], 2, 'add')", lambda: X + (np.arange(5)[:, None] == INDICES) * Y[:, :, :1]),
    ("one_hot(i, 5, DType.I8)", lambda: np.eye(5)[INDICES]),
    ("activation('hard_sigmoid', x, alpha=0.3, beta=0.1)", lambda: np.clip(0.3 * X + 0.1, 0, 1)),
    ("clip(x, -0.5, 1)", lambda: np.clip(X, -0.5, 1)),
    ("layer_norm(x, row, beta, eps=0.1)", lambda: normalised(X, -1, 0.1) * ROW + OTHER_ROW),
    ("layer_norm(x, axis=2)", lambda: normalised(X, (2, 3), 1e-5)),
    ("rms_norm(x, row, eps=0.1)", lambda: X / np.sqrt((X * X).mean(-1, keepdims=True) + 0.1) * ROW),
    ("group_norm(x, groups=2, eps=0.1)", lambda: normalised(X.reshape(2, 2, -1), -1, 0.1).reshape(X.shape)),
    ("batch_norm_training(x, eps=0.1).y", lambda: normalised(X, (0, 2, 3), 0.1)),
    (
        "batch_norm(x, None, None, row[:4], exp(beta[:4]), eps=0.1)",
        lambda: (X - ROW[:4, None, None]) / np.sqrt(np.exp(OTHER_ROW[:4, None, None]) + 0.1),
    ),
    ("ada_layer_norm(x, row, beta, eps=0.1)", lambda: normalised(X, -1, 0.1) * (1 + ROW) + OTHER_ROW),
    (
        "conv2d(x, w, row[:4], stride=(2, 1), padding=1, dilation=(1, 2), groups=2)",
        lambda: (
            jax.lax.conv_general_dilated(X, FILTERS, (2, 1), [(1, 1)] * 2, None, (1, 2), feature_group_count=2)
            + ROW[:4, None, None]
        ),
    ),
    ("maxpool(x, (1, 2))", lambda: X.reshape(2, 4, 5, 3, 2).max(-1)),
    ("maxpool2d(x, (2, 1), stride=1, dilation=3)", lambda: np.maximum(X[:, :, :2], X[:, :, 3:])),
    ("avgpool2d(x, (7, 8), padding=1, count_padding=True)", lambda: X.sum((2, 3), keepdims=True) / 56),
    ("avgpool(x, (4, 6), ceil_mode=True)[:, :, 1]", lambda: X[:, :, 4].mean(-1, keepdims=True)),
    ("resize(x, [12], mode='nearest')", lambda: X.repeat(2, -1)),
    ("attention(x, y, x, 'BHSD', scale=0.5, causal=True)", lambda: attended(X, Y, X, 0.5, np.tri(5))),
    (
        "attention(x[:, :, :2], y, x, AttentionLayout.BHSD, window=2, query_offset=1, mask=row[:5] < 9)",
        lambda: attended(X[:, :, :2], Y, X, 6**-0.5, [[1, 1, 1, 0, 0], [0, 1, 1, 1, 0]]),
    ),
    (
        "rotary_embedding(row, cos(beta[:3]), sin(beta[:3]), interleaved=True)",
        lambda: (ROW.view(np.complex64) * np.exp(1j * OTHER_ROW[:3])).view(np.float32),
    ),
    (
        "softmax_cross_entropy_with_logits(x[0, 0], i[0, 0, 0, :5] * 0 + 3, ignore_index=3)",
        lambda: np.zeros(5),
    ),
]


def written(expression):
    return eval(f"lambda x, y, i, row, beta, w: {expression}", dict(vars(cotan)))


@pytest.mark.parametrize(("expression", "expected"), OPTIONS, ids=[expression for expression, _ in OPTIONS])
def test_options(expression, expected):
    assert_close(run(written(expression), X, Y, INDICES, ROW, OTHER_ROW, FILTERS)[0], expected())


SAME = "padding=(1, 0, 1, 1), groups=2"
RMS = "kind='rms_norm'"


@pytest.mark.parametrize(
    ("forward", "wrt", "backward"),
    [
        ("relu(x)", 0, "relu_backward(x, y)"),
        ("activation('elu', x, alpha=2)", 0, "activation_backward('elu', x, y, alpha=2)"),
        *(
            (f"{norm}(x, row{part}, beta{part}, {options})", wrt, f"{norm}_backward_{name}(x, row{part}, y, {options})")
            for norm, part, options in [
                ("layer_norm", "", "eps=0.1"),
                ("rms_norm", "", "eps=0.1"),
                ("group_norm", "[:4]", "groups=2"),
            ]
            for wrt, name in [(0, "input"), (3, "gamma"), (4, "beta")]
        ),
        (f"ada_layer_norm(x, row, beta, {RMS})", 3, f"ada_layer_norm_backward(x, row, beta, y, {RMS}).dscale"),
        ("ada_layer_norm(x, row, beta)", 4, "ada_layer_norm_backward_packed(x, row, beta, y)[-6:]"),
        (f"conv(x, w, {SAME})", 0, f"conv2d_backward_input(x, w, y, {SAME})"),
        (f"conv(x, w, {SAME})", 0, f"conv_transpose(y, w, {SAME})"),
        (f"conv(x, w, {SAME})", 5, f"conv2d_backward_weight(x, w, y, {SAME})"),
        ("maxpool(x, 3, stride=1, padding=1)", 0, "maxpool2d_backward(x, y, 3, stride=1, padding=1)"),
        ("attention(x, y, y, 'BSHD', causal=True)", 0, "attention_backward(x, y, y, y, 'BSHD', causal=True).dq"),
    ],
)  # fmt: skip
def test_a_backward_op_is_the_gradient(forward, wrt, backward):
    def both(*values):
        graph = values[0].graph
        graph.set_outputs([cotan.sum(written(forward)(*values) * values[1]), written(backward)(*values)])

    arrays = {f"x{i}": array for i, array in enumerate([X, Y, INDICES, ROW, OTHER_ROW, FILTERS])}
    func = cotan.Func("op", lambda g: both(*(g.input(name, a.shape, a.dtype) for name, a in arrays.items())))
    _, named, derived = (result.numpy() for result in func.value_and_grad(f"x{wrt}").run_on("cpu", arrays))
    assert np.abs(named).max() > 0
    assert_close(named, derived[: len(named)])


def test_random_ops_follow_their_key():
    def draw(key):
        other = cotan.fold_in(key, 1)
        ones = key.graph.full([4000], 1)
        return [cotan.random_uniform(key, [4000]), cotan.random_normal(other, [4000]), cotan.dropout(ones, 0.25, key)]

    uniform, normal, dropped = run(draw, np.array([1, 2], np.uint32))
    moments = [uniform.mean(), normal.mean(), normal.std(), (dropped == 0).mean()]
    np.testing.assert_allclose(moments, [0.5, 0, 1, 0.25], atol=0.05)


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("x @ x", cotan.Error, "matmul.*inner sizes"),
        ("pad(row, [1], [1], mode='mirror')", cotan.Error, "Constant, Edge, Reflect, Wrap"),
        ("cast(x, 'complex64')", cotan.Error, "not a DType"),
        ("sum(x, 1.5)", TypeError, "an int or a sequence"),
        ("x[2]", IndexError, "outside an axis of size 2"),
        ("row[0, 0]", IndexError, "too many"),
        ("x[i]", TypeError, "gather"),
        ("x if x > 0 else y", TypeError, "no truth"),
        ("x + 'one'", TypeError, "unsupported operand"),
        ("3.0", TypeError, "must return a Value"),
    ],
)
def test_a_mistake_says_what_is_wrong(expression, error, message):
    with pytest.raises(error, match=message):
        run(written(expression), X, Y, INDICES, ROW, OTHER_ROW, FILTERS)


def test_an_array_is_not_taken_apart_by_an_operator():
    assert_close(run(lambda x: ROW * x, ROW)[0], ROW * ROW)
    assert_close(run(lambda x: jnp.asarray(ROW) * x, ROW)[0], ROW * ROW)
    assert_close(run(lambda x: x.graph.constant(jnp.asarray(ROW)) * x, ROW)[0], ROW * ROW)
