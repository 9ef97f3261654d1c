"""Dropout and batch norm act as they should in a step: imported, under transforms, frozen, and on one row."""

import cotan
import numpy as np
import onnx
import pytest
from onnx_models import make_model, normal, run_in_onnx_runtime

WIDTH = 500
ONES = np.ones((4, WIDTH), np.float32)


def load(body, inputs, outputs="y", **options):
    return cotan.load_onnx(make_model(body, inputs, outputs, **options).SerializeToString())


def in_steps(model, measure, batch, steps=2):
    """A function of the outputs, in some steps that change nothing."""
    trainer = cotan.Trainer(model, cotan.Loss("measure", lambda g, out: measure(*out)), cotan.SGD(0), device="cpu")
    return [trainer.step(batch).loss() for _ in range(steps)]


def square(y, *others):
    return y * y


def unlike_rows(y, *others):
    return cotan.abs(y - cotan.reverse(y, [0]))


@pytest.mark.parametrize(
    ("node", "opset", "rows"),
    [
        ("y = Dropout(h, rate)", 21, "n"),
        ("y = Dropout(h, rate, on)", 21, "n"),
        ("y = Dropout(h, rate, off)", 21, 1),
        ("y = Dropout<ratio = 0.75>(h)", 10, "n"),
    ],
)
def test_imported_dropout_acts_in_steps_alone(node, opset, rows):
    stored = {"w": ONES[0], "rate": np.float32(0.75), "on": True, "off": False}
    model = load(f"h = Mul(x, w) {node}", f"float[{rows}, {WIDTH}] x", opset=opset, stored=stored)
    first, second = in_steps(model, square, {"x": ONES})
    assert first != second
    assert [first, second] == pytest.approx([4, 4], rel=0.15)
    assert in_steps(model, unlike_rows, {"x": ONES}, 1) == pytest.approx([4 * 2 * 0.75 * 0.25], rel=0.15)
    np.testing.assert_array_equal(model.run({"x": ONES[:1]})[0], ONES[:1])


def test_a_dropouts_mask_is_what_it_kept():
    model = load("h = Mul(x, w) y, kept = Dropout(h)", f"float[n, {WIDTH}] x", "y, kept", stored={"w": ONES[0]})
    assert in_steps(model, lambda y, kept: cotan.abs(y - 2 * cotan.cast(kept, "f32")), {"x": ONES}) == [0, 0]


def test_a_mode_that_is_fed_has_the_last_word():
    stored = {"w": ONES[0], "rate": np.float32(0.5)}
    model = load("h = Mul(x, w) y = Dropout(h, rate, mode)", f"float[n, {WIDTH}] x, bool mode", stored=stored)
    assert in_steps(model, square, {"x": ONES, "mode": np.array(False)}) == [1, 1]
    assert in_steps(model, square, {"x": ONES, "mode": np.array(True)}) == pytest.approx([2, 2], rel=0.15)
    assert set(np.unique(model.run({"x": ONES, "mode": np.array(True)})[0])) == {0, 2}


def dropping(*shape):
    return cotan.Func("layer", lambda g: cotan.dropout_layer(g.input("x", shape) * g.param("w", ONES[0]), 0.5, "drop"))


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (dropping(WIDTH).vmap("x"), ONES),
        (dropping(WIDTH).vmap("x").vmap("x"), ONES.reshape(2, 2, WIDTH)),
        (dropping(4, WIDTH).grad("x"), ONES),
        (dropping(WIDTH).grad("x").vmap("x"), ONES),
    ],
    ids=["vmap", "twice", "grad", "vmap of grad"],
)
def test_dropout_acts_under_transforms_with_other_bits_for_each_row(model, x):
    first, second = in_steps(model, square, {"x": x})
    assert first != second
    assert [first, second] == pytest.approx([2, 2], rel=0.15)
    assert in_steps(model, unlike_rows, {"x": x}, 1) == pytest.approx([1], rel=0.15)
    np.testing.assert_array_equal(model.run({"x": x})[0], x)


X = 3 * normal(8, 2, 5) + 5


def two_norms(rows="n", length=5):
    def build(g):
        x = g.input("x", [rows, 2, length])
        return cotan.batch_norm_layer(x, "first") + cotan.batch_norm_layer(x, "second")

    return cotan.Func("norms", build)


def after_steps(model, *batches, **options):
    loss = cotan.Loss("square", lambda g, out: square(*out))
    trainer = cotan.Trainer(
        model, loss, cotan.SGD(0), **({"device": "cpu"} if "devices" not in options else {}), **options
    )
    for batch in batches:
        trainer.step({"x": batch})
    return {name: np.asarray(value) for name, value in trainer.weights().items()}


def test_batch_norm_under_vmap_takes_the_statistics_of_all_rows():
    moved = after_steps(two_norms(1).vmap("x"), X[:, None])
    np.testing.assert_allclose(moved["first.running_mean"], 0.1 * X.mean((0, 2)), rtol=1e-5)
    np.testing.assert_allclose(moved["first.running_var"], 0.9 + 0.1 * X.var((0, 2), ddof=1), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "moving"),
    [
        ({}, {"first", "second"}),
        ({"freeze": "first.*"}, {"second"}),
        ({"freeze": ["first.weight", "first.bias"]}, {"second"}),
        ({"freeze": "*.bias"}, {"first", "second"}),
        ({"freeze": "second.running_*"}, {"first"}),
        ({"train_only": "second.*", "update_statistics": True}, {"second"}),
        ({"train_only": ["second.bias", "first.running_*"]}, {"first", "second"}),
        ({"train_only": "second.*", "unfreeze": "first.bias"}, {"first", "second"}),
    ],
)
def test_a_frozen_batch_norm_keeps_its_statistics(options, moving):
    assert {name.split(".")[0] for name in after_steps(two_norms(), X, **options) if "running" in name} == moving


@pytest.mark.parametrize("options", [{}, {"devices": ["cpu"] * 3}], ids=["alone", "three workers"])
@pytest.mark.parametrize(("rows", "length"), [("n", 1), ("n", 5), (4, 5)])
def test_a_last_batch_of_one_row_leaves_the_statistics(rows, length, options):
    model, x = two_norms(rows, length), X[:, :, :length].copy()
    np.testing.assert_equal(after_steps(model, x, x[:1], **options), after_steps(model, x, **options))


def test_batches_of_one_image_each_move_the_statistics():
    np.testing.assert_allclose(after_steps(two_norms(), X[:1])["first.running_mean"], 0.1 * X[0].mean(1), rtol=1e-5)


@pytest.mark.parametrize(
    ("node", "opset"),
    [("y, m, v = BatchNormalization<training_mode = 1>", 21), ("y, m, v, s, t = BatchNormalization", 12)],
)
def test_a_batch_norm_in_training_mode_uses_each_batch_and_stores_on_request(node, opset):
    stored = {"g": 1 + normal(2), "b": normal(2, seed=1), "mean": normal(2, seed=2), "var": np.exp(normal(2, seed=3))}
    file = make_model(f"{node}(x, g, b, mean, var)", "float[n, 2, 5] x", "float[n, 2, 5] y", opset, stored)
    model = cotan.load_onnx(file.SerializeToString())
    assert after_steps(model, X).keys() == {"g", "b"}
    moved = after_steps(model, X, update_statistics=True)
    np.testing.assert_allclose(moved["mean"], 0.9 * stored["mean"] + 0.1 * X.mean((0, 2)), rtol=1e-5)
    saved = onnx.load_from_string(cotan.to_onnx(model.with_params(moved)))
    assert saved.graph.node[0].attribute == file.graph.node[0].attribute
    np.testing.assert_allclose(run_in_onnx_runtime(saved, {"x": X})["y"], model.run({"x": X})[0], atol=1e-5)
