"""The rows of the conformance table for arrays, layers and quantized data, written again in JAX."""

import math

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

jax.config.update("jax_enable_x64", True)


def joined(*parts):
    return jnp.concatenate([part.ravel() for part in parts])


def pulled_back(function, dy, *operands):
    return jax.vjp(function, *operands)[1](dy)


def recurrence(xs, h, w, reverse=False):
    def step(h, x):
        following = jnp.tanh(h @ w * 0.3 + x)
        return following, following * h

    return joined(*lax.scan(step, h, xs, reverse=reverse))


def halving(a, b):
    """JAX's own while loop has no gradient."""

    def step(carry, _):
        return lax.cond(carry[0] > 0.25, lambda x, y: (x * 0.5, jnp.sin(y) + x * b), lambda *same: same, *carry), None

    return joined(*lax.scan(step, (a, b), length=6)[0])


def root_or_product(a, b):
    return lax.cond(a > 0, lambda: jnp.sqrt(a) * jnp.sin(b), lambda: a * b * b)


def non_max_suppression(low, high, scores):
    shared = jnp.minimum(high[:, :, None], high[:, None]) - jnp.maximum(low[:, :, None], low[:, None])
    shared, area = shared.clip(0).prod(-1), (high - low).prod(-1)
    overlaps = shared / (area[:, :, None] + area[:, None] - shared) > 0.25
    taken = []
    for _ in range(7):
        best = scores.argmax(-1)
        taken.append(jnp.where(scores.max(-1) > -jnp.inf, best, -1))
        scores = jnp.where(jnp.take_along_axis(overlaps, best[..., None], 1), -jnp.inf, scores)
    return jnp.stack(taken, -1).astype(np.int32)


def random_bits(key, shape):
    def mix(x):
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    return mix(mix(jnp.arange(math.prod(shape), dtype=np.uint32) + key[0]) ^ key[1]).reshape(shape)


def dropout(x, rate, key):
    return jnp.where(random_bits(key, x.shape) >= np.uint32(round(rate * 2**32)), x / (1 - rate), 0)


def scatter(combine):
    def twin(x, indices, updates):
        columns = jnp.arange(x.shape[1])
        for rows, row in zip(indices, updates, strict=True):
            x = x.at[rows, columns].set(combine(x[rows, columns], row), unique_indices=True)
        return x

    return twin


def conv(stride=1, padding=0, dilation=1, groups=1):
    def twin(x, w):
        def each(option):
            return option if isinstance(option, list) else [option] * (x.ndim - 2)

        pads = [p if isinstance(p, tuple) else (p, p) for p in each(padding)]
        return lax.conv_general_dilated(x, w, each(stride), pads, None, each(dilation), feature_group_count=groups)

    return twin


def centred(codes, zero):
    return codes.astype(np.float64) - zero


def integer_product(product):
    return lambda x, w, x_zero, w_zero: product(centred(x, x_zero), centred(w, w_zero)).astype(np.int32)


def dynamic_quantize(x):
    low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    scale = (high - low) / 255
    zero = jnp.round(-low / scale)
    return joined(jnp.clip(jnp.round(x / scale) + zero, 0, 255), jnp.round(scale * 64), zero).astype(np.uint8)


def conv_transpose(x, w):
    return pulled_back(lambda image: conv(2, 1, groups=2)(image, w), x, jnp.zeros((2, 4, 10, 13)))[0]


def windows(x, window, stride, pads, fill, dilation=None):
    """The taps of each window, along a new first axis."""
    dilation = dilation or [1] * len(window)
    x = jnp.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)
    axes = list(zip(x.shape[2:], window, stride, dilation, strict=True))

    def tap(at):
        ranges = [slice(i * d, n - (k - 1 - i) * d, s) for i, (n, k, s, d) in zip(at, axes, strict=True)]
        return x[(..., *ranges)]

    return jnp.stack([tap(at) for at in np.ndindex(*window)])


def overlapping(x, fill):
    return windows(x, [3, 3], [2, 2], [(1, 1)] * 2, fill)


def maxpool(x):
    return overlapping(x, -np.inf).max(0)


def cross_entropy(logits, labels):
    return jnp.where(labels < 9, 0, -jnp.take_along_axis(nn.log_softmax(logits), labels[..., None], -1)[..., 0])


def capped_cross_entropy(x, labels, bias, w):
    logits = 3 * jnp.tanh(0.75 * (x @ w.T + bias) / 3)
    return 0.875 * cross_entropy(logits, labels) - 0.125 * jnp.where(labels < 9, 0, nn.log_softmax(logits).mean(-1))


def standardized(x, axes=-1):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 1e-5)


def rms(x, eps=1e-5):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + eps)


def channels(vector):
    return vector[:, None, None]


def group_norm(x, gamma, beta):
    return standardized(x.reshape(2, 3, -1)).reshape(x.shape) * channels(gamma) + channels(beta)


def ada_norm(x, scale, shift):
    return standardized(x) * (1 + scale) + shift


def norm_backward(norm):
    return lambda x, gamma, dy: joined(*pulled_back(norm, dy, x, gamma, gamma))


def attention(q, k, v, visible=lambda ahead: True, mask=True, bias=0, scale=None, drop=lambda p: p):
    """On [B, S, H, D]. `visible` takes how far a key is ahead of a query, with the last of each aligned."""
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[3] ** -0.5) + bias
    ahead = np.arange(-k.shape[1], 0) - np.arange(-q.shape[1], 0)[:, None]
    shown = jnp.broadcast_to(mask & visible(ahead), scores.shape)
    return jnp.einsum("bhqk,bkhd->bqhd", drop(nn.softmax(jnp.where(shown, scores, -1e300)) * shown), v)


def heads_first(**options):
    return lambda *qkv: attention(*(x.swapaxes(1, 2) for x in qkv), **options).swapaxes(1, 2)


def causal(ahead):
    return ahead <= 0


def lstm(x, w_ih, w_hh, bias, cell):
    def step(state, given):
        i, f, g, o = jnp.split(given @ w_ih.T + state[0] @ w_hh.T + 2 * bias, 4, -1)
        c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
        h = nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    last, y = lax.scan(step, (jnp.tanh(cell[0]), cell[0]), x)
    return joined(y, *last)


def gru_both_ways_with_lengths(x, w_ih, w_hh, bias, hidden, lengths):
    def direction(w_hh, bias, first, reverse):
        def step(h, time):
            given, recalled = jnp.split(x[time] @ w_ih.T - bias, 3, -1), jnp.split(h @ w_hh.T + bias, 3, -1)
            r, z = (nn.sigmoid(given[gate] + recalled[gate]) for gate in range(2))
            new = (1 - z) * jnp.tanh(given[2] + r * recalled[2]) + z * h
            active = time < lengths[:, None]
            return jnp.where(active, new, h), jnp.where(active, new, 0)

        return lax.scan(step, first, jnp.arange(len(x)), reverse=reverse)

    (last, y), (first, y_back) = direction(w_hh, bias, hidden[0], False), direction(-w_hh, 0, hidden[1], True)
    return joined(jnp.concatenate([y, y_back], -1), last, first)


def plain_rnn(function, given, w_hh, reverse=False):
    return lax.scan(lambda h, x: (function(x + h @ w_hh.T),) * 2, jnp.zeros_like(given[0]), given, reverse=reverse)


def rnn_batch_first(x, w_ih, w_hh):
    last, y = plain_rnn(jnp.tanh, x.swapaxes(0, 1) @ w_ih.T, w_hh)
    return joined(y.swapaxes(0, 1), last)


def rotary(x, cos, sin):
    z = (x[..., :5] + 1j * x[..., 5:]) * (cos + 1j * sin)
    return jnp.concatenate([z.real, z.imag], -1)


def rotary_interleaved(x, cos, sin):
    z = (x[..., ::2] + 1j * x[..., 1::2]) * (cos + 1j * sin)
    return jnp.stack([z.real, z.imag], -1).reshape(x.shape)


def nine_trees(targets):
    def ensemble(x):
        t = np.arange(9)
        leaves = 3 * t + jnp.where(x[:, t % 5] <= t / 4 - 1, 0, jnp.where(x[:, (t + 1) % 5] > 0, 1, 2))
        return (jax.nn.one_hot(leaves % targets, targets) * (leaves / 8 - 1)[..., None]).sum(1)

    return ensemble


def cached_attention(scale, window=math.inf, cap=None, interleaved=False):
    def rotated(x, cos, sin):
        pairs = np.arange(cos.shape[-1])
        first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
        z = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)[:, :, None]
        return x.at[..., first].set(z.real).at[..., second].set(z.imag)

    def step(cache, q, k, v, starts, counts, *more):
        q, k = (rotated(q, *more), rotated(k, *more)) if len(more) == 2 else (q, k)
        rows, places, capacity = len(q), np.arange(q.shape[1]), cache.shape[3]
        position = starts[:, None] + places
        is_token = (places < counts[:, None]) & (position >= 0) & (position < capacity)
        slots = jnp.where(is_token, position, capacity)
        cache = cache.at[np.arange(rows)[:, None], :, :, slots].set(jnp.stack([k, v], 2), mode="drop")
        keys, values = jnp.repeat(cache, q.shape[2] // k.shape[2], 2).swapaxes(0, 1)
        scores = jnp.einsum("bqhd,bhkd->bhqk", q, keys) * scale
        scores = cap * jnp.tanh(scores / cap) if cap else scores
        scores += more[0][..., :capacity].swapaxes(1, 2) if len(more) == 1 else 0
        behind = position[..., None] - np.arange(capacity)
        shown = (is_token[..., None] & (behind >= 0) & (behind < window))[:, None]
        weights = nn.softmax(jnp.where(shown, scores, -1e300)) * shown
        return joined(cache, jnp.einsum("bhqk,bhkd->bqhd", weights, values))

    return step


def sample(logits, temperature, top_k, top_p, min_p, draw):
    likelier = logits[:, None, :] > logits[:, :, None]
    weights = jnp.exp((logits - logits.max(1, keepdims=True)) / temperature)
    weights *= (top_k <= 0) | (likelier.sum(2) < top_k)
    weights *= (likelier * weights[:, None, :]).sum(2) < top_p * weights.sum(1, keepdims=True)
    weights *= weights >= min_p
    drawn = (weights.cumsum(1) > draw * weights.sum(1, keepdims=True)).argmax(1)
    return jnp.where(temperature[:, 0] > 0, drawn, logits.argmax(1)).astype(np.int32)


def padded(mode, **options):
    return lambda x: jnp.pad(x, [(0, 1), (2, 0), (3, 4)], mode, **options)


def from_blocks(data, name):
    """The weights as the gguf package decodes them."""
    kind = gguf.GGMLQuantizationType[name]
    shape = jax.ShapeDtypeStruct(gguf.quant_shape_from_byte_shape(data.shape, kind), np.float32)
    return jax.pure_callback(lambda data: gguf.dequantize(np.asarray(data), kind), shape, data).astype(np.float64)


def from_groups(codes, scales, zeros, bits, depth, level=lambda codes: codes, highest_first=False):
    shifts = np.arange(0, 8, bits)[:: -1 if highest_first else 1]
    codes = (codes[..., None] >> shifts & (1 << bits) - 1).reshape(*scales.shape, -1)
    return ((level(codes) - jnp.asarray(zeros)[..., None]) * scales[..., None]).reshape(len(codes), -1)[:, :depth]


def normal_float(codes):
    return jnp.asarray(np.float32(NORMAL_FLOATS), np.float64)[codes]


def signs(x):
    return jnp.sign(x.round())


BLOCK_FORMATS = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
NORMAL_FLOATS = [
    *[-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0],
    *[0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1],
]
ACTIVATIONS = {
    **{name: getattr(jnp, name) for name in ["tanh", "exp", "log", "sqrt", "abs", "reciprocal", "sin", "cos", "tan"]},
    **{name: getattr(jnp, name) for name in ["atan", "round", "floor", "ceil", "sign"]},
    **{name: getattr(nn, name) for name in ["relu", "silu", "sigmoid", "softplus", "elu", "leaky_relu", "mish"]},
    **{name: getattr(nn, name) for name in ["hard_swish", "hard_sigmoid", "log_sigmoid"]},
    "gelu": lambda x: nn.gelu(x, approximate=False),
    "gelu_tanh": nn.gelu,
    "rsqrt": lax.rsqrt,
    "neg": jnp.negative,
    "erf": lax.erf,
    "softsign": nn.soft_sign,
    "clip": nn.relu6,
}
STRIDED = conv([2, 1], [(1, 2), (0, 1)], [1, 2])

TWINS = {
    **ACTIVATIONS,
    **{
        f"{name}_backward": lambda x, dy, f=f: pulled_back(f, dy, x)[0] + x + dy * 0.5
        for name, f in ACTIVATIONS.items()
    },
    "expm1": jnp.expm1,
    "log1p": jnp.log1p,
    "relu_backward_op": lambda x, dy: pulled_back(nn.relu, dy, x)[0] + x,
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "pow": jnp.power,
    "pow_whole": lambda x: x**2 + x**3 + x**4,
    "fmod": jnp.fmod,
    "remainder": jnp.remainder,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "where": jnp.where,
    "compare": lambda a, b: joined(a < b, a >= b, a.round() == b.round()),
    "logic": lambda a, b: joined(a & b, a | ~b, a ^ b),
    "cast_to_integer": lambda x: x.astype(np.int32),
    "cast_from_integer": jnp.multiply,
    "stop_gradient": lambda x: lax.stop_gradient(x.round()) * x,
    "barrier": lambda x: jnp.sin(x) ** 2,
    "all_reduce_alone": lambda a, b: jnp.sin(a) * b,
    "custom_gradient": lambda a, b: jnp.exp(a) * b,
    "scan": recurrence,
    "scan_reversed_with_checkpoints": lambda *operands: recurrence(*operands, reverse=True),
    "while_loop": halving,
    "cond": lambda a, b: root_or_product(a, b) + root_or_product(-a, b),
    "integer_arithmetic": lambda a, b: joined(a * b - b, lax.div(a, b[None]), jnp.fmod(a, b), a % -b, a**b),
    "integer_extrema": lambda a, b: joined(jnp.maximum(a, b), jnp.minimum(a, b), abs(a), jnp.sign(a)),
    "narrow_integers": lambda a, b: (a * a).astype(np.int32) + (b + b).astype(np.int32),
    "bitwise": lambda a, b: joined(a << b, a >> b, (a & ~b) ^ (a | b)),
    "random_bits": lambda key: random_bits(key, (3, 37)),
    "dropout": lambda x, key: dropout(x, 0.3, key),
    "sum_all": jnp.sum,
    "sum_rows": lambda x: x.sum(-1),
    "sum_columns": lambda x: x.sum(0, keepdims=True),
    "mean_apart": lambda x: x.mean((0, 2)),
    "prod": lambda x: x.prod((0, 2)),
    "reduce_max": lambda x: x.max(1),
    "reduce_min": lambda x: x.min((0, 2)),
    "integer_sum": lambda x: x.sum(1) + x.max(1),
    "any_all": lambda x: joined(x.any(1), x.all(1)),
    "argmax": lambda x: joined(x.argmax(-1), x.argmin(1)),
    "argmax_bool": lambda x: joined(x.argmax(-1), x.argmin(1)),
    "cumsum": lambda x: x.cumsum(1) + x.cumsum(-1),
    "non_max_suppression": non_max_suppression,
    "sort": lambda x: jnp.sort(x, 1, descending=True),
    "sum_empty": lambda x, y: x.sum(1) + y,
    "transpose": lambda x: x.transpose(2, 0, 1).reshape(-1, 5),
    "broadcast": lambda x: jnp.broadcast_to(x, (3, 7, 19)),
    "slice": lambda x: x[:, 5::-2, 1:-1:3],
    "split": lambda x: x[..., :6] * x[..., 6:12] + x[..., 12:18] * x[..., 18:],
    "reverse": lambda x: x[::-1, :, ::-1],
    "concat": lambda a, b: jnp.concatenate([a, b, a], 1),
    "tile": lambda x: jnp.tile(x, (2, 3)),
    "pad_constant": padded("constant", constant_values=1.5),
    "pad_edge": padded("edge"),
    "pad_reflect": padded("reflect"),
    "pad_wrap": padded("wrap"),
    "pad_crop": lambda x: lax.pad(x, 0.0, [(-1, 0, 0), (2, -4, 0), (-3, 1, 0)]),
    "gather_rows": lambda x, i: x[i],
    "gather_columns": lambda x, i: x[:, i],
    "gather_along": lambda x, i: jnp.take_along_axis(x, i, 1),
    "scatter_replace": scatter(lambda old, new: new),
    "scatter_add": scatter(jnp.add),
    "scatter_i32": scatter(jnp.add),
    "scatter_mul": scatter(jnp.multiply),
    "scatter_max": scatter(jnp.maximum),
    "scatter_min": scatter(jnp.minimum),
    "one_hot": lambda i, x: nn.one_hot(i, 5) * x,
    "resize_linear": lambda x: jax.image.resize(x, (2, 3, 11, 4), "linear", antialias=False),
    "resize_nearest": lambda x: x[:, :, np.arange(11) * 5 // 11][..., np.arange(4) * 7 // 4],
    **{f"matmul{kind}": jnp.matmul for kind in ["", "_shared", "_broadcast", "_vector", "_deep", "_integer"]},
    "matmul_empty": lambda a, b, c: a @ b + c,
    "matmul_transposed": lambda a, b: a.T @ b.T,
    "matmul_epilogue": lambda x, w, b, r: ACTIVATIONS["gelu"](x @ w + b) + r,
    "conv_3x3": conv(padding=1),
    "conv_1x1": conv(),
    "conv_strided": STRIDED,
    "conv_first_layer": conv(2, 3),
    "conv_wide_padding": conv(padding=3),
    "conv_grouped": conv(padding=1, groups=3),
    "conv_depthwise": conv(2, 1, groups=19),
    "conv_depthwise_multiplied": conv(groups=5),
    "conv_1d": conv(3, 2),
    "conv_3d": conv([1, 2, 2], 1),
    "conv_epilogue": lambda x, w, b: nn.relu(conv(padding=1)(x, w) + channels(b) + x),
    "conv_transpose": conv_transpose,
    "conv_backward": lambda x, w, dy: joined(*pulled_back(STRIDED, dy, x, w)),
    "maxpool": maxpool,
    "maxpool_ceil": lambda x: windows(x, [2, 2], [2, 2], [(0, 1), (0, 0)], -np.inf, [1, 2]).max(0),
    "maxpool_3d": lambda x: windows(x, [2, 2, 3], [2, 2, 3], [(0, 0)] * 3, -np.inf).max(0),
    "maxpool_backward": lambda x, dy: pulled_back(maxpool, dy, x)[0] + x,
    "avgpool": lambda x: overlapping(x, 0).sum(0) / overlapping(jnp.ones_like(x), 0).sum(0),
    "avgpool_counting_padding": lambda x: windows(x, [4], [3], [(2, 2)], 0).mean(0),
    "softmax": nn.softmax,
    "softmax_inner": lambda x: nn.softmax(x, 1),
    "log_softmax": nn.log_softmax,
    "cross_entropy": cross_entropy,
    "cross_entropy_backward": lambda x, labels, dy: pulled_back(lambda z: cross_entropy(z, labels), dy, x)[0],
    "layer_norm": lambda x, gamma, beta: standardized(x) * gamma + beta,
    "layer_norm_plain": lambda x: standardized(x, (1, 2)),
    "layer_norm_backward": norm_backward(lambda x, gamma, beta: standardized(x) * gamma + beta),
    "rms_norm": lambda x, gamma, beta: rms(x) * gamma + rms(x, 0.1) * gamma + beta,
    "rms_norm_backward": norm_backward(lambda x, gamma, beta: rms(x) * gamma + beta),
    "group_norm": group_norm,
    "group_norm_backward": norm_backward(group_norm),
    "batch_norm": lambda x, g, b, m, v: (x - channels(m)) * channels(g / jnp.sqrt(v + 1e-5)) + channels(b),
    "batch_norm_training": lambda x, g, b: standardized(x, (0, 2, 3)) * channels(g) + channels(b),
    "batch_norm_statistics": lambda x, g, b: joined(standardized(x, 0) * g + b, x.mean(0), x.var(0)),
    "ada_layer_norm": ada_norm,
    "ada_rms_norm": lambda x, scale, shift: rms(x) * (1 + scale) + shift,
    "ada_layer_norm_backward": norm_backward(ada_norm),
    "attention": heads_first(),
    "attention_causal": lambda *qkv: attention(*qkv, causal, scale=0.7),
    "attention_top_left": lambda *qkv: attention(*qkv, mask=np.tri(7, 11, dtype=bool)),
    "attention_fewer_keys": lambda *qkv: attention(*qkv, causal),
    "attention_long_window": heads_first(visible=lambda ahead: (ahead <= 0) & (ahead > -37)),
    "attention_both_sides": lambda *qkv: attention(*qkv, lambda ahead: abs(ahead) < 3),
    "attention_grouped": attention,
    "attention_masked": lambda q, k, v, a, b: attention(q, k, v, mask=a & b),
    "attention_bias": lambda q, k, v, bias: attention(q, k, v, bias=bias),
    "attention_dropout": lambda q, k, v, key: attention(q, k, v, drop=lambda p: dropout(p, 0.25, key)),
    "attention_packed": lambda x: attention(*jnp.split(x, 3, 3), causal),
    "attention_backward": lambda q, k, v, bias, dy: joined(
        *pulled_back(lambda q, k, v, bias: attention(q, k, v, causal, bias=bias), dy, q, k, v, bias)
    ),
    "dequantize": lambda x, *data: jnp.stack(list(map(from_blocks, data, BLOCK_FORMATS))) * x,
    "quantized_matmul_q4_0": lambda x, w: x @ from_blocks(w, "Q4_0").T,
    "quantized_matmul_q6_k": lambda x, w: x @ from_blocks(w, "Q6_K").T,
    "quantized_matmul_q4_k_rounded": lambda x, w: signs(x) @ from_blocks(w, "Q4_K").T,
    "quantized_matmul_q8_0_rounded": lambda x, w: signs(x) @ from_blocks(w, "Q8_0").T,
    "quantized_matmul_4_bits": lambda x, *w: x @ from_groups(*w, 8, 4, 96).T,
    "quantized_matmul_4_bits_rounded": lambda x, *w: signs(x) @ from_groups(*w, 4, 150).T,
    "quantized_matmul_8_bits": lambda x, *w: x @ from_groups(*w, 8, 37).T,
    "quantized_matmul_2_bits": lambda x, *w: x @ from_groups(*w, 2, 70).T,
    "quantized_matmul_nf4": lambda x, *w: x @ from_groups(*w, 0, 4, 128, normal_float, highest_first=True).T,
    "linear_cross_entropy": lambda x, labels, w: cross_entropy(x @ w.T, labels),
    "linear_cross_entropy_capped": capped_cross_entropy,
    "linear_cross_entropy_q4_0": lambda x, labels, w: cross_entropy(x @ from_blocks(w, "Q4_0").T, labels),
    "linear_cross_entropy_4_bits": lambda x, labels, b, *w: cross_entropy(x @ from_groups(*w, 8, 4, 32).T + b, labels),
    "quantized_gather_q5_0": lambda i, w, x: from_blocks(w, "Q5_0")[i] * x,
    "quantized_gather_signed": lambda i, *w: from_groups(*w, 4, 37, lambda codes: (codes ^ 8) - 8)[i],
    "quantize": lambda x, zero: jnp.clip(jnp.round(x * 32) + zero, -100, 127).astype(np.int8),
    "dequantize_codes": lambda codes, scale, zero: centred(codes, zero) * scale,
    "dynamic_quantize": lambda x: dynamic_quantize(jnp.clip(x, -2, 191 / 32)),
    "integer_matmul": integer_product(jnp.matmul),
    "integer_matmul_batched": integer_product(jnp.matmul),
    "integer_matmul_row_zeros": integer_product(jnp.matmul),
    "integer_conv": integer_product(conv([2, 1], [(1, 2), (0, 1)], [1, 2], groups=2)),
    "integer_conv_depthwise": integer_product(conv(padding=1, groups=19)),
    "straight_through": jnp.sin,
    "lstm": lstm,
    "gru_both_ways_with_lengths": gru_both_ways_with_lengths,
    "rnn_batch_first": rnn_batch_first,
    "rnn_relu_reversed": lambda given, w_hh: plain_rnn(nn.relu, given, w_hh[0], reverse=True)[1],
    "rotary": rotary,
    "rotary_interleaved": rotary_interleaved,
    "cached_attention_token": cached_attention(0.3),
    "cached_attention_prompt": cached_attention(0.3, window=5, interleaved=True),
    "cached_attention_biased": cached_attention(0.3, window=9),
    "cached_attention_capped": cached_attention(0.7, cap=1.5),
    "sample": sample,
    "tree_ensemble": nine_trees(1),
    "tree_ensemble_targets": nine_trees(4),
}
