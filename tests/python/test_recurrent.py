"""Recurrent layers on the CPU's kernels, at the sizes that cut them differently, and through ONNX."""

import cotan
import numpy as np
import onnx
import pytest
from onnx_models import assert_close, make_model, normal, run_in_cotan, run_in_onnx_runtime

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def onnx_layer(op, steps, rows, width, direction="forward", options=""):
    """With lengths and first states. Gives the model and its feeds."""
    ways, sums = 1 + (direction == "bidirectional"), GATES[op] * width
    stored = {"w": normal(ways, sums, 3), "r": normal(ways, sums, width) / np.float32(2 * width**0.5)}
    stored["b"] = normal(ways, 2 * sums)
    feeds = {
        "x": normal(steps, rows, 3),
        "n": np.int32(steps - np.arange(rows) % steps),
        "h0": normal(ways, rows, width),
    }
    outputs, cell = ("y, h, c", ", h0") if op == "LSTM" else ("y, h", "")
    options += ", linear_before_reset = 1" * (op == "GRU")
    body = f'{outputs} = {op}<hidden_size = {width}, direction = "{direction}"{options}>(x, w, r, b, n, h0{cell})'
    return make_model(body, feeds, outputs, stored=stored), feeds


def kernels(model, feeds):
    plan = cotan.Session("cpu").compile(model.graph(feeds)).plan()
    return [step.kernel.rpartition(": ")[2] for step in plan.steps]  # without a scan's count


# One and two rows have a product of their own. Wide layers of few rows are cut by units, and many rows into groups.
LAYERS = [
    ("LSTM", 5, 1, 203, "forward"),
    ("LSTM", 4, 2, 140, "bidirectional"),
    ("LSTM", 1, 3, 1, "reverse"),
    ("GRU", 4, 1, 290, "reverse"),
    ("GRU", 3, 101, 21, "bidirectional"),
    ("RNN", 6, 13, 150, "forward"),
]


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_layers_match_onnx_runtime(layer, threads):
    model, feeds = onnx_layer(*layer)
    found = cotan.load_onnx(model.SerializeToString()).run_on(cotan.Session("cpu", threads=threads), feeds)
    expected = run_in_onnx_runtime(model, feeds)
    assert_close({name: np.asarray(found[name]) for name in expected}, expected)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_gradients_match_the_reference(layer):
    model, feeds = onnx_layer(*layer)
    gradient = cotan.load_onnx(model.SerializeToString()).grad(["x", "h0", "w", "r", "b"])
    expected = gradient.run_on("reference", feeds)
    for threads in 1, 2, 5:
        found = gradient.run_on(cotan.Session("cpu", threads=threads), feeds)
        for got, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("options", ["", ", clip = 0.9"])
def test_a_long_sequence_is_no_larger_a_program(options):
    (short, short_feeds), (long, feeds) = (onnx_layer("LSTM", steps, 2, 4, options=options) for steps in (7, 40000))
    assert kernels(cotan.load_onnx(long.SerializeToString()), feeds) == kernels(
        cotan.load_onnx(short.SerializeToString()), short_feeds
    )
    assert_close(run_in_cotan(long, feeds), run_in_onnx_runtime(long, feeds))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_what_lies_past_a_length_reaches_nothing(device):
    def build(g):
        weights = [g.constant(normal(20, 3)), g.constant(normal(20, 5))]
        x, lengths = g.input("x", [4, 2, 3]), g.input("lengths", [2], "i64")
        return cotan.concat(
            [cotan.flatten(v) for v in cotan.lstm(x, weights, reverse_weights=weights, lengths=lengths)]
        )

    model, clean = cotan.Func("padded", build), {"x": normal(4, 2, 3), "lengths": np.array([2**40, 1])}
    spoiled = clean | {"x": clean["x"].copy()}
    spoiled["x"][1:, 1] = np.nan
    for function in model, model.grad("x"):
        np.testing.assert_array_equal(function.run_on(device, spoiled)[0], function.run_on(device, clean)[0])


def test_no_steps_leave_the_first_state():
    def build(g):
        weights = [g.constant(normal(6, 3)), g.constant(normal(6, 2))]
        return cotan.gru(g.input("x", [0, 1, 3]), weights, hidden=g.input("h", [1, 1, 2]))[1]

    model, feeds = cotan.Func("empty", build), {"x": normal(0, 1, 3), "h": normal(1, 1, 2)}
    np.testing.assert_array_equal(model.run_on("cpu", feeds)[0], feeds["h"])
    np.testing.assert_array_equal(model.grad("h").run_on("cpu", feeds)[0], np.ones((1, 1, 2)))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_the_cell_state_keeps_f32_under_a_mixed_policy(device):
    """It adds 1/1024 to 256 at each step, which either 16-bit type would round away."""

    def build(g):
        bias = g.constant(np.float32([30, 30, 2**-10, 0]))
        weights = [g.constant(np.zeros((4, 2), np.float32)), g.constant(np.zeros((4, 1), np.float32)), bias, bias * 0]
        return cotan.lstm(g.input("x", [2048, 1, 2]), weights, cell=g.full([1, 1, 1], 256))[2]

    for policy in "mixed", "mixed-bf16":
        (cell,) = cotan.Func("sum", build).run_on(cotan.Session(device, policy=policy), {"x": normal(2048, 1, 2)})
        assert np.asarray(cell).item() == pytest.approx(258, abs=0.01)


def test_a_built_layer_trains_and_is_saved(tmp_path):
    def build(g):
        weights = [g.param("w", normal(24, 2) / 2), g.param("r", normal(24, 8) / 4)]
        y, _ = cotan.gru(g.input("x", ["batch", 6, 2]), weights, batch_first=True)
        return y[:, -1] @ g.param("head", normal(8, 2))

    x = normal(64, 6, 2)
    data = {"x": x, "labels": (x[:, 2, 0] > 0).astype(np.int64)}
    trainer = cotan.Trainer(cotan.Func("recall", build), cotan.cross_entropy_loss("labels"), cotan.AdamW(lr=0.05))
    trainer.fit(data, epochs=60, batch=64)
    assert trainer.evaluate(data).accuracy > 0.95
    cotan.save_onnx(trainer.model(), tmp_path / "recall.onnx")
    (found,) = run_in_onnx_runtime(onnx.load(tmp_path / "recall.onnx"), {"x": x[:5]}).values()
    np.testing.assert_allclose(found, trainer.model().run_on("cpu", {"x": x[:5]})[0], atol=1e-4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, w, r: cotan.lstm(x, [w]), "weight_hh"),
        (lambda x, w, r: cotan.lstm(x, [w, r, w]), "got 3 values"),
        (lambda x, w, r: cotan.gru(x, [w, r]), "weight_ih"),
        (lambda x, w, r: cotan.lstm(x[0], [w, r]), r"x must be \[T,B,I\]"),
        (lambda x, w, r: cotan.lstm(x, [w, r], hidden=r), "a first state"),
        (lambda x, w, r: cotan.lstm(x, [w, r], lengths=x[0, :, 0]), "the lengths must be integers"),
    ],
)
def test_mistakes_are_named(call, words):
    g = cotan.Graph()
    with pytest.raises(cotan.Error, match=words):
        call(g.input("x", [4, 2, 3]), g.input("w", [20, 3]), g.input("r", [20, 5]))
