"""Where a new head goes, what it pools and what it ends in, in cotan and in the saved file."""

import subprocess

import cotan
import numpy as np
import onnx
import pytest
from onnx_models import make_model, normal, run_in_onnx_runtime
from saved_models import assert_runs_alike, load, saved

STORED = {"w": normal(3, 4), "old": normal(4, 6), "k": normal(4, 3, 1, 1), "k1": normal(4, 3, 1), "one": [1]}
STORED |= {"old_k": normal(6, 4, 1, 1), "low": np.float32(-9), "high": np.float32(9), "zero": np.float32(0)}
STORED |= {"tiny": np.float32(1e-7), "unit": np.float32(1), "ids": np.arange(6) * 10}


def imported(body, inputs, outputs="y", opset=17):
    used = {name: value for name, value in STORED.items() if f"{name}," in body or f"{name})" in body}
    return load(make_model(body, inputs, outputs, opset, used))


def head_of(model, feeds, classes=2, **options):
    """The head's output and its weight, after checking that the saved file agrees and reads no sizes."""
    head = cotan.with_new_head(model, classes, **options)
    file = saved(head)
    assert_runs_alike(file, head, feeds)
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in file.graph.initializer}
    assert not {"old", "old_k"} & stored.keys() or stored["new_head.weight"].shape[0] == 6
    return np.asarray(head.run(feeds)[0]), stored["new_head.weight"]


# With x [4, 4, 3] in the order batch, length, channels: the nodes, the input's axes, and how x is transposed for it.
LAYOUTS = {
    "NLC": ("a = MatMul(x, w) y = Tanh(a)", "n, s, 3", (0, 1, 2)),
    "NCL": ("a = MatMul(x, w) b = Transpose<perm = [0, 2, 1]>(a) y = Tanh(b)", "n, s, 3", (0, 1, 2)),
    "made time-major": ("a = MatMul(x, w) b = Transpose<perm = [1, 0, 2]>(a) y = Tanh(b)", "n, s, 3", (0, 1, 2)),
    "time-major": ("a = MatMul(x, w) y = Tanh(a)", "s, batch, 3", (1, 0, 2)),
    "channels first of all": ("a = MatMul(x, w) b = Transpose<perm = [2, 1, 0]>(a) y = Tanh(b)", "n, s, 3", (0, 1, 2)),
}


@pytest.mark.parametrize("pooling", ["mean", "first"])
@pytest.mark.parametrize("mask_order", [None, (0, 1), (1, 0)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_positions_are_pooled_in_any_layout_even_at_equal_sizes(layout, mask_order, pooling):
    body, axes, order = LAYOUTS[layout]
    x, mask = normal(4, 4, 3), np.int64([[1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 1, 1], [1, 1, 1, 1]])
    inputs, feeds = f"float[{axes}] x", {"x": x.transpose(order).copy()}
    if mask_order:
        names = ["batch" if "batch" in axes else "n", "s"]
        inputs += f", int64[{names[mask_order[0]]}, {names[mask_order[1]]}] input_mask"
        feeds["input_mask"] = mask.transpose(mask_order).copy()
    else:
        mask[:] = 1
    got, weight = head_of(imported(body, inputs), feeds, pooling=pooling)
    counts = (mask if pooling == "mean" else mask * (mask.cumsum(1) == 1))[..., None]
    np.testing.assert_allclose(got, (np.tanh(x @ STORED["w"]) * counts).sum(1) / counts.sum(1) @ weight, atol=1e-6)


@pytest.mark.parametrize("ending", ["y = Relu(a)", "b = Relu(a) y = Transpose<perm = [0, 2, 3, 1]>(b)"])
def test_an_image_is_pooled_with_its_channels_first_or_last(ending):
    x = normal(4, 3, 4, 4)
    got, weight = head_of(imported(f"a = Conv(x, k) {ending}", "float[n, 3, h, v] x"), {"x": x}, pooling="mean")
    features = np.maximum(np.einsum("nchw,dc->ndhw", x, STORED["k"][:, :, 0, 0]), 0)
    np.testing.assert_allclose(got, features.mean((2, 3)) @ weight, atol=1e-6)


ATTENTION = "a = MatMul(x, w) t = Transpose<perm = [0, 2, 1]>(a) s = MatMul(a, t) u = Unsqueeze(NAME, one) {} "
ATTENTION += "p = Softmax(m) y = MatMul(p, a)"
REAL = np.bool_([[1, 1, 0], [0, 1, 1]])
# The mask's name, type and values, and how the model uses it.
MASKS = [
    (
        "mask",
        "bool",
        ~REAL,
        ATTENTION.format("l = Mul(low, high) m = Where(u, l, s)").replace(
            "l = Mul(low, high)", "l = Constant<value_float = -1e9>()"
        ),
    ),
    ("m1", "bool", REAL, ATTENTION.format("l = Constant<value_float = -1e9>() m = Where(u, s, l)")),
    ("attention_mask", "float", np.float32(~REAL) * -1e9, ATTENTION.format("m = Add(s, u)")),
    ("lengths", "int64", np.int64([2, 1]), "a = MatMul(x, w) y = Tanh(a)"),
]


@pytest.mark.parametrize(("name", "dtype", "mask", "body"), MASKS, ids=[row[0] for row in MASKS])
def test_what_a_mask_means_is_read_from_the_model(name, dtype, mask, body):
    model = imported(
        body.replace("NAME", name), f"float[n, s, 3] x, {dtype}[{'n, s' if mask.ndim == 2 else 'n'}] {name}"
    )
    feeds = {"x": normal(2, 3, 3), name: mask}
    got, weight = head_of(model, feeds, pooling="mean")
    real = (REAL if mask.ndim == 2 else np.arange(3) < mask[:, None])[..., None]
    np.testing.assert_allclose(got, (np.asarray(model.run(feeds)[0]) * real).sum(1) / real.sum(1) @ weight, atol=1e-6)


def test_an_unclear_mask_is_asked_about():
    model = imported("a = MatMul(x, w) y = Tanh(a)", "float[n, s, 3] x, bool[n, s] padding_mask")
    feeds = {"x": normal(2, 3, 3), "padding_mask": REAL}
    with pytest.raises(cotan.Error, match=r'what the input "padding_mask" marks.*--padding-mask'):
        cotan.with_new_head(model, 2, pooling="mean").run(feeds)
    features = np.tanh(feeds["x"] @ STORED["w"])
    for options, first in [
        ({"mask": "padding_mask"}, [0, 1]),
        ({"padding_mask": "padding_mask"}, [2, 0]),
        ({"mask": ""}, [0, 0]),
    ]:
        got, weight = head_of(model, feeds, pooling="first", **options)
        np.testing.assert_allclose(got, features[[0, 1], first] @ weight, atol=1e-6)


@pytest.mark.parametrize("opset", [9, 10, 11, 13])
def test_the_first_real_position_is_saved_in_old_opsets(opset):
    model = imported("a = MatMul(x, w) y = Tanh(a)", "float[n, s, 3] x, bool[n, s] mask", opset=opset)
    feeds = {"x": normal(2, 3, 3), "mask": REAL}
    got, weight = head_of(model, feeds, pooling="first")
    np.testing.assert_allclose(got, np.tanh(feeds["x"] @ STORED["w"])[[0, 1], [0, 1]] @ weight, atol=1e-6)


def test_an_input_that_the_model_does_not_read_is_asked_about():
    model = imported("a = MatMul(x, w) y = Tanh(a)", "float[n, s, 3] x, int64[n, s] keep")
    with pytest.raises(cotan.Error, match='what the input "keep" marks'):
        cotan.with_new_head(model, 2, pooling="mean").run({"x": normal(2, 3, 3), "keep": REAL.astype(np.int64)})


def test_the_command_heeds_a_mask_that_only_the_data_has(command, tmp_path):
    x, mask = normal(2, 3, 3), REAL.astype(np.int64)
    source = make_model("a = MatMul(x, w) y = Tanh(a)", "float[n, s, 3] x", stored={"w": STORED["w"]})
    onnx.save(source, tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=x, attention_mask=mask, t=[0, 1])
    flags = "train m.onnx --data d.npz --target t --new-head 2 --output o.onnx --device cpu"
    subprocess.run([command, *flags.split()], cwd=tmp_path, check=True)
    tuned = onnx.load(tmp_path / "o.onnx")
    a, b = (run_in_onnx_runtime(tuned, {"x": each, "attention_mask": mask}) for each in [x, x * REAL[..., None]])
    np.testing.assert_array_equal(a["logits"], b["logits"])

    body = "a = MatMul(x, w) b = Tanh(a) y = ReduceMax<keepdims = 0>(b, one)"
    onnx.save(make_model(body, "float[n, s, 3] x", stored={"w": STORED["w"], "one": [1]}), tmp_path / "m.onnx")
    subprocess.run([command, *flags.split()], cwd=tmp_path, check=True)
    assert [each.name for each in onnx.load(tmp_path / "o.onnx").graph.input] == ["x"]


def test_one_step_of_a_time_major_model_is_not_taken_for_its_batch():
    stored = {"w": normal(1, 20, 3), "r": normal(1, 20, 5), "one": [1]}
    body = "a = LSTM<hidden_size = 5>(x, w, r) y = Squeeze(a, one)"
    model = load(make_model(body, "float[s, n, 3] x", stored=stored))
    assert head_of(model, {"x": normal(1, 6, 3)}, pooling="mean")[0].shape == (6, 2)


def test_a_mask_that_covers_a_cache_is_cut_to_the_new_positions():
    body = "a = MatMul(x, w) c = Concat<axis = 1>(past, a) m = ReduceMean<axes = [1]>(c) b = Add(a, m) y = Tanh(b)"
    model = imported(body, "float[n, s, 3] x, int64[n, total] attention_mask, float[n, p, 4] past")
    feeds = {"x": normal(1, 2, 3), "attention_mask": np.int64([[1, 1, 1, 0, 1]]), "past": normal(1, 3, 4)}
    got, weight = head_of(model, feeds, pooling="mean")
    np.testing.assert_allclose(got, np.asarray(model.run(feeds)[0])[:, 1] @ weight, atol=1e-6)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


HIDDEN = "a = MatMul(x, w) h = Tanh(a) z = MatMul(h, old) "
LABEL = "label = ArgMax<axis = 1, keepdims = 0>(y)"
# What follows the old layer, the outputs, and the new head's activation.
ENDINGS = {
    "a clip": ("y = Clip(z, low, high)", "y", None),
    "a soft cap": ("b = Div(z, high) c = Tanh(b) y = Mul(c, high)", "y", None),
    "a clipped softmax": ("p = Softmax(z) y = Clip(p, tiny, unit)", "y", softmax),
    "a spelled-out softmax": ("e = Exp(z) s = ReduceSum(e, one) y = Div(e, s)", "y", softmax),
    "a clipped sigmoid": ("p = Sigmoid(z) y = Clip(p, tiny, unit)", "y", sigmoid),
    "a label first": (f"y = Softmax(z) {LABEL}", "label, y", softmax),
    "a label alone": (f"y = Identity(z) {LABEL} named = Gather(ids, label)", "named", None),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_last_layer_is_replaced_behind_other_arithmetic(name):
    ending, outputs, activation = ENDINGS[name]
    x = normal(5, 3)
    got, weight = head_of(imported(HIDDEN + ending, "float[n, 3] x", outputs), {"x": x})
    logits = np.tanh(x @ STORED["w"]) @ weight
    np.testing.assert_allclose(got, activation(logits) if activation else logits, atol=1e-6)


@pytest.mark.parametrize(
    "ending",
    ["y = Relu(z)", "y = Tanh(z)", "y = Clip(z, zero, high)", "y = LpNormalization(z)", "t = Tanh(z) y = Mul(t, high)"],
)
def test_a_hidden_layer_is_kept(ending):
    assert head_of(imported(HIDDEN + ending, "float[n, 3] x"), {"x": normal(5, 3)})[1].shape == (6, 2)


@pytest.mark.parametrize(
    ("ending", "arrange"),
    [
        ("y = Identity(z)", lambda scores: scores.transpose(0, 3, 1, 2)),
        ("y = Softmax<axis = 1>(z)", lambda scores: softmax(scores).transpose(0, 3, 1, 2)),
        ("y = Transpose<perm = [0, 3, 2, 1]>(z)", lambda scores: scores.transpose(0, 2, 1, 3)),
        ("y = Clip(z, low, high)", lambda scores: scores.transpose(0, 3, 1, 2)),
        ("g = GlobalAveragePool(z) y = Flatten(g)", lambda scores: scores.mean((1, 2))),
        ("g = GlobalMaxPool(z) y = Flatten(g)", lambda scores: scores.max((1, 2))),
        ("y = MaxPool<kernel_shape = [5, 4]>(z)", lambda scores: scores.max((1, 2))[..., None, None]),
        ("q = Gather<axis = 2>(z, one) p = Gather<axis = 3>(q, one) y = Flatten(p)", lambda scores: scores[:, 1, 1]),
    ],
)
def test_a_pointwise_convolution_is_replaced(ending, arrange):
    x = normal(2, 3, 5, 4)
    model = imported(f"a = Conv(x, k) r = Relu(a) z = Conv(r, old_k) {ending}", "float[n, 3, h, v] x")
    got, weight = head_of(model, {"x": x})
    features = np.maximum(np.einsum("nchw,dc->nhwd", x, STORED["k"][:, :, 0, 0]), 0)
    np.testing.assert_allclose(got, arrange(features @ weight), atol=1e-6)


def test_scores_that_were_averaged_over_a_sequence_still_are():
    x = normal(2, 5, 3)
    got, weight = head_of(
        imported(HIDDEN + "y = ReduceMean<axes = [1], keepdims = 0>(z)", "float[n, s, 3] x"), {"x": x}
    )
    np.testing.assert_allclose(got, np.tanh(x @ STORED["w"]).mean(1) @ weight, atol=1e-6)


# What a model does with its scores z [n, s, classes], in ONNX and in NumPy. `m` is its mask, as floats [n, s, 1].
CHOICES = {
    "the last": ("i = Constant<value_int = -1>() y = Gather<axis = 1>(z, i)", lambda z, m: z[:, -1]),
    "time-major": (
        "t = Transpose<perm = [1, 0, 2]>(z) i = Constant<value_int = -1>() y = Gather(t, i)",
        lambda z, m: z[:, -1],
    ),
    "the last real": (
        "c = ReduceSum(attention_mask, one) i = Sub(c, one) y = GatherND<batch_dims = 1>(z, i)",
        lambda z, m: z[np.arange(len(z)), m.sum((1, 2)).astype(int) - 1],
    ),
    "a masked mean": (
        "p = Mul(z, m) t = ReduceSum<keepdims = 0>(p, one) c = ReduceSum<keepdims = 0>(m, one) y = Div(t, c)",
        lambda z, m: (z * m).sum(1) / m.sum(1),
    ),
    "a masked max": (
        "r = Cast<to = 9>(m) p = Where(r, z, low) y = ReduceMax<keepdims = 0>(p, one)",
        lambda z, m: np.where(m, z, -9).max(1),
    ),
    "a sum": ("y = ReduceSum<keepdims = 0>(z, one)", lambda z, m: z.sum(1)),
}


@pytest.mark.parametrize("old_classes", [1, 6])
@pytest.mark.parametrize("pooling", [None, "mean"])
@pytest.mark.parametrize("name", CHOICES)
def test_the_models_own_choice_of_positions_is_kept(name, pooling, old_classes):
    ending, choose = CHOICES[name]
    body = "a = MatMul(x, w) h = Tanh(a) b = MatMul(h, old) z = Add(b, bias) two = Constant<value_ints = [2]>() "
    body += f"f = Cast<to = 1>(attention_mask) m = Unsqueeze(f, two) {ending}"
    stored = {key: STORED[key] for key in ["w", "one", "low"]}
    stored |= {"old": normal(4, old_classes), "bias": normal(old_classes)}
    model = load(make_model(body, "float[n, s, 3] x, int64[n, s] attention_mask", stored=stored))
    for lengths in [[1], [1, 1], [2, 4, 1, 3], [9, 5]]:
        x, mask = normal(len(lengths), max(lengths), 3), np.int64(np.arange(max(lengths)) < np.c_[lengths])
        got, weight = head_of(model, {"x": x, "attention_mask": mask}, pooling=pooling)
        np.testing.assert_allclose(got, choose(np.tanh(x @ STORED["w"]) @ weight, mask[..., None]), atol=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        HIDDEN + "y, rest = Split<axis = 2>(z)",
        HIDDEN + "i = Constant<value_int = 0>() y = Gather<axis = 2>(z, i)",
        "a = MatMul(x, w) r = Flatten<axis = 2>(a) h = Tanh(r) z = MatMul(h, old) ns = Shape<end = 2>(x) "
        "c = Constant<value_ints = [6]>() to = Concat<axis = 0>(ns, c) y = Reshape(z, to)",
    ],
)
def test_the_batch_is_not_merged_with_the_positions(body):
    x, model = normal(2, 5, 3), imported(body, "float[n, s, 3] x")
    got, weight = head_of(model, {"x": x})
    scores = np.tanh(x @ STORED["w"]) @ weight
    np.testing.assert_allclose(got, scores, atol=1e-6)
    np.testing.assert_allclose(head_of(model, {"x": x}, pooling="mean")[0], scores.mean(1), atol=1e-6)


@pytest.mark.parametrize("use", ["y = Mul(h, u)", "k = Sub(unit, u) y = Mul(h, k)"])
def test_a_float_mask_is_heeded_under_any_name(use):
    body = f"a = MatMul(x, w) h = Tanh(a) two = Constant<value_ints = [2]>() u = Unsqueeze(m, two) {use}"
    model = imported(body, "float[n, s, 3] x, float[n, s] m")
    x, real = normal(2, 3, 3), REAL[..., None]
    got, weight = head_of(model, {"x": x, "m": np.float32(~REAL if "Sub" in use else REAL)}, pooling="mean")
    np.testing.assert_allclose(got, (np.tanh(x @ STORED["w"]) * real).sum(1) / real.sum(1) @ weight, atol=1e-6)


def test_a_gate_on_the_channels_is_no_mask():
    body = "a = MatMul(x, w) h = Tanh(a) u = Unsqueeze(gate, one) y = Mul(h, u)"
    x, gate = normal(2, 4, 3), np.float32([[1, 0, 0, 1], [0, 1, 1, 0]])
    got, weight = head_of(imported(body, "float[n, s, 3] x, float[n, 4] gate"), {"x": x, "gate": gate}, pooling="mean")
    np.testing.assert_allclose(got, np.tanh(x @ STORED["w"]).mean(1) * gate @ weight, atol=1e-6)


@pytest.mark.parametrize(("sizes", "is_replaced"), [("5, 4", True), ("h, v", False)])
def test_an_upsampled_softmax_gets_a_head_before_it(sizes, is_replaced):
    body = "a = Conv(x, k) r = Relu(a) z = Conv(r, old_k) s = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>() "
    body += 'u = Resize(z, "", s) y = Softmax<axis = 1>(u)'
    x = normal(2, 3, 5, 4)
    got, weight = head_of(imported(body, f"float[n, 3, {sizes}] x"), {"x": x}, loss="binary")
    features = np.maximum(np.einsum("nchw,dc->nhwd", x, STORED["k"][:, :, 0, 0]), 0)
    features = features if is_replaced else features @ STORED["old_k"][:, :, 0, 0].T
    np.testing.assert_allclose(
        got, sigmoid(features @ weight).repeat(2, 1).repeat(2, 2).transpose(0, 3, 1, 2), atol=1e-6
    )


def test_a_sigmoid_after_a_strided_convolution_gives_features():
    x = normal(2, 3, 4, 6)
    model = imported("a = Conv<strides = [2, 2]>(x, k) y = Sigmoid(a)", "float[n, 3, h, v] x")
    got, weight = head_of(model, {"x": x}, pooling="mean")
    np.testing.assert_allclose(got, np.asarray(model.run({"x": x})[0]).mean((2, 3)) @ weight, atol=1e-6)


def test_upsampled_scores_get_a_head_at_their_own_size():
    body = 'z = Conv(x, k) s = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>() y = Resize(z, "", s)'
    assert head_of(imported(body, "float[n, 3, h, v] x"), {"x": normal(2, 3, 5, 4)})[0].shape == (2, 2, 10, 8)


@pytest.mark.parametrize(
    ("old", "loss", "target", "activation"),
    [
        ("Softmax", cotan.bce_loss, np.ones((5, 2), np.float32), sigmoid),
        ("Sigmoid", cotan.cross_entropy_loss, np.ones(5, np.int64), softmax),
        ("LogSoftmax", cotan.cross_entropy_loss, np.ones(5, np.int64), lambda x: np.log(softmax(x))),
        ("Softmax", cotan.mse_loss, normal(5, 2), lambda x: x),
        ("Identity", cotan.bce_loss, np.ones((5, 2), np.float32), lambda x: x),
    ],
)
def test_a_trained_head_ends_as_its_loss_needs(old, loss, target, activation):
    x = normal(5, 3)
    head = cotan.with_new_head(imported(f"{HIDDEN} y = {old}(z)", "float[n, 3] x"), 2)
    trainer = cotan.Trainer(head, loss("t"), cotan.SGD(0.1), device="cpu")
    trainer.step({"x": x, "t": target})
    w = {name: np.asarray(value) for name, value in trainer.weights().items()}
    expected = activation(np.tanh(x @ w["w"]) @ w["new_head.weight"] + w["new_head.bias"])
    np.testing.assert_allclose(run_in_onnx_runtime(saved(trainer.model()), {"x": x})["y"], expected, atol=1e-6)
    head.run({"x": x})  # its program must not serve the trained weights
    np.testing.assert_allclose(head.with_params(w).run({"x": x})[0], expected, atol=1e-6)


def test_a_head_inside_a_larger_model_keeps_its_ending():
    x = normal(5, 3)
    gate = cotan.with_new_head(imported(f"{HIDDEN} y = Softmax(z)", "float[n, 3] x"), 2)
    model = cotan.Func("gated", lambda g: gate.call(g)[0] * 3)
    trainer = cotan.Trainer(model, cotan.mse_loss("t"), cotan.SGD(0.1), device="cpu")
    trainer.step({"x": x, "t": normal(5, 2)})
    np.testing.assert_allclose(np.sum(np.asarray(trainer.model().run({"x": x})[0]), 1), 3, atol=1e-5)


def test_a_softmax_over_one_class_becomes_a_sigmoid():
    x = normal(5, 3)
    got, weight = head_of(imported(f"{HIDDEN} y = Softmax(z)", "float[n, 3] x"), {"x": x}, classes=1)
    np.testing.assert_allclose(got, sigmoid(np.tanh(x @ STORED["w"]) @ weight), atol=1e-6)


def test_the_old_class_names_are_dropped_only_with_the_old_classes():
    source = make_model(f"{HIDDEN} y = Softmax(z)", "float[n, 3] x", stored={key: STORED[key] for key in ["w", "old"]})
    names = {"id2label": "{}", "names": "{0: 'cat'}", "labels": "cat", "classNames": "cat", "num_classes": "6"}
    onnx.helper.set_model_props(source, names | {"author": "someone", "input_names": "x"})

    def keys(model):
        return {entry.key for entry in saved(model).metadata_props}

    assert keys(cotan.with_new_head(load(source), 2)) == {"author", "input_names"}
    assert keys(load(source).with_outputs("z")) > names.keys()


@pytest.mark.parametrize(
    ("loss", "target"), [(cotan.cross_entropy_loss("t"), np.int64([0, 1, 1, 0])), (cotan.mse_loss("t"), normal(4, 2))]
)
def test_a_target_for_each_row_asks_for_pooling(loss, target):
    model, batch = imported(LAYOUTS["NLC"][0], "float[n, s, 3] x"), {"x": normal(4, 5, 3), "t": target}
    with pytest.raises(cotan.Error, match="a new head must pool the positions"):
        cotan.Trainer(cotan.with_new_head(model, 2), loss, cotan.AdamW()).step(batch)
    assert not cotan.Trainer(cotan.with_new_head(model, 2, pooling="mean"), loss, cotan.AdamW()).step(batch).skipped()
