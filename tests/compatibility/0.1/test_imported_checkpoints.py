"""Runs that cotan 0.1 began on an imported model go on with the parameters that it chose, and end as they would have.

Each checkpoint here is that release's, after one epoch. Beside it is the file that the release saved after two.
`python test_imported_checkpoints.py` wrote them, with that release as `cotan`. Never write them again.
"""

import tempfile
from pathlib import Path

import cotan
import numpy as np
import onnx
import onnx.parser
import pytest

FOLDER = Path(__file__).with_name("imported")
# It trained `head` apart from `table`, `gain` and `gain2` as one, and `alibi`. It did not train `waves` or `scale`, and
# dropped nothing.
BODY = """<ir_version: 8, opset_import: ["": 17]> net (int64[n, 4] ids) => (float[n, 4, 5] y) {
    gain2 = Identity(gain) e = Gather(table, ids) a = LayerNormalization(e, gain) r = MatMul(a, waves) s = Sin(r)
    c = Cos(r) w = Concat<axis = 2>(s, c) b = Add(w, alibi) m = MatMul(b, mixer) d = Dropout(m)
    n = BatchNormalization(d, gamma, beta, mean, var) t = Tanh(n) h = LayerNormalization(t, gain2)
    z = MatMul(h, head) y = Mul(z, scale)
}"""
RUNS = {
    "all": (cotan.AdamW, {}),
    "frozen": (cotan.Lion, {"freeze": ["table", "gamma", "beta"], "update_statistics": True}),
    "table_only": (lambda: cotan.SGD(0.1), {"train_only": "alib?"}),
    "lora": (lambda: cotan.Adam(0.01), {"lora_rank": 1}),
}


def numbers(seed, *shape):
    return ((np.arange(np.prod(shape)) + seed) ** 2 * 37 % 101 / 50 - 1).astype(np.float32).reshape(shape)


DATA = {"ids": np.arange(24).reshape(6, 4) ** 2 % 7 % 5}


def load():
    stored = {
        "table": numbers(1, 5, 4),
        "head": numbers(1, 5, 4).T,
        "waves": numbers(2, 4, 2),
        "mixer": numbers(3, 4, 4),
    }
    stored |= {"gamma": numbers(4, 4), "beta": numbers(5, 4), "mean": numbers(6, 4), "var": numbers(7, 4) + 2}
    stored |= {"gain": np.ones(4), "scale": 1.37, "alibi": -abs(np.arange(4) - np.arange(4)[:, None]) / 4}
    model = onnx.parser.parse_model(BODY)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v, np.float32), k) for k, v in stored.items())
    return cotan.load_onnx(model.SerializeToString())


def fit(run, epochs, folder, **where):
    optimizer, options = RUNS[run]
    model = load()
    trainer = cotan.Trainer(model, cotan.next_token_loss("ids"), optimizer(), **options, **(where or {"device": "cpu"}))
    trainer.fit(DATA, epochs=epochs, batch=3, checkpoint=folder)
    return cotan.to_onnx(model.with_params(trainer.weights()))


def assert_same_model(got, wanted):
    got, wanted = onnx.load_from_string(got).graph, onnx.load_from_string(wanted).graph
    assert got.node == wanted.node
    for own, other in zip(got.initializer, wanted.initializer, strict=True):
        np.testing.assert_allclose(*map(onnx.numpy_helper.to_array, (own, other)), atol=2e-6, err_msg=own.name)


@pytest.mark.parametrize("run", RUNS)
def test_it_ends_as_it_would_have(run, tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes((FOLDER / f"{run}.safetensors").read_bytes())
    wanted = (FOLDER / f"{run}.onnx").read_bytes()
    assert_same_model(fit(run, 2, tmp_path), wanted)
    with pytest.warns(RuntimeWarning, match="steps done"):  # from the checkpoint that this release has written
        assert_same_model(fit(run, 2, tmp_path), wanted)


def test_it_goes_on_with_two_workers(tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes((FOLDER / "all.safetensors").read_bytes())
    assert_same_model(fit("all", 2, tmp_path, devices=["cpu", "cpu"]), (FOLDER / "all.onnx").read_bytes())


def fit_head(epochs, folder):
    """That release pooled the first position whatever the mask said, and kept the sigmoid for a regression."""

    def build(g):
        x = g.input("x", ["n", "s", 4]) * cotan.unsqueeze(g.input("attention_mask", ["n", "s"]) + 1, [2])
        return cotan.sigmoid(cotan.tanh(x @ g.param("w", numbers(1, 4, 4))) @ g.param("u", numbers(2, 4, 3)))

    model = cotan.with_new_head(cotan.Func("net", build), 2, pooling="first")
    data = {"x": numbers(3, 6, 3, 4), "attention_mask": np.ones((6, 3), np.float32), "t": numbers(4, 6, 2) ** 2}
    trainer = cotan.Trainer(model, cotan.mse_loss("t"), cotan.SGD(0.5), device="cpu")
    trainer.fit(data, epochs=epochs, batch=3, checkpoint=folder)
    del data["t"]
    return [np.asarray(tuned.run(data)[0]) for tuned in (trainer.model(), model.with_params(trainer.weights()))]


def test_a_new_head_keeps_the_activation_that_it_was_trained_through(tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes((FOLDER / "head.safetensors").read_bytes())
    for output in fit_head(2, tmp_path):
        np.testing.assert_allclose(output, np.load(FOLDER / "head.npy"), atol=2e-6)


def fit_appended_head(epochs, folder):
    """That release put its layer after the old scores, where the model picked a position from them."""

    def build(g):
        scores = cotan.tanh(g.input("x", ["n", "s", 4]) @ g.param("w", numbers(1, 4, 4))) @ g.param(
            "u", numbers(2, 4, 3)
        )
        return cotan.softmax(scores[:, -1])

    model = cotan.with_new_head(cotan.Func("net", build), 2)
    data = {"x": numbers(3, 6, 3, 4)}
    trainer = cotan.Trainer(model, cotan.cross_entropy_loss("t"), cotan.SGD(0.5), device="cpu")
    trainer.fit(data | {"t": np.arange(6) % 2}, epochs=epochs, batch=3, checkpoint=folder)
    return [np.asarray(tuned.run(data)[0]) for tuned in (trainer.model(), model.with_params(trainer.weights()))]


def test_a_head_that_was_appended_stays_so(tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes((FOLDER / "appended.safetensors").read_bytes())
    for output in fit_appended_head(2, tmp_path):
        np.testing.assert_allclose(output, np.load(FOLDER / "appended.npy"), atol=2e-6)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            fit(name, 1, scratch)
            (FOLDER / f"{name}.safetensors").write_bytes(Path(scratch, "checkpoint.safetensors").read_bytes())
            (FOLDER / f"{name}.onnx").write_bytes(fit(name, 2, scratch))
    for name, fit_one in {"head": fit_head, "appended": fit_appended_head}.items():
        with tempfile.TemporaryDirectory() as scratch:
            fit_one(1, scratch)
            (FOLDER / f"{name}.safetensors").write_bytes(Path(scratch, "checkpoint.safetensors").read_bytes())
            np.save(FOLDER / f"{name}.npy", fit_one(2, scratch)[0])
