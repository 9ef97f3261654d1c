"""What the standard's node cases leave out, against ONNX Runtime: old opsets, rare options, control flow, functions,
and the fused ops of optimised transformers."""

import numpy as np
import onnx
import pytest
from onnx_models import Runner, assert_close, make_model, normal, run_in_cotan, run_in_onnx_runtime


@pytest.fixture
def runner(cotan, tmp_path):
    return Runner(cotan, tmp_path)


def integers(values, dtype=np.int64):
    return np.array(values, dtype)


def floats(values):
    return np.array(values, np.float32)


def bytes_of(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def case(body, feeds, outputs="y", opset=21, **stored):
    return body, feeds, outputs, opset, stored


def recurrent(op, gates, options, outputs="y, h", extra=""):
    feeds = {"x": normal(5, 3, 4), "lengths": integers([5, 2, 3], np.int32), "h0": normal(2, 3, 6)}
    stored = {"w": normal(2, 6 * gates, 4), "r": normal(2, 6 * gates, 6) / 3, "b": normal(2, 12 * gates)}
    if extra:
        stored |= {"c0": normal(2, 3, 6, seed=1), "p": normal(2, 18)}
    body = f'{outputs} = {op}<hidden_size = 6, direction = "bidirectional"{options}>(x, w, r, b, lengths, h0{extra})'
    return case(body, feeds, outputs, **stored)


IMAGE = {"x": normal(2, 4, 5, 6)}
TOKENS = normal(2, 3, 32)
PADDING = integers([[1, 1, 1], [1, 1, 0]], np.int32)
ROTARY = {"cos": np.cos(normal(9, 8)), "sin": np.sin(normal(9, 8))}
VECTORS = {"g": normal(32), "b": normal(32, seed=1), "c": normal(32, seed=2)}

STANDARD = {
    "attributes of opset 7": case(
        """a = Slice<starts = [1, -4], ends = [9, -1], axes = [1, 3]>(x) b = Clip<min = -0.5, max = 0.7>(a)
           c = Pad<pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 2.0>(b) d, e = Split<axis = 2, split = [3, 5]>(c)
           f = ReduceSum<axes = [1]>(e) g = Squeeze<axes = [1]>(f) h = Unsqueeze<axes = [0, 3]>(g)
           y, i = TopK<k = 2>(h) z = Upsample<scales = [1.0, 1.0, 2.0, 1.5], mode = "linear">(d)""",
        IMAGE,
        "y, i, z",
        7,
    ),
    "softmaxes of opset 11": case("y = LogSoftmax(x) z = Hardmax<axis = 2>(x)", IMAGE, "y, z", 11),
    "resize of opset 10": case("y = Resize(x, s)", IMAGE, opset=10, s=floats([1, 1, 0.6, 2.5])),
    "resize to a multiple": case(
        'y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", s)',
        IMAGE,
        s=floats([1, 1, 3, 2]),
    ),
    "negative pads crop": case("y = Pad(x, p)", IMAGE, p=integers([0, -1, 2, -2, 0, 1, -3, 1])),
    "a backward slice clamps its start": case(
        "y = Slice(x, a, b, c, d)", IMAGE, a=integers([-50]), b=integers([-99]), c=integers([3]), d=integers([-1])
    ),
    "same padding of a transposed convolution": case(
        """y = ConvTranspose<auto_pad = "SAME_LOWER", strides = [2, 3], group = 2>(x, w, b)
           z = ConvTranspose<output_shape = [10, 12], strides = [2, 2], group = 2>(x, w, b)""",
        IMAGE,
        "y, z",
        w=normal(4, 3, 3, 4),
        b=normal(6),
    ),
    "positions of maxima in a batch": case(
        "y, i = MaxPool<kernel_shape = [2, 3], strides = [2, 2], pads = [1, 0, 0, 1], ceil_mode = 1>(x)", IMAGE, "y, i"
    ),
    "indices shorter than the data": case(
        'y = GatherElements<axis = 1>(x, i) z = ScatterElements<axis = 1, reduction = "add">(x, i, y)',
        {"x": normal(4, 5), "i": integers([[4, -1, 0], [1, 1, 2]])},
        "y, z",
    ),
    "einsum": case(
        """y = Einsum<equation = "b...ij, jk, bkk -> ...ib">(x, m, d) z = Einsum<equation = "bchw,wk">(x, m)""",
        IMAGE,
        "y, z",
        m=normal(6, 3),
        d=normal(2, 3, 3),
    ),
    "determinants pivot": case("y = Det(x)", {"x": normal(3, 5, 5) * (1 - np.eye(5, dtype=np.float32))}),
    "inverse hyperbolics of large and small numbers": case(
        "y = Asinh(x) a = Abs(x) b = Add(a, one) z = Acosh(b)",
        {"x": floats([-1e30, -3, 0, 1e-6, 2e9])},
        "y, z",
        one=floats(1),
    ),
    "LSTM with lengths and peepholes": recurrent("LSTM", 4, "", "y, h, c", ", c0, p"),
    "GRU that resets late": recurrent("GRU", 3, ", linear_before_reset = 1"),
    "GRU with a clip": recurrent("GRU", 3, ", clip = 0.8"),
    "RNN with other activations": recurrent(
        "RNN", 1, ', activations = ["LeakyRelu", "Softsign"], activation_alpha = [0.3]'
    ),
    "a long integer matmul is exact": case(
        "y = MatMulInteger(a, b, za, zb)",
        {"a": np.maximum(bytes_of(np.uint8, 2, 3, 1500), 200)},
        b=np.maximum(bytes_of(np.uint8, 1500, 4), 200),
        za=np.uint8(1),
        zb=integers([0, 1, 2, 3], np.uint8),
    ),
    "a deep integer convolution is exact": case(
        "y = ConvInteger<pads = [1, 1, 1, 1]>(x, w, z)",
        {"x": np.maximum(bytes_of(np.uint8, 1, 100, 3, 3), 200)},
        w=np.maximum(bytes_of(np.uint8, 2, 100, 3, 3), 200),
        z=np.uint8(3),
    ),
    "a loop that ends by its own count": case(
        """y, all = Loop("", go, x) <body = step (int64 i, bool again, float[2, 4, 5, 6] h) => (bool more, next, each)
           { more = Less(i, two) next = Add(h, x) each = ReduceSum<keepdims = 0>(next) }>""",
        IMAGE,
        "y, all",
        go=np.True_,
        two=integers(2),
    ),
    "a scan in both directions": case(
        """y, z = Scan(start, x, x) <num_scan_inputs = 2, scan_input_axes = [2, 2], scan_input_directions = [0, 1],
               scan_output_axes = [-1], scan_output_directions = [1],
               body = step (float[2, 4, 6] h, float[2, 4, 6] a, float[2, 4, 6] b) => (next, each)
               { next = Add(h, a) each = Mul(next, b) }>""",
        IMAGE,
        "y, z",
        start=normal(2, 4, 6),
    ),
    "sequences": case(
        """a = SplitToSequence<axis = 3>(x, four) b = SequenceInsert(a, x, one) c = SequenceErase(b, zero)
           d = SequenceMap(c) <body = each (float[2, 4, 5, n] t) => (float[2, 4, 5, n] u) { u = Neg(t) }>
           y = ConcatFromSequence<axis = -1>(d) z = SequenceAt(d, one) n = SequenceLength(d)""",
        IMAGE,
        "y, z, n",
        four=integers(4),
        one=integers(1),
        zero=integers(0),
    ),
    "a scaled linear classifier": case(
        """s = ai.onnx.ml.Scaler<offset = [1.0, -1.0], scale = [0.5, 2.0]>(x)
           y, p = ai.onnx.ml.LinearClassifier<classlabels_ints = [7, 8, 9], post_transform = "SOFTMAX",
               coefficients = [1.0, 0.0, -1.0, 0.5, 0.0, -2.0], intercepts = [0.1, 0.2, 0.3]>(s)
           r = ai.onnx.ml.LinearRegressor<targets = 2, coefficients = [1.0, 2.0, 3.0, 4.0], intercepts = [5.0, 6.0]>(s)
           n = ai.onnx.ml.Normalizer<norm = "L1">(r)""",
        {"x": normal(6, 2)},
        "y, p, r, n",
    ),
}


def grouped_query(length, past, lengths, total, options="", inputs="q, k, v"):
    feeds = {"past_k": normal(2, 2, past, 16), "past_v": normal(2, 2, past, 16, seed=1)}
    feeds |= {"lengths": integers(lengths, np.int32), "total": integers(total, np.int32)}
    if inputs == "q, k, v":
        feeds |= {"q": normal(2, length, 64), "k": normal(2, length, 32), "v": normal(2, length, 32, seed=1)}
    else:
        feeds["q"] = normal(2, length, 128)
    body = f"""y, pk, pv = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2{options}>
               ({inputs}, past_k, past_v, lengths, total{", cos, sin" * ("rotary" in options)})"""
    return case(body, feeds, "y, pk, pv", **ROTARY)


FUSED = {
    "GELUs": case(
        """a = com.microsoft.Gelu(x) b = com.microsoft.BiasGelu(x, g) c = com.microsoft.FastGelu(x, g)
           d = com.microsoft.QuickGelu(x) e = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(x, x)""",
        {"x": TOKENS},
        "a, b, c, d, e",
        g=normal(32),
    ),
    "skip layer norms": case(
        """y, "", "", s = com.microsoft.SkipLayerNormalization<epsilon = 0.01>(x, skip, g, b, c)
           z = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.01>(x, skip, g)
           r = SimplifiedLayerNormalization<epsilon = 0.01, axis = -1>(x, g)""",
        {"x": TOKENS, "skip": normal(2, 3, 32, seed=1)},
        "y, s, z, r",
        **VECTORS,
    ),
    "embedding and attention": case(
        """x, lengths = com.microsoft.EmbedLayerNormalization(ids, mask, words, places, kinds, g, b, mask)
           y = com.microsoft.Attention<num_heads = 4>(x, w, bias, lengths)""",
        {"ids": integers([[3, 1, 4], [1, 5, 0]], np.int32), "mask": PADDING},
        "y, lengths",
        **{"words": normal(6, 32), "places": normal(9, 32), "kinds": normal(2, 32)},
        **{"w": normal(32, 96) / 6, "bias": normal(96), **VECTORS},
    ),
    "causal attention with a cache": case(
        "y, present = com.microsoft.Attention<num_heads = 4, unidirectional = 1>(x, w, bias, mask, past)",
        {"x": TOKENS, "mask": integers([[1] * 5, [0, 1, 1, 1, 1]], np.int32), "past": normal(2, 2, 4, 2, 8)},
        "y, present",
        w=normal(32, 96) / 6,
        bias=normal(96),
    ),
    "multi-head attention with a cache": case(
        "y, pk, pv = com.microsoft.MultiHeadAttention<num_heads = 4, scale = 0.2>(q, k, v, bias, mask, add, k0, v0)",
        {"q": TOKENS, "k": normal(2, 3, 32, seed=1), "v": normal(2, 3, 32, seed=2), "add": normal(1, 4, 3, 4)}
        | {"mask": integers([[1] * 4, [0, 1, 1, 1]], np.int32), "k0": normal(2, 4, 1, 8), "v0": -normal(2, 4, 1, 8)},
        "y, pk, pv",
        bias=normal(96),
    ),
    "four-bit weights": case(
        """y = com.microsoft.MatMulNBits<K = 40, N = 3, bits = 4, block_size = 16>(x, w, s)
           z = com.microsoft.MatMulNBits<K = 40, N = 3, bits = 4, block_size = 16>(x, w, s, zero, "", b)""",
        {"x": normal(2, 5, 40)},
        "y, z",
        **{"w": bytes_of(np.uint8, 3, 3, 8), "s": normal(3, 3), "zero": bytes_of(np.uint8, 3, 2), "b": normal(3)},
    ),
    "rotary embeddings": case(
        """y = com.microsoft.RotaryEmbedding(x, places, cos, sin)
           z = com.microsoft.RotaryEmbedding<interleaved = 1, num_heads = 1, rotary_embedding_dim = 16>
               (x, first, cos, sin)""",
        {"x": TOKENS, "places": integers([[0, 1, 2], [8, 4, 4]]), "first": integers([2])},
        "y, z",
        **ROTARY,
    ),
    "grouped-query attention on a prompt": grouped_query(5, 0, [4, 4], 5, ", do_rotary = 1, local_window_size = 2"),
    "grouped-query attention on one token": grouped_query(1, 4, [4, 4], 5, ", do_rotary = 1", 'q, "", ""'),
    "grouped-query attention with a softcap": grouped_query(1, 3, [3, 3], 4, ", softcap = 1.5"),
}


@pytest.mark.parametrize("name", [*STANDARD, *FUSED])
def test_it_matches_onnx_runtime(runner, name):
    body, feeds, outputs, opset, stored = (STANDARD | FUSED)[name]
    model = make_model(body, feeds, outputs, opset, stored)
    assert_close(runner.run(model, feeds), run_in_onnx_runtime(model, feeds))


def test_grouped_query_attention_keeps_each_samples_own_length(runner):
    body, feeds, outputs, opset, stored = grouped_query(1, 6, [6, 2], 7, ", do_rotary = 1")
    model = make_model(body, feeds, outputs, opset, stored)
    got, want = runner.run(model, feeds), run_in_onnx_runtime(model, feeds)
    assert_close({"y": got["y"], "pk": got["pk"][:, :, :3]}, {"y": want["y"], "pk": want["pk"][:, :, :3]})


@pytest.mark.parametrize(("new", "ends"), [(8, [7, 7]), (1, [3, 3]), (1, [5, 4]), (1, [8, 6])])
def test_grouped_query_attention_keeps_its_window_in_a_buffer(runner, new, ends):
    options = ", do_rotary = 1, local_window_size = 3, sliding_window_cache = 1"
    body, feeds, outputs, opset, stored = grouped_query(new, 5, ends, max(ends) + 1, options)
    model = make_model(body, feeds, outputs, opset, stored)
    got, want = runner.run(model, feeds), run_in_onnx_runtime(model, feeds)
    assert got["pk"].shape == want["pk"].shape
    assert_close(got, {"y": want["y"]})
    assert_close({"pv": got["pv"][:, :, :3]}, {"pv": want["pv"][:, :, :3]})  # the places that are always in use


def test_grouped_query_attention_norms_its_heads_before_it_rotates_them():
    """ONNX Runtime has these inputs only on GPUs, so it gets the norms as nodes."""
    attend = "y, pk, pv = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1, do_rotary = 1{}>"
    fused = (
        attend.format(", k_norm_epsilon = 0.5") + '(q, k, v, "", "", ends, total, cos, sin, "", "", "", "", "", a, b)'
    )
    apart = f"""nq = RMSNormalization<epsilon = 1e-6>(q, a) nk = RMSNormalization<epsilon = 0.5>(k, b)
                {attend.format("")}(nq, nk, v, "", "", ends, total, cos, sin)"""
    feeds = {name: normal(1, 3, 16, seed=seed) for seed, name in enumerate("qkv")}
    stored = ROTARY | {"a": normal(16), "b": normal(16, seed=1), "ends": np.int32([2]), "total": np.int32(3)}
    fused, apart = (make_model(body, feeds, "y, pk", 23, stored) for body in (fused, apart))
    assert_close(run_in_cotan(fused, feeds), run_in_onnx_runtime(apart, feeds))


def test_an_unknown_option_of_a_fused_op_is_refused(runner):
    body, feeds, outputs, opset, stored = grouped_query(1, 3, [3, 3], 4, ", novel = 1")
    assert "novel" in runner.error(make_model(body, feeds, outputs, opset, stored), feeds)


@pytest.mark.parametrize("use_cache", [False, True])
def test_an_input_picks_the_branch(runner, use_cache):
    body = """y = If(use_cache_branch) <
        then_branch = cached () => (a) <float[2] w = {1, 2}> { both = Concat<axis = 0>(past, x) a = Mul(both, w) },
        else_branch = fresh () => (b) <float[2] w = {3, 4}> { b = Mul(x, w) }>"""
    feeds = {"x": normal(1, 2), "past": normal(3, 2), "use_cache_branch": np.array([use_cache])}
    model = make_model(body, feeds)
    assert_close(runner.run(model, feeds), run_in_onnx_runtime(model, feeds))


def test_functions_nest_and_take_attributes(runner):
    functions = """
        <domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.5> (a) => (b) { t = LeakyRelu<alpha: float = @slope>(a) b = Add(t, a) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <first> (a) => (t, b) { t = local.Leak<slope: float = @first>(a) b = local.Leak(t) }"""
    x = normal(7)
    got = runner.run(make_model("t, y = local.Twice<first = 0.25>(x)", {"x": x}, functions=functions), {"x": x})
    assert_close(got, {"y": np.where(x > 0, 4 * x, 1.25 * 1.5 * x)})


def test_four_bit_weights_dequantize_in_blocks(runner):
    weights, scales = np.arange(-8, 7).reshape(3, 5), normal(3, 3)
    model = make_model("y = DequantizeLinear<axis = 1, block_size = 2>(w, s)", {"s": scales})
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [3, 5], weights.ravel()))
    assert_close(runner.run(model, {"s": scales}), {"y": weights * scales.repeat(2, 1)[:, :5]})


def test_gradients_pass_straight_through_quantization_until_it_saturates(runner):
    feeds = {"x": floats([-9, -0.26, 0.04, 12.4, 30])}
    stored = {"s": floats(0.1), "z": np.uint8(10)}
    model = make_model("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", feeds, stored=stored)
    assert_close(runner.grad(model, feeds, ["x"]), {"y": [-1, -0.3, 0, 12.4, 24.5], "grad.x": [0.0, 1, 1, 1, 0]})


@pytest.mark.parametrize(
    ("body", "indices"),
    [
        ("y = GatherND(x, i)", [[0, 3]]),
        ("y = GatherND(x, i)", [[1, -4]]),
        ("y = NegativeLogLikelihoodLoss(x, i)", [0, -1]),
        ("y = Gather(x, i)", [2]),
    ],
)
def test_an_index_out_of_range_is_an_error(runner, body, indices):
    feeds = {"x": normal(2, 3), "i": integers(indices)}
    assert '"y"' in runner.error(make_model(body, feeds), feeds)
