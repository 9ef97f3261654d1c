"""Saves seeded random models with dynamic axes, and has ONNX Runtime run them at sizes of its own.

COTAN_SAVING_SEEDS sets how many there are of each kind.
"""

import os

import cotan
import numpy as np
import pytest
from onnx_models import make_model, normal
from saved_models import assert_runs_alike, load, saved

SEEDS = int(os.environ.get("COTAN_SAVING_SEEDS", "8"))
WIDTH = 3


def sequence_step(random, name):
    """A function from the graph, a value [batch, length, WIDTH] and the second input, to another such value."""
    k, far = int(random.integers(1, 9)), int(random.choice([3, 17, 130, 260, 5000]))
    weight = normal(WIDTH, WIDTH, seed=int(random.integers(99))) / 2

    def offsets(g, x):
        return g.iota([x.shape[1]] * 2, 1) - g.iota([x.shape[1]] * 2, 0)

    def attend(x, keys, **options):
        q, kv = cotan.unsqueeze(x, 2), cotan.unsqueeze(keys, 2)
        return cotan.squeeze(cotan.attention(q, kv, kv, "bshd", **options), 2)

    def convolve(g, x):
        filters = g.param(name, normal(WIDTH, WIDTH, 3, seed=k) / 3)
        y = cotan.conv(cotan.transpose(x, [0, 2, 1]), filters, stride=1 + k % 3, padding=k % 2)
        return cotan.transpose(y, [0, 2, 1])

    def pool(x, function):
        return cotan.transpose(function(cotan.transpose(x, [0, 2, 1]), 3, stride=1 + k % 2, padding=1), [0, 2, 1])

    steps = [
        lambda g, x, z: cotan.tanh(x @ g.param(name, weight)),
        lambda g, x, z: cotan.layer_norm(x, eps=0.1) + x,
        lambda g, x, z: x - cotan.mean(x, [[1], [0, 1], [0]][k % 3], keep_dims=True) / 2,
        lambda g, x, z: x * cotan.softmax(x, 1),
        lambda g, x, z: cotan.cumsum(x, 1) / x.shape[1] ** 0.5,
        lambda g, x, z: x[:, :far],
        lambda g, x, z: x[:, -far:],
        lambda g, x, z: x[:, :: 1 + k % 4],
        lambda g, x, z: x[:, ::-1],
        lambda g, x, z: x[:, x.shape[1] // (k + 1) :],
        lambda g, x, z: cotan.pad(x, [0, k % 3, 0], [0, -x.shape[1] % k, 0]),
        lambda g, x, z: cotan.pad(x, [0, k % 3, 0], [0, 2, 0], mode=["edge", "reflect", "wrap"][k % 3]),
        lambda g, x, z: cotan.concat([z, x], 1),
        lambda g, x, z: cotan.tile(x, [1, 2, 1]),
        lambda g, x, z: x * cotan.mean(z, 1, keep_dims=True),
        lambda g, x, z: x * cotan.sin(cotan.cast(cotan.minimum(g.iota(x.shape, 1), far), "f32") + 1),
        lambda g, x, z: x * (min(x.shape[1], far) / far),
        lambda g, x, z: cotan.cast((offsets(g, x) <= 0) & (offsets(g, x) > -far), "f32") @ x / k,
        lambda g, x, z: attend(x, x, causal=True, window=far),
        lambda g, x, z: attend(x, cotan.concat([z, x], 1), causal=True),
        lambda g, x, z: convolve(g, x),
        lambda g, x, z: pool(x, cotan.avgpool),
        lambda g, x, z: cotan.reshape(cotan.sin(cotan.reshape(x, [-1, WIDTH])), x.shape),
        lambda g, x, z: cotan.sin(x) if x.shape[1] > 1 or k > 2 else x,  # at times, no file can do this
    ]
    return steps[random.integers(len(steps))]


def random_builder(random):
    steps = [sequence_step(random, f"w{i}") for i in range(random.integers(2, 6))]

    def build(g):
        x, z = g.input("x", ["batch", "n", WIDTH]), g.input("z", ["batch", "m", WIDTH])
        x = x @ g.param("w", normal(WIDTH, WIDTH))
        for step in steps:
            x = step(g, x, z)
        return x

    sizes = [(1, 1, 1), (2, 3, 1), (1, 18, 4), (3, 4, 19), (2, int(random.integers(100, 300)), 7)]
    return cotan.Func("random", build), [{"x": normal(b, n, WIDTH), "z": normal(b, m, WIDTH)} for b, n, m in sizes]


def random_import(random):
    """A convolutional network from a file."""
    layers = [
        "Conv<strides = [2, 1], pads = [1, 1, 1, 1]>({}, w)",
        "Conv<strides = [2, 3]>({}, w)",
        "Conv<dilations = [1, 2], pads = [1, 0, 1, 4]>({}, w)",
        'Conv<strides = [2, 2], auto_pad = "SAME_UPPER">({}, w)',
        "ConvTranspose<strides = [2, 2]>({}, w)",
        "AveragePool<kernel_shape = [2, 2], strides = [2, 2]>({})",
        "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>({})",
        "MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>({})",
        "MaxPool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>({})",
        "AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1, count_include_pad=1>({})",
        "Slice({}, starts, ends, sides)",
        "Trilu({}, diagonal)",
        'Resize<mode = "nearest">({}, "", twice)',
        'Resize<mode = "linear">({}, "", twice)',
        "Softplus({})",
    ]
    names = ["a"] + [f"h{i}" for i in range(random.integers(1, 5))]
    body = " ".join(f"{b} = {random.choice(layers).format(a)}" for a, b in zip(names, names[1:], strict=False))
    stored = {"w": normal(WIDTH, WIDTH, 3, 3) / 5, "starts": [-40, 0], "ends": [2**62, 21], "sides": [2, 3]}
    stored |= {"diagonal": np.int64(-11), "twice": np.float32([1, 1, 2, 2])}
    text = f"a = Conv<pads = [1, 1, 1, 1]>(x, w) {body} y = Tanh({names[-1]})"
    inputs, outputs = f"float[batch, {WIDTH}, height, width] x", f"float[batch, {WIDTH}, rows, columns] y"
    model = load(make_model(text, inputs, outputs, opset=18, stored=stored))
    sizes = [(1, 1, 1), (2, 9, 9), (1, 12, 47), (3, 90, 10), (1, *map(int, random.integers(30, 120, 2)))]
    return model, [{"x": normal(b, WIDTH, h, w)} for b, h, w in sizes]


CHANGES = {
    "as it is": lambda model: model,
    "a head": lambda model: cotan.with_new_head(model, 2, pooling="mean"),
    "a gradient": lambda model: model.value_and_grad(["x", "w"]),
    "a head's gradient": lambda model: cotan.with_new_head(model, 2, pooling="mean").grad(["w", "new_head.weight"]),
}


def accepts(model, feeds):
    try:
        model.graph(feeds)
    except cotan.Error:
        return False
    return True


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("make", [random_builder, random_import])
def test_a_saved_model_is_right_at_other_sizes(make, change):
    refusals = []
    for seed in range(SEEDS):
        model, trials = make(np.random.default_rng([seed, len(change)]))
        model = CHANGES[change](model)
        trials = [feeds for feeds in trials if accepts(model, feeds)]
        assert trials, seed
        try:
            file = saved(model)
        except cotan.Error as error:
            assert "graph(feeds)" in str(error), seed
            refusals.append(f"seed {seed}: {error}")
            continue
        for feeds in trials:
            assert_runs_alike(file, model, feeds, f"seed {seed}")
    print(*refusals, sep="\n")
    needs_no_sizes = make is random_import and "gradient" not in change
    assert len(refusals) <= (0 if needs_no_sizes else SEEDS // 4)
