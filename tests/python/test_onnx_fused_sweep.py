"""Attention, rotary embeddings and the fused norms, with seeded random choices of every attribute and input."""

import os

import numpy as np
import onnx.reference
import pytest
from onnx_models import assert_close, make_model, run_in_cotan, run_in_onnx_runtime

SEEDS = range(int(os.environ.get("COTAN_SWEEP_SEEDS", "40")))


class Draw:
    """One node, and the feeds for it."""

    def __init__(self, seed):
        self.rng, self.feeds, self.attributes = np.random.default_rng(seed), {}, {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def coin(self):
        return self.pick(False, True)

    def maybe_set(self, **choices):
        self.attributes |= {name: self.pick(*values) for name, values in choices.items() if self.coin()}

    def feed(self, value, dtype=None):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(value, dtype)
        return name

    def floats(self, *shape):
        return self.feed(self.rng.standard_normal(shape), np.float32)

    def maybe_floats(self, *shape):
        return self.floats(*shape) if self.coin() else '""'

    def integers(self, low, high, *shape, dtype=np.int32):
        return self.feed(self.rng.integers(low, high, shape, endpoint=True), dtype)

    def model(self, op, inputs, outputs, opset=21):
        attributes = ", ".join(f"{name} = {value}" for name, value in self.attributes.items())
        body = f"{outputs} = {op}{f'<{attributes}>' if attributes else ''}({', '.join(inputs)})"
        return make_model(body, self.feeds, outputs.replace(', ""', ""), opset)


NONE = '""'


def standard_attention(draw):
    batch, shared, queries, keys = draw.pick(1, 2), draw.pick(1, 2), draw.pick(1, 3, 5), draw.pick(3, 5)
    heads, opset, cache = shared * draw.pick(1, 2), draw.pick(23, 24, 25), draw.pick("none", "past", "static")
    shapes = [(heads, queries, 8), (shared, keys, 8), (shared, keys, 4)]
    if draw.coin():
        draw.attributes |= {"q_num_heads": heads, "kv_num_heads": shared}
        inputs = [draw.floats(batch, length, count * width) for count, length, width in shapes]
    else:
        inputs = [draw.floats(batch, *shape) for shape in shapes]
    draw.maybe_set(is_causal=[0, 1, 1], scale=[0.2], softcap=[0.0, 1.5], qk_matmul_output_mode=[0, 1, 2, 3])
    draw.maybe_set(softmax_precision=[1, 11])
    if draw.attributes.get("softcap"):  # the reference evaluator caps the scores of mode 0, against the standard's text
        draw.attributes["qk_matmul_output_mode"] = draw.pick(1, 2, 3)
    if opset == 25:
        draw.maybe_set(left_window_size=[-1, 0, 1, 2], right_window_size=[-1, 0, 1, 2])
    total = keys + 2 * (cache == "past")
    shape = (*draw.pick((), (1, 1), (batch, 1), (batch, heads)), queries, total if opset < 24 else draw.pick(total, 2))
    mask = draw.pick(None, draw.rng.random(shape) < 0.6, draw.rng.standard_normal(shape, np.float32) * 4)
    inputs.append(NONE if mask is None else draw.feed(mask))
    if cache == "past":
        inputs += [draw.floats(batch, shared, 2, 8), draw.floats(batch, shared, 2, 4)]
    elif cache == "static" and opset > 23:
        inputs += [NONE, NONE, draw.integers(0, keys, batch, dtype=np.int64)]
    return draw.model("Attention", inputs, draw.pick("y", "y, k, v", "y, k, v, scores"), opset)


def standard_rotary(draw):
    heads, width = draw.pick(1, 2), draw.pick(0, 4, 8)
    draw.attributes |= {"num_heads": heads, "rotary_embedding_dim": width}
    draw.maybe_set(interleaved=[0, 1])
    rows = draw.pick((9,), (2, 3))
    inputs = [draw.floats(*draw.pick((2, 3, heads * 8), (2, heads, 3, 8)))]
    inputs += [draw.floats(*rows, (width or 8) // 2) for _ in range(2)]
    if rows == (9,):
        inputs.append(draw.integers(0, 8, 2, 3, dtype=np.int64))
    return draw.model("RotaryEmbedding", inputs, "y", 23)


def grouped_query_attention(draw):
    shared, past, length = draw.pick(1, 2), draw.pick(0, 3), draw.pick(1, 4)
    heads, total = shared * draw.pick(1, 2), past + length
    batch = 1 if past and length > 1 else draw.pick(1, 3)
    draw.attributes |= {"num_heads": heads, "kv_num_heads": shared}
    draw.maybe_set(causal=[0, 1], scale=[0.0, 0.2], softcap=[0.0, 1.5], smooth_softmax=[-1, 0, 1])
    draw.maybe_set(do_rotary=[0, 1, 1], rotary_interleaved=[0, 1], k_quant_type=['"NONE"'], qk_output=[0, 1, 2])
    shows_scores = draw.attributes.get("qk_output", 0) > 0
    if draw.attributes.get("causal", 1):
        draw.maybe_set(local_window_size=[-1, 1, 2])
    if draw.coin():
        inputs = [draw.floats(batch, length, count * 32) for count in (heads, shared, shared)]
    else:
        inputs = [draw.floats(batch, length, (heads + 2 * shared) * 32), NONE, NONE]
    capacity = draw.pick(past, total + 2)
    inputs += [draw.floats(batch, shared, capacity, 32) if capacity else NONE for _ in range(2)]
    # Under a window, ONNX Runtime's kernels disagree on what the padding of a prompt gives.
    shortest = total if length > 1 and "local_window_size" in draw.attributes else 1
    ends = np.array([total, *draw.rng.integers(shortest, total + 1, batch - 1)])
    inputs += [draw.feed(ends - 1, np.int32), draw.feed(total, np.int32)]
    if draw.attributes.get("do_rotary"):
        pairs = draw.pick(8, 16)
        inputs += [draw.floats(20, pairs), draw.floats(20, pairs)]
        inputs.append(draw.integers(0, 9, batch, length, dtype=np.int64) if draw.coin() else NONE)
    else:
        inputs += [NONE] * 3
    inputs += [draw.maybe_floats(draw.pick(1, batch), draw.pick(1, heads), length, total), draw.maybe_floats(heads)]
    return draw.model("com.microsoft.GroupQueryAttention", inputs, "y, k, v, scores" if shows_scores else "y, k, v")


def quantized_cache(draw):
    shared, past, length, bits = draw.pick(1, 2), draw.pick(0, 3), draw.pick(1, 4), draw.pick(8, 4)
    kind = draw.pick("PER_TENSOR", "PER_CHANNEL")
    draw.attributes |= {"num_heads": 2 * shared, "kv_num_heads": shared, "kv_cache_bit_width": bits}
    draw.attributes |= {"k_quant_type": f'"{kind}"', "v_quant_type": f'"{kind}"'}
    inputs = [draw.floats(1, length, count * 16) for count in (2 * shared, shared, shared)]
    codes = (-128, 127, 1, shared, past, 16) if bits == 8 else (0, 255, 1, shared, past, 8)
    inputs += [draw.integers(*codes, dtype=np.int8 if bits == 8 else np.uint8) for _ in range(2)]
    inputs += [draw.feed([past + length - 1], np.int32), draw.feed(past + length, np.int32), *[NONE] * 5]
    shape = (1,) if kind == "PER_TENSOR" else (1, shared, 1, 16)
    inputs += [draw.feed(draw.rng.uniform(2, 5, shape) / 2**bits, np.float32) for _ in range(2)]
    return draw.model("com.microsoft.GroupQueryAttention", inputs, "y, k, v")


def fused_layer(draw):
    """FusedConv, FusedGemm and FusedMatMul."""
    kind = draw.pick("FusedConv", "FusedGemm", "FusedMatMul")
    if kind == "FusedMatMul":
        draw.maybe_set(transA=[0, 1], transB=[0, 1], transBatchA=[0, 1], transBatchB=[0, 1], alpha=[0.5])
        return draw.model("com.microsoft.FusedMatMul", [draw.floats(3, 3, 3, 3) for _ in range(2)], "y")
    settings = {"Relu": [], "Tanh": [], "Sigmoid": [], "LeakyRelu": [0.3], "HardSigmoid": [0.3, 0.4]}
    settings |= {"Clip": [-0.5, 1.0]} if kind == "FusedConv" else {"Elu": [0.7], "Softsign": [], "Selu": [1.1, 0.9]}
    activation = draw.pick(*settings)
    draw.attributes["activation"] = f'"{activation}"'
    if kind == "FusedGemm":
        names = ["activation_alpha", "activation_gamma" if activation == "Selu" else "activation_beta"]
        draw.attributes |= dict(zip(names, settings[activation], strict=False))
        draw.maybe_set(transA=[0, 1], transB=[0, 1], alpha=[0.5], beta=[2.0])
        return draw.model("com.microsoft.FusedGemm", [draw.floats(4, 4), draw.floats(4, 4), draw.floats(4)], "y")
    draw.attributes |= {"pads": [1, 1, 1, 1]} | (
        {"activation_params": settings[activation]} if settings[activation] else {}
    )
    inputs = [draw.floats(2, 3, 5, 5), draw.floats(4, 3, 3, 3), draw.maybe_floats(4), draw.maybe_floats(2, 4, 5, 5)]
    return draw.model("com.microsoft.FusedConv", inputs, "y")


def linear_attention(draw):
    rule, length, heads = draw.pick("linear", "gated", "delta", "gated_delta"), draw.pick(1, 5), draw.pick(2, 4)
    draw.attributes |= {"q_num_heads": heads, "kv_num_heads": 2, "update_rule": f'"{rule}"'}
    draw.maybe_set(scale=[0.0, 0.3])
    keys = draw.feed(draw.rng.standard_normal((2, length, 2 * 8)) / 3, np.float32)
    inputs = [draw.floats(2, length, heads * 8), keys, draw.floats(2, length, 2 * 4), draw.maybe_floats(2, 2, 8, 4)]
    inputs.append(draw.feed(-draw.rng.random((2, length, draw.pick(2, 16))), np.float32) if "gated" in rule else NONE)
    inputs.append(draw.feed(draw.rng.random((2, length, 2)), np.float32) if "delta" in rule else NONE)
    return draw.model("com.microsoft.LinearAttention", inputs, "y, state")


def standard_under_another_name(draw):
    kind = draw.pick("CausalConvWithState", "GatherND", "GridSample", "Trilu")
    inputs = [draw.floats(2, 3, 5) if kind != "GridSample" else draw.floats(2, 3, 5, 5)]
    if kind == "CausalConvWithState":
        draw.maybe_set(activation=['"silu"', '"none"'])
        inputs += [draw.floats(3, 1, 3), draw.maybe_floats(3), draw.maybe_floats(2, 3, 2)]
    elif kind == "GridSample":
        draw.maybe_set(mode=['"bilinear"', '"bicubic"'], align_corners=[0, 1], padding_mode=['"border"'])
        inputs.append(draw.floats(2, 4, 4, 2))
    else:
        inputs.append(draw.integers(0, 1, *((4, 2) if kind == "GatherND" else ()), dtype=np.int64))
    return draw.model(f"com.microsoft.{kind}", inputs, "y, state" if kind == "CausalConvWithState" else "y")


def padding_mask(draw, queries, keys, kinds):
    """Every row keeps its first key, since a row of nothing but penalties is mostly rounding error."""
    kind = draw.pick(None, *kinds)
    if kind == "ends":
        return draw.integers(1, keys, 2)
    if kind == "ends and starts":
        return draw.feed([*draw.rng.integers(2, keys + 1, 2), *draw.rng.integers(0, 2, 2)], np.int32)
    shapes = {"keys": (2, keys), "queries and keys": (2, queries, keys)}
    return draw.feed((draw.rng.random(shapes[kind]) < 0.6) | (np.arange(keys) == 0), np.int32) if kind else NONE


def padded_options(draw):
    draw.attributes["num_heads"] = 2
    draw.maybe_set(unidirectional=[0, 1], scale=[0.0, 0.2], mask_filter_value=[-3.0, -1e30])


def multi_head_attention(draw):
    padded_options(draw)
    queries, past = draw.pick(1, 3), draw.pick(0, 2)
    keys = queries if draw.attributes.get("unidirectional") and queries > 1 else draw.pick(queries, 4)
    is_split = not past and draw.coin()
    width = 8 if past or is_split else draw.pick(4, 8)
    inputs = [draw.floats(2, queries, 16)]
    inputs += [draw.floats(*((2, 2, keys, size) if is_split else (2, keys, 2 * size))) for size in (8, width)]
    inputs += [draw.maybe_floats(32 + 2 * width)]
    inputs += [padding_mask(draw, queries, past + keys, ["ends", "keys", "queries and keys"])]
    inputs += [draw.maybe_floats(draw.pick(1, 2), draw.pick(1, 2), queries, past + keys)]
    inputs += [draw.floats(2, 2, past, size) for size in (8, width) if past]
    return draw.model("com.microsoft.MultiHeadAttention", inputs, "y, k, v" if past else "y")


def projected_attention(draw):
    padded_options(draw)
    length, past = draw.pick(1, 3), draw.pick(0, 2)
    width = 16 if past else draw.pick(8, 16)
    if width != 16:
        draw.attributes["qkv_hidden_sizes"] = [16, 16, width]
    inputs = [draw.floats(2, length, 3), draw.floats(3, 32 + width), draw.floats(32 + width)]
    kinds = ["ends", "keys", "queries and keys"] + ["ends and starts"] * (past + length > 1)
    inputs += [padding_mask(draw, length, past + length, kinds)]
    bias = (draw.pick(1, 2), draw.pick(1, 2), length, length)
    inputs += [draw.floats(2, 2, 2, past, 8)] if past else [NONE, draw.maybe_floats(*bias)]
    return draw.model("com.microsoft.Attention", inputs, "y, present" if past else "y")


def rotary(draw):
    width = draw.pick(4, 8)
    if width == 4 or draw.coin():
        draw.attributes |= {"num_heads": 2, "rotary_embedding_dim": width}
    draw.maybe_set(interleaved=[0, 1], scale=[1.0], is_packed_batching=[0])
    inputs = [draw.floats(*draw.pick((2, 3, 16), (2, 2, 3, 8)))]
    inputs += [draw.integers(0, 5, *draw.pick((1,), (2, 3)), dtype=np.int64)]
    inputs += [draw.floats(9, width // 2), draw.floats(9, width // 2)]
    return draw.model("com.microsoft.RotaryEmbedding", inputs, "y")


def skip_norm(draw):
    op = draw.pick("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
    draw.maybe_set(epsilon=[0.5])
    inputs = [draw.floats(2, 3, 8), draw.floats(*draw.pick((2, 3, 8), (1, 3, 8), (3, 8))), draw.floats(8)]
    inputs += [draw.maybe_floats(8) for _ in range(1 if "Simplified" in op else 2)]
    return draw.model(f"com.microsoft.{op}", inputs, draw.pick("y", 'y, "", "", total', "y, mean, inverse, total"))


def embedding_norm(draw):
    draw.maybe_set(epsilon=[0.5], mask_index_type=[1])
    has_segments = draw.coin()
    inputs = [draw.integers(0, 5, 2, 3), draw.integers(0, 1, 2, 3) if has_segments else NONE]
    inputs += [draw.floats(6, 8), draw.floats(9, 8), draw.floats(2, 8) if has_segments else NONE]
    inputs += [draw.floats(8), draw.floats(8), draw.integers(0, 1, 2, 3) if draw.coin() else NONE]
    inputs += [draw.integers(0, 8, draw.pick(1, 2), 3) if draw.coin() else NONE]
    return draw.model("com.microsoft.EmbedLayerNormalization", inputs, "y, lengths, total")


def row_norm(draw):
    op = draw.pick("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization")
    draw.maybe_set(axis=[-1, 1, 0], epsilon=[0.5], stash_type=[1])
    shape = (2, 3, 4)[draw.attributes.get("axis", -1) :]
    inputs = [draw.floats(2, 3, 4), draw.floats(*draw.pick(shape, (4,), (2, 1, 4)))]
    if op == "LayerNormalization" and draw.coin():
        inputs.append(draw.floats(*shape))
    return draw.model(op, inputs, "y", 23 if op == "RMSNormalization" else 21)


def run_in_reference(model, feeds):
    evaluator = onnx.reference.ReferenceEvaluator(model)
    return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


# ONNX Runtime lacks some forms of the standard's attention, such as a short mask.
ORACLES = {standard_attention: run_in_reference} | dict.fromkeys(
    [
        standard_rotary,
        grouped_query_attention,
        quantized_cache,
        fused_layer,
        linear_attention,
        standard_under_another_name,
        multi_head_attention,
        projected_attention,
        rotary,
        skip_norm,
        embedding_norm,
        row_norm,
    ],
    run_in_onnx_runtime,
)


@pytest.mark.parametrize("make", ORACLES)
def test_random_nodes_match(make):
    for seed in SEEDS:
        draw = Draw(seed)
        model = make(draw)
        try:
            assert_close(run_in_cotan(model, draw.feeds), ORACLES[make](model, draw.feeds))
        except Exception as fault:
            fault.add_note(f"seed {seed}: {onnx.printer.to_text(model.graph)}")
            raise


@pytest.mark.parametrize("window", [None, 3])
def test_chunks_that_are_padded_on_the_right_attend_with_their_real_tokens(window):
    """What lies in the padding, and past a cache's end, is unspecified."""
    draw, before, counts, capacity = Draw(0), np.array([0, 5, 3, 2]), np.array([4, 2, 0, 1]), 4 if window else 9
    draw.attributes |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    draw.attributes |= {"local_window_size": window, "sliding_window_cache": 1} if window else {}
    inputs = [draw.floats(4, 4, heads * 16) for heads in (4, 2, 2)] + [draw.floats(4, 2, capacity, 16) for _ in "kv"]
    inputs += [draw.feed(before + counts - 1, np.int32), draw.feed(9, np.int32), draw.floats(20, 8), draw.floats(20, 8)]
    model = draw.model(
        "com.microsoft.GroupQueryAttention", [*inputs, *[NONE] * 7, draw.feed(counts, np.int32)], "y, k, v"
    )
    got, expected = run_in_cotan(model, draw.feeds), run_in_onnx_runtime(model, draw.feeds)
    for row, (count, end) in enumerate(zip(counts, before + counts, strict=True)):
        held = end if end <= capacity else end - 2 * -((capacity - end) // 2)
        parts = {"y": np.s_[row, :count], "k": np.s_[row, :, :held], "v": np.s_[row, :, :held]}
        for name, part in parts.items():
            np.testing.assert_allclose(got[name][part], expected[name][part], 1e-4, 1e-5)
