"""A weight that a file stores twice is one parameter, and parameters that its exporter merged are several."""

import cotan
import numpy as np
import onnx
import onnx.printer
import pytest
from onnx_models import Runner, make_model, normal, run_in_onnx_runtime

TABLE, MIXER = normal(9, 4), normal(4, 4)
IDS = np.random.default_rng(0).integers(9, size=(6, 5))
LOOKUP = "e = Gather(table, ids) m = MatMul(e, mixer) h = Tanh(m)"
# How the output layer reads its copy, and how that is made from the table.
HEADS = {
    "transposed": ("y = MatMul(h, head)", lambda table: table.T),
    "as it is": ("t = Transpose(head) y = MatMul(h, t)", lambda table: table),
    "with an axis more": ("y = MatMul(h, head)", lambda table: table.T[None]),
}


def tied_model(head="transposed", in_constants=False):
    body, copy = HEADS[head]
    stored = {"table": TABLE, "mixer": MIXER, "head": copy(TABLE).copy()}
    model = make_model(f"{LOOKUP} {body}", "int64[n, s] ids", "float[n, s, 9] y", stored=stored)
    if in_constants:
        for tensor in model.graph.initializer:
            model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        del model.graph.initializer[:]
    return model


def load(model):
    return cotan.load_onnx(model.SerializeToString())


def saved(func):
    model = onnx.load_from_string(cotan.to_onnx(func))
    onnx.checker.check_model(model)
    return model


def stored_in(model):
    constants = {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
    tensors = {tensor.name: tensor for tensor in model.graph.initializer} | constants
    return {name: onnx.numpy_helper.to_array(tensor) for name, tensor in tensors.items()}


def logits(table, head=None):
    return np.tanh(table[IDS] @ MIXER) @ (table.T if head is None else head)


def table_gradient():
    hidden = np.tanh(TABLE[IDS] @ MIXER)
    gradient = np.tile(hidden.sum((0, 1)), (9, 1))
    np.add.at(gradient, IDS, (TABLE.sum(0) * (1 - hidden**2)) @ MIXER.T)
    return gradient


def tuned(model, **options):
    trainer = cotan.Trainer(model, cotan.next_token_loss("ids"), cotan.AdamW(0.05), device="cpu", **options)
    trainer.fit({"ids": IDS}, epochs=2)
    return trainer


@pytest.mark.parametrize("in_constants", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_a_tied_weight_trains_as_one_and_is_saved_tied(head, in_constants):
    trainer = tuned(load(tied_model(head, in_constants)))
    assert len(trainer.trained()) == 2
    file = saved(trainer.model())
    after = stored_in(file)
    assert (after["table"] != TABLE).all()
    np.testing.assert_array_equal(after["head"], HEADS[head][1](after["table"]))
    own = trainer.model().run({"ids": IDS})[0]
    np.testing.assert_allclose(run_in_onnx_runtime(file, {"ids": IDS})["y"], own, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "moves"),
    [
        ({"freeze": "head"}, False),
        ({"freeze": "table"}, False),
        ({"train_only": "head"}, True),
        ({"lora_rank": 2}, False),
    ],
)
def test_patterns_and_lora_keep_the_tie(options, moves):
    after = stored_in(saved(tuned(load(tied_model()), **options).model()))
    np.testing.assert_array_equal(after["head"], after["table"].T)
    assert (after["table"] != TABLE).any() == moves


def test_a_value_for_either_name_sets_both_unless_one_call_gives_both():
    model, first, second = load(tied_model()), normal(9, 4, seed=1), normal(9, 4, seed=2)
    by_head = model.with_param("head", first.T)
    apart = model.with_params({"table": first, "head": second.T})
    for func, table, head in [
        (model.with_param("table", first), first, first.T),
        (by_head, first, first.T),
        (by_head.with_param("table", second), second, second.T),
        (model.with_param("table", second).with_param("head", first.T), first, first.T),
        (cotan.Func("outer", lambda g: by_head.call(g)).with_param("table", second), second, second.T),
        (apart, first, second.T),
    ]:
        np.testing.assert_allclose(func.run({"ids": IDS})[0], logits(table, head), atol=1e-5)
        np.testing.assert_allclose(func.vmap("ids").run({"ids": IDS[None]})[0], logits(table, head)[None], atol=1e-5)
        np.testing.assert_allclose(
            *run_in_onnx_runtime(saved(func), {"ids": IDS}).values(), logits(table, head), atol=1e-5
        )
    assert len(tuned(model.with_params({"table": first, "head": first.T})).trained()) == 2
    after = stored_in(saved(tuned(by_head).model()))
    np.testing.assert_array_equal(after["head"], after["table"].T)
    np.testing.assert_array_equal(stored_in(saved(tuned(apart, freeze="table").model()))["table"], first)
    with pytest.raises(cotan.Error, match='no parameter "heat".*"head"'):
        model.with_param("heat", first).run({"ids": IDS})


def test_either_name_gives_the_whole_gradient(request, tmp_path):
    whole = table_gradient()
    by_table, by_head = load(tied_model()).grad(["table", "head"]).run({"ids": IDS})
    np.testing.assert_allclose(by_table, whole, atol=1e-4)
    np.testing.assert_allclose(by_head, whole.T, atol=1e-4)
    runner = Runner(request.getfixturevalue("cotan"), tmp_path)
    for names in (["head"], ["head", "table"]):
        np.testing.assert_allclose(runner.grad(tied_model(), {"ids": IDS}, names)["grad.head"], whole.T, atol=1e-4)


def test_two_models_in_one_graph_must_agree_on_a_tie():
    tied, other = load(tied_model()), tied_model()
    other.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(normal(4, 9), "head"))
    for first, second in [(tied, load(other)), (load(other), tied)]:
        both = cotan.Func("both", lambda g, first=first, second=second: first.call(g)[0] + second.call(g)[0])
        with pytest.raises(cotan.Error, match="tied to"):
            both.run({"ids": IDS})


def test_a_cut_model_is_saved_tied():
    model = load(tied_model())
    doubled = cotan.Func("doubled", lambda g: model.call(g)[0] * 2).with_param("table", TABLE + 1)
    file = saved(doubled)
    np.testing.assert_allclose(*run_in_onnx_runtime(file, {"ids": IDS}).values(), 2 * logits(TABLE + 1), atol=1e-4)
    assert len(tuned(load(file)).trained()) == 2


ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)
W, U = normal(4, 4, seed=1), normal(4, 4, seed=2)
ALMOST = W + np.float32(1e-3) * (np.arange(16) == 7).reshape(4, 4)
TWO_LAYERS = "h = MatMul(x, w) y = MatMul(h, u)"
# A body, what it stores, and how many parameters that is.
SHARING = {
    "through Identity": (
        "k = Identity(g) h = MatMul(x, w) a = Mul(h, g) b = MatMul(a, u) y = Mul(b, k)",
        {"g": ONES},
        4,
    ),
    "read directly": ("h = MatMul(x, w) a = Add(h, g) b = MatMul(a, u) y = Add(b, g)", {"g": ZEROS[None]}, 4),
    "by two norms": (
        "h = MatMul(x, w) a = LayerNormalization(h, g, o) b = MatMul(a, u) y = LayerNormalization(b, g, o)",
        {"g": ONES, "o": ZEROS},
        6,
    ),
    "by two slopes": ("h = MatMul(x, w) a = PRelu(h, g) b = MatMul(a, u) y = PRelu(b, g)", {"g": ONES[:1] / 4}, 4),
    "a learned slope": (
        "h = MatMul(x, w) a = PRelu(h, g) b = MatMul(a, u) y = PRelu(b, g)",
        {"g": ONES[:1] * 0.187},
        3,
    ),
    "by two residual branches": (
        "h = MatMul(x, w) a = Mul(h, g) r = Add(x, a) b = MatMul(r, u) c = Mul(b, g) y = Add(r, c)",
        {"g": ONES / 10},
        4,
    ),
    "by a layer that is applied twice": (
        "h = MatMul(x, w) a = Add(h, g) t = Tanh(a) b = MatMul(t, w) c = Add(b, g) y = MatMul(c, u)",
        {"g": ZEROS},
        3,
    ),
    "by a module that is called twice": (
        """h = MatMul(x, w) ["/norm/LayerNormalization"] a = LayerNormalization(h, g) b = MatMul(a, u)
           ["/norm_1/LayerNormalization"] y = LayerNormalization(b, g)""",
        {"g": ONES},
        3,
    ),
    "by one formula": (
        "a = MatMul(x, w) b = MatMul(x, u) r = Sub(one, g) p = Mul(a, g) q = Mul(b, r) y = Add(p, q)",
        {"g": ONES / 2, "one": np.float32(1)},
        3,
    ),
    "by two formulas whose divisors were folded": (
        """k = Identity(g) "onnx::Div_1" = Identity(g) "onnx::Div_2" = Identity(g)
           h = MatMul(x, w) a = Mul(g, h) s = Sin(a) d = Div(s, "onnx::Div_1")
           m = MatMul(d, u) b = Mul(k, m) t = Sin(b) y = Div(t, "onnx::Div_2")""",
        {"g": ONES},
        4,
    ),
    "learned values through Identity": (
        "k = Identity(g) h = MatMul(x, w) a = Mul(h, g) b = MatMul(a, u) y = Mul(b, k)",
        {"g": normal(4)},
        3,
    ),
    "a layer stored twice": ("h = Gemm(x, w, g) y = Gemm(h, u, k)", {"u": W, "g": normal(4), "k": normal(4)}, 2),
    "matrices that differ in one element": (TWO_LAYERS, {"u": ALMOST}, 2),
    "two identities": (TWO_LAYERS, {"w": np.eye(4, dtype="f"), "u": np.eye(4, dtype="f")}, 2),
    "copies of one layer in a stack": (
        'h = MatMul(x, "layers.0.w") y = MatMul(h, "layers.1.w")',
        {"layers.0.w": W, "layers.1.w": W},
        2,
    ),
}
DATA = {"x": normal(16, 4), "t": normal(16, 4, seed=1)}


def fitted(model, **options):
    trainer = cotan.Trainer(load(model), cotan.mse_loss("t"), cotan.SGD(0.1), device="cpu", **options)
    trainer.fit(DATA, batch=8)
    file = saved(trainer.model())
    own = trainer.model().run({"x": DATA["x"]})[0]
    np.testing.assert_allclose(run_in_onnx_runtime(file, {"x": DATA["x"]})["y"], own, atol=1e-5)
    return trainer, file


@pytest.mark.parametrize("case", SHARING)
def test_the_parameters_are_those_of_the_model(case):
    body, stored, count = SHARING[case]
    model = make_model(body, "float[n, 4] x", "float[n, 4] y", stored={"w": W, "u": U} | stored)
    assert onnx.printer.to_text(saved(load(model)).graph) == onnx.printer.to_text(model.graph)
    trainer, file = fitted(model)
    assert len(trainer.trained()) == count
    assert len(fitted(file)[0].trained()) == count


def test_a_folded_divisor_follows_the_parameter_of_its_own_formula():
    body, stored, _ = SHARING["by two formulas whose divisors were folded"]
    _, file = fitted(make_model(body, "float[n, 4] x", "float[n, 4] y", stored={"w": W, "u": U} | stored))
    copies = {node.output[0]: node.input[0] for node in file.graph.node if node.op_type == "Identity"}
    assert copies == {"onnx::Div_1": "g", "onnx::Div_2": "k"}


def test_a_fresh_batch_norm_gets_its_four_vectors_under_their_modules_names():
    body = """["/fc/MatMul"] h = MatMul(x, w)
              ["/norm/BatchNormalization"]
              y = BatchNormalization(h, "norm.weight", "norm.bias", "norm.bias", "norm.weight")"""
    model = make_model(body, "float[n, 4] x", "float[n, 4] y", stored={"w": W, "norm.weight": ONES, "norm.bias": ZEROS})
    trainer, file = fitted(model)
    assert [param.name for param in trainer.trained()] == ["norm.bias", "norm.weight", "w"]
    np.testing.assert_array_equal(stored_in(file)["norm.running_var"], ONES)
    moved = stored_in(fitted(model, update_statistics=True)[1])
    assert len({tuple(moved[f"norm.{each}"]) for each in ("weight", "bias", "running_mean", "running_var")}) == 4
    assert (moved["norm.running_mean"] != 0).all()
