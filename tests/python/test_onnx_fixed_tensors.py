"""Statistics, masks, tables and constants are not trained however they are spelled, and what is learned is."""

import json

import cotan
import numpy as np
import onnx
import pytest
from onnx_models import make_model, normal

F = np.float32
PLACES, WIDTH = 8, 6
ANGLES = np.arange(PLACES)[:, None] * 100.0 ** -(np.arange(0, WIDTH, 2) / WIDTH)
SINUSOIDS = np.concatenate([np.sin(ANGLES), np.cos(ANGLES)], 1)
OFFSETS = np.arange(PLACES) - np.arange(PLACES)[:, None]
SLOPES = 2.0 ** -(8 * np.arange(1, 7) / 6)


def load(body, fixed, learned, inputs="float[n, 8, 6] x"):
    """`learned` has a shape or a value for each name. `w` is there already."""
    stored = {"w": (WIDTH, WIDTH)} | learned
    stored = {k: normal(*v, seed=i) if isinstance(v, tuple) else F(v) for i, (k, v) in enumerate(stored.items())}
    stored |= {k: np.asarray(v) if np.asarray(v).dtype.kind == "i" else F(v) for k, v in fixed.items()}
    return make_model(body, inputs, stored=stored)


def trainable(model):
    graph = cotan.load_onnx(model.SerializeToString()).graph(axes={"n": 2})
    return {name for name, param in graph.params().items() if param.trainable}


def attention(bias):
    return f"""q = MatMul(x, w) k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(q, k) {bias} p = Softmax(b)
               y = MatMul(p, x)"""


def grid_table():
    quarter = np.arange(4)[:, None] * np.array([1.0, 0.01])
    waves = np.concatenate([np.sin(quarter), np.cos(quarter)], 1)
    return np.concatenate([np.repeat(waves[:2], 4, 0), np.tile(waves, (2, 1))], 1)


SPREAD, CENTRE = np.exp(normal(WIDTH, seed=40)), normal(WIDTH, seed=41)
NORM = {"a": CENTRE, "b": SPREAD, "c": 1e-5}
AFFINE = {"g": np.exp(normal(WIDTH, seed=42)), "o": (WIDTH,)}
ADDED = "h = MatMul(x, w) y = Add(h, a)"
SCALED = "h = MatMul(x, w) y = Mul(h, a)"
POSITIONS = "i = Range(zero, eight, one) f = Cast<to = 1>(i) t = Unsqueeze(f, last)"
COUNTS = {"zero": 0, "eight": 8, "one": 1, "last": [-1]}

BETWEEN = "h = MatMul(x, w) d = Sub(h, {}) n = Div(d, {}) t = Tanh(n) y = MatMul(t, u)"
ON_INPUT = "s = Mul(x, {}) t = Add(s, {}) y = MatMul(t, w)"
WAVES = "t = Mul(x, a) s = Sin(t) y = MatMul(s, w)"
MIXED = "h = MatMul(x, w) y = MatMul(a, h)"
RECURRENT = 'h = MatMul(x, w) y = RNN<hidden_size = 2>(h, u, r, "", "", a)'
CELL = {"u": (1, 2, WIDTH), "r": (1, 2, 2)}
NEXT = {"u": (WIDTH, 2)}

# Names of one letter say nothing: a body, the tensors that must stay, and those that must be trained.
CASES = {
    "norm over a root": (
        "h = MatMul(x, w) d = Sub(h, a) v = Add(b, c) r = Sqrt(v) n = Div(d, r) m = Mul(n, g) y = Add(m, o)",
        NORM,
        AFFINE,
    ),
    "norm with the gain first": (
        "h = MatMul(x, w) d = Sub(h, a) m = Mul(g, d) v = Add(b, c) r = Pow(v, e) n = Mul(m, r) y = Add(n, o)",
        NORM | {"e": -0.5},
        AFFINE,
    ),
    "norm multiplied out, on the input": (
        """v = Add(b, c) r = Sqrt(v) i = Reciprocal(r) s = Mul(g, i) m = Mul(a, s) t = Sub(o, m) h = Mul(x, s)
           n = Add(h, t) y = MatMul(n, w)""",
        NORM,
        AFFINE,
    ),
    "norm with a stored deviation": (
        "h = MatMul(x, w) d = Sub(h, a) n = Div(d, b) m = Mul(n, g) y = Add(m, o)",
        {"a": CENTRE, "b": SPREAD},
        AFFINE,
    ),
    "logarithm, then standardised, then an affine layer": (
        "l = Log(x) d = Sub(l, a) n = Mul(d, b) m = Mul(n, g) t = Add(m, o) y = MatMul(t, w)",
        {"a": CENTRE, "b": SPREAD},
        AFFINE,
    ),
    "standardised by two numbers": ("d = Sub(x, a) n = Div(d, b) y = MatMul(n, w)", {"a": 0.1307, "b": 0.3081}, {}),
    "a shift and a scale between layers": (BETWEEN.format("loc", "scale"), {}, NEXT | {"loc": CENTRE, "scale": SPREAD}),
    "statistics between layers": (BETWEEN.format("mu", "scale"), {"mu": CENTRE, "scale": SPREAD}, NEXT),
    "a folded deviation between layers": (BETWEEN.format("a", "val_3"), {"a": CENTRE, "val_3": SPREAD}, NEXT),
    "the ones of norms that have no weights": (
        "a = LayerNormalization(x, val_1) h = MatMul(a, w) y = LayerNormalization(h, val_1)",
        {"val_1": np.ones(WIDTH)},
        {},
    ),
    "a norm between layers": (
        "h = MatMul(x, w) d = Sub(h, a) n = Div(d, b) m = Mul(n, g) t = Add(m, o) y = MatMul(t, u)",
        {"a": CENTRE, "b": SPREAD},
        AFFINE | NEXT,
    ),
    "an input's scale and shift": (ON_INPUT.format("a", "b"), {"a": SPREAD, "b": CENTRE}, {}),
    "an input's weight and bias": (ON_INPUT.format("weight", "bias"), {}, {"weight": SPREAD, "bias": CENTRE}),
    "an input's scale and bias": (ON_INPUT.format("scale", "bias"), {}, {"scale": SPREAD, "bias": CENTRE}),
    "an input's deviation and bias": (ON_INPUT.format("inv_std", "bias"), {"inv_std": SPREAD}, {"bias": CENTRE}),
    "an input's gain and positions": (ON_INPUT.format("gain", "a"), {}, {"gain": SPREAD, "a": (PLACES, WIDTH)}),
    "an initial state of zeros": (RECURRENT, {"a": np.zeros((1, PLACES, 2))}, CELL),
    "a learned initial state": (RECURRENT, {}, CELL | {"a": (1, PLACES, 2)}),
    "an adjacency": (MIXED, {"a": normal(PLACES, PLACES, seed=44) > 0}, {}),
    "a mixer that starts as an identity": (MIXED, {}, {"a": np.eye(PLACES)}),
    "frequencies that start evenly spaced": (WAVES, {}, {"a": np.linspace(0.1, 2, WIDTH)}),
    "frequencies that have barely left one": (WAVES, {}, {"a": 1 + normal(WIDTH, seed=45) / 500}),
    "a Fourier series": (WAVES, {"a": 2 * np.pi * np.arange(1, WIDTH + 1)}, {}),
    "evenly spaced frequencies of positions": (
        f"{POSITIONS} r = Mul(t, a) s = Sin(r) e = MatMul(s, w) y = Add(x, e)",
        COUNTS | {"a": np.linspace(0.1, 2, WIDTH)},
        {},
    ),
    "an output's scale and mean": (
        "h = MatMul(x, w) s = Mul(h, target_std) y = Add(s, target_mean)",
        {"target_mean": CENTRE, "target_std": SPREAD},
        {},
    ),
    "a layer norm on the input": (
        """m = ReduceMean(x, last) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, last) e = Add(v, c) r = Sqrt(e)
           n = Div(d, r) s = Mul(n, g) t = Add(s, o) y = MatMul(t, w)""",
        {"last": [-1], "c": 1e-5},
        AFFINE,
    ),
    "weight norm": (
        "q = Mul(w, w) v = ReduceSum(q, last) r = Sqrt(v) u = Div(w, r) k = Mul(u, g) y = MatMul(x, k)",
        {"last": [0]},
        {"g": AFFINE["g"]},
    ),
    "radial basis functions": ("h = MatMul(x, w) d = Sub(h, o) n = Div(d, g) y = Mul(n, n)", {}, AFFINE),
    "pruning mask": ("k = Mul(w, a) y = MatMul(x, k)", {"a": normal(WIDTH, WIDTH, seed=43) > 0}, {}),
    "pruning mask of ones": ("k = Mul(a, w) y = MatMul(x, k)", {"a": np.ones((WIDTH, WIDTH))}, {}),
    "pruning by a choice": (
        "m = Cast<to = 9>(a) k = Where(m, w, c) y = MatMul(x, k)",
        {"a": np.tri(WIDTH), "c": 0.0},
        {},
    ),
    "a bias of ones and zeros": (ADDED, {}, {"a": [0, 0, 1, 1, 0, 0]}),
    "a bias that starts as a ramp": (ADDED, {}, {"a": np.linspace(0, 1, WIDTH)}),
    "sinusoids": (ADDED, {"a": SINUSOIDS[None]}, {}),
    "sinusoids, scaled and shifted": (ADDED, {"a": 0.3 * np.sin((ANGLES + 2.5 * ANGLES[1]).repeat(2, 1))}, {}),
    "sinusoids after a row of padding": (ADDED, {"a": SINUSOIDS * (np.arange(PLACES) != 1)[:, None]}, {}),
    "sinusoids in half precision": (ADDED, {"a": SINUSOIDS.astype(np.float16)}, {}),
    "sinusoids with positions last": ("t = Transpose(a) h = MatMul(x, w) y = Add(h, t)", {"a": SINUSOIDS.T}, {}),
    "sinusoids of an image, through a layer": (
        "t = MatMul(a, u) h = MatMul(x, w) y = Add(h, t)",
        {"a": grid_table()},
        {"u": (8, WIDTH)},
    ),
    "a table of angles": ("c = Cos(a) h = MatMul(x, w) y = Mul(h, c)", {"a": ANGLES.repeat(2, 1)}, {}),
    "learned positions": (ADDED, {}, {"a": (1, PLACES, WIDTH)}),
    "learned positions that began as sinusoids": (ADDED, {}, {"a": SINUSOIDS + normal(PLACES, WIDTH) / 20}),
    "coordinates": (ADDED, {"a": np.linspace(-1, 1, WIDTH) * np.ones((PLACES, 1))}, {}),
    "frequencies of a float input": (
        "t = Mul(x, a) s = Sin(t) y = MatMul(s, w)",
        {"a": np.pi * 2.0 ** np.arange(WIDTH)},
        {},
    ),
    "learned frequencies of positions": (
        f"{POSITIONS} r = Mul(t, a) s = Sin(r) e = MatMul(s, w) y = Add(x, e)",
        COUNTS,
        {"a": (WIDTH,)},
    ),
    "learned Fourier features": (
        "r = MatMul(x, a) t = Mul(r, c) s = Sin(t) k = Cos(t) h = Concat<axis = 2>(s, k) y = MatMul(h, w)",
        {"c": 2 * np.pi},
        {"a": (WIDTH, 3)},
    ),
    "a sine layer": ("h = MatMul(x, w) b = Add(h, a) t = Mul(b, c) y = Sin(t)", {"c": 30.0}, {"a": (WIDTH,)}),
    "distances": (attention("b = Add(s, a)"), {"a": -0.3 * np.log1p(abs(OFFSETS))}, {}),
    "a causal ramp": (attention("b = Add(s, a)"), {"a": np.where(OFFSETS > 0, -1e9, np.arange(PLACES) / 7)}, {}),
    "a ramp on scores that are the output": (
        "q = MatMul(x, w) k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(q, k) y = Add(s, a)",
        {"a": np.arange(PLACES) / 16},
        {},
    ),
    "slopes times positions": (
        attention(f"{POSITIONS} m = Mul(t, a) r = ReduceSum(m, last) b = Add(s, r)"),
        COUNTS | {"a": SLOPES},
        {},
    ),
    "a learned bias on the scores": (attention("b = Add(s, a)"), {}, {"a": (PLACES, PLACES)}),
    "a learned bias for each distance": (
        attention("t = Gather(a, i) b = Add(s, t)"),
        {"i": OFFSETS + 7},
        {"a": (15,)},
    ),
    "an attention's scale": (attention("b = Mul(s, alpha)"), {"alpha": 0.125}, {}),
    "an attention's scale as typed": (attention("b = Mul(s, a)"), {"a": 0.4082}, {}),
    "an attention's divisor": (attention("b = Div(s, a)"), {"a": [WIDTH**0.5]}, {}),
    "an attention's temperature": (attention("b = Mul(s, a)"), {}, {"a": 0.3712}),
    "a logit scale": (SCALED, {}, {"a": 2.3}),
    "the logarithm of one": ("e = Exp(a) h = MatMul(x, w) y = Mul(h, e)", {}, {"a": 2.0}),
    "a gate that starts closed": ("h = MatMul(x, w) r = Mul(h, a) y = Add(x, r)", {}, {"a": [0.0]}),
    "half of a residual": ("h = MatMul(x, w) r = Mul(h, a) y = Add(x, r)", {"a": 0.5}, {}),
    "a module's own number": ('h = MatMul(x, w) y = Mul(h, "b.k")', {}, {"b.k": 20.0}),
    "a slope": ("h = MatMul(x, w) y = PRelu(h, a)", {}, {"a": [0.25]}),
    "GELU": (
        "h = MatMul(x, w) d = Div(h, a) e = Erf(d) s = Add(e, beta) m = Mul(h, s) y = Mul(m, alpha)",
        {"a": 1.4142, "beta": 1.0, "alpha": 0.5},
        {},
    ),
    "a module's numbers around an activation": (
        'h = MatMul(x, w) m = Mul(h, "b.k") s = Sigmoid(m) a = Mul(m, s) r = Add(a, x) y = Mul(r, "b.c")',
        {},
        {"b.k": 2.0, "b.c": 3.0},
    ),
    "quick GELU": ("h = MatMul(x, w) m = Mul(h, alpha) s = Sigmoid(m) y = Mul(h, s)", {"alpha": 1.702}, {}),
    "swish with a learned slope": ("h = MatMul(x, w) m = Mul(h, a) s = Sigmoid(m) y = Mul(h, s)", {}, {"a": 1.31}),
    "a number that decides a shape": (
        """s = Shape(x) f = Cast<to = 1>(s) m = Mul(f, a) i = Cast<to = 7>(m) t = Slice(x, zeros, i)
           y = MatMul(t, w)""",
        {"a": 1.37, "zeros": [0, 0, 0]},
        {},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_learned_is_trained_and_nothing_else(case):
    body, fixed, learned = CASES[case]
    assert trainable(load(body, fixed, learned)) == {"w", *learned}


def test_the_ones_under_a_causal_mask_are_a_constant():
    mask = "t = Trilu<upper = 0>(val_1) e = Equal(t, zero) m = Where(e, lowest, zero) b = Add(s, m)"
    model = load(attention(mask), {"val_1": np.ones((PLACES, PLACES)), "zero": 0.0, "lowest": np.finfo(F).min}, {})
    assert set(cotan.load_onnx(model.SerializeToString()).graph(axes={"n": 2}).params()) == {"w"}


def test_a_buffer_that_pytorchs_exporter_lists_is_not_trained():
    model = load("h = MatMul(x, w) s = Add(h, a) y = Mul(s, k)", {"a": CENTRE}, {"k": 2.0})
    signature = "p_w: PARAMETER target='w'\np_k: PARAMETER target='k'\nb_a: BUFFER target='a' persistent=True\n"
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    assert trainable(model) == {"w", "k"}


def listing(model, parameters, buffers=()):
    lines = [f"p: PARAMETER target='{name}'" for name in parameters] + [
        f"b: BUFFER target='{name}'" for name in buffers
    ]
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value="\n".join(lines))
    return model


@pytest.mark.parametrize("case", ["an input's scale and shift", "an adjacency", "an initial state of zeros"])
def test_a_parameter_that_pytorchs_exporter_lists_is_trained(case):
    body, fixed, learned = CASES[case]
    names = {"w", *fixed, *learned}
    assert trainable(listing(load(body, fixed, learned), names)) == names


def test_a_sinusoidal_table_stays_even_if_it_is_listed_as_a_parameter():
    body, fixed, learned = CASES["sinusoids"]
    assert trainable(listing(load(body, fixed, learned), {"w", *fixed, *learned})) == {"w", *learned}


def test_a_constant_that_was_merged_with_a_listed_parameter_is_not_trained():
    model = load("h = MatMul(x, w) p = Pow(h, k) m = MatMul(p, u) y = Mul(m, k)", {}, NEXT | {"k": 2.0})
    assert trainable(listing(model, ["w", "u", "k"])) == {"w", "u", "k_2"}


@pytest.mark.parametrize(
    ("sources", "value", "is_trained"),
    [(["p", "view"], CENTRE, True), (["b", "val_0"], CENTRE, False), (["b", "p"], CENTRE, True)],
)
def test_a_folded_tensor_is_what_it_was_folded_from(sources, value, is_trained):
    model = listing(load("h = MatMul(x, w) y = Add(h, val_1)", {"val_1": value}, {}), ["w", "p"], ["b"])
    info = onnx.helper.make_tensor_value_info("val_1", onnx.TensorProto.FLOAT, value.shape)
    info.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=str(sources))
    model.graph.value_info.append(info)
    assert ("val_1" in trainable(model)) == is_trained


def test_a_tensor_in_the_code_of_a_pytorch_module_is_not_trained():
    body = """"/Constant_output_0" = Constant<value = float[6] {3, 1, 4, 1, 5, 9}>() h = MatMul(x, w)
              y = Add(h, "/Constant_output_0")"""
    model = load(body, {}, {})
    assert trainable(model) == {"w", "/Constant_output_0"}
    model.producer_name = "pytorch"
    assert trainable(model) == {"w"}


def test_train_names_what_it_leaves_out_and_why(request, tmp_path):
    body = "h = MatMul(x, w) p = Add(h, table) s = Mul(p, half) b = Add(s, o) y = Mul(b, g) other = MatMul(x, u)"
    model = load(body, {"table": SINUSOIDS, "half": 0.5}, AFFINE | {"u": (WIDTH, 2)})
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=normal(4, 8, 6), t=normal(4, 8, 6, seed=1))
    words = ["train", "model.onnx", "--data", "data.npz", "--target", "t", "--loss", "mse", "--freeze", "g", "--json"]
    done = request.getfixturevalue("cotan")(*words, cwd=tmp_path)
    reasons = {
        "g": "matches a freeze pattern",
        "half": "a fixed factor or epsilon",
        "table": "a rotary or sinusoidal table",
        "u": "the loss does not depend on it",
    }
    assert {entry["name"]: entry["reason"] for entry in json.loads(done.stdout)["left_out"]} == reasons
    assert all(f"{reason}: {name}" in done.stderr for name, reason in reasons.items())

    trainer = cotan.Trainer(cotan.load_onnx(tmp_path / "model.onnx"), cotan.mse_loss("t"), cotan.SGD(), freeze="g")
    trainer.prepare(dict(np.load(tmp_path / "data.npz")))
    assert dict(trainer.left_out()) == reasons
