"""What follows when a batch decides a shape or a branch: graphs that outlive their call, saving, and training."""

import cotan
import numpy as np
import onnx
import pytest
from onnx_models import make_model, normal, run_in_onnx_runtime

CPU = cotan.Session("cpu", threads=1)
X = normal(6, 4)


def head(graph):
    """The squares of the first rows, of which there are half of `count`."""
    x, count = graph.input("x", [6, 4]), graph.input("count", [], "i64")
    return x[: int(cotan.known_value(count / 2))] ** 2


HEAD = cotan.Func("head", head)
IMPORTED_HEAD = cotan.load_onnx(
    make_model(
        "half = Div(count, two) end = Unsqueeze(half, zero) rows = Slice(x, zero, end) y = Mul(rows, rows)",
        "float[6, 4] x, int64 count",
        "float[n, 4] y",
        stored={"two": np.int64(2), "zero": np.int64([0])},
    ).SerializeToString()
)


def rows(count, x=X):
    return {"x": x, "count": np.array(count)}


@pytest.mark.parametrize(
    "model",
    [HEAD, IMPORTED_HEAD, HEAD.grad("x"), IMPORTED_HEAD.grad("x"), HEAD.with_prefix("p.")],
    ids=lambda model: model.name,
)
def test_a_graph_holds_its_runs_to_what_the_builder_read(model):
    for graph in model.graph(rows(4)), cotan.static_graph(model, rows(4)):
        compiled = CPU.compile(graph)
        (expected, *_) = model.run_on(CPU, rows(4, -X))
        for feeds in rows(4, -X), rows(5, -X), {"x": -X}:
            np.testing.assert_array_equal(compiled.run(feeds)[0], expected)
            with pytest.raises(cotan.Error, match='input "count" decide a shape or a branch'):
                compiled.run(rows(2))
        with pytest.raises(cotan.Error, match="decides otherwise"):
            compiled.run(rows(6), out=[np.empty(shape, np.float32) for shape, _ in compiled.output_types()])


def test_the_check_survives_transforms_policies_and_a_reused_buffer():
    graph, feeds = cotan.grad_with_loss(HEAD.graph(rows(4)), ["x"]), rows(4)
    compiled = cotan.Session("cpu", policy="f64").compile(graph)
    np.testing.assert_allclose(np.asarray(compiled.run(feeds)[1])[:2], 2 * X[:2])
    feeds["count"][...] = 2
    with pytest.raises(cotan.Error, match="decides otherwise"):
        compiled.run(feeds)
    with pytest.raises(cotan.Error, match="depends on mapped data"):
        cotan.vmap(graph, "count", 2)


def test_a_value_that_was_computed_for_an_earlier_read_is_checked_too():
    body = "half = Div(count, two) a = Slice(x, zero, half) b = Slice(x, zero, count) y = Concat<axis=0>(a, b)"
    model = make_model(body, "float[6, 4] x, int64[1] count", stored={"two": np.int64([2]), "zero": np.int64([0])})
    compiled = CPU.compile(cotan.load_onnx(model.SerializeToString()).graph(rows([4])))
    with pytest.raises(cotan.Error, match="decides otherwise"):
        compiled.run(rows([5]))


def test_a_read_that_also_follows_from_a_stage_is_checked():
    def build(graph):
        x, extra = graph.input("x", [6, 4]), graph.input("count", [], "i64")
        found = cotan.sum(cotan.cast(x[:, 0] * graph.param("w", np.float32(1)) > 0, "i64"))
        cotan.known_value(found)
        return x[: int(cotan.known_value(found + extra))]

    compiled = CPU.compile(cotan.Func("more", build).graph(rows(0)))
    assert compiled.run(rows(0))[0].shape == ((X[:, 0] > 0).sum(), 4)
    with pytest.raises(cotan.Error, match="decides otherwise"):
        compiled.run(rows(1))


@pytest.mark.parametrize("model", [HEAD, IMPORTED_HEAD.grad("x")], ids=lambda model: model.name)
def test_a_saved_graph_checks_that_too(model):
    data = cotan.to_onnx(model.graph(rows(4)))
    (found,) = run_in_onnx_runtime(onnx.load_from_string(data), rows(5, -X)).values()
    np.testing.assert_allclose(found, model.run_on(CPU, rows(4, -X))[0], rtol=1e-6)
    with pytest.raises(Exception, match="inputs_must_decide_as_when_saved"):
        run_in_onnx_runtime(onnx.load_from_string(data), rows(2))
    with pytest.raises(cotan.Error, match="inputs_must_decide_as_when_saved"):
        cotan.load_onnx(data).run_on(CPU, rows(2))


def test_a_saved_import_decides_again():
    saved = onnx.load_from_string(cotan.to_onnx(IMPORTED_HEAD.graph(rows(4))))
    assert [node.op_type for node in saved.graph.node] == ["Div", "Unsqueeze", "Slice", "Mul"]


def test_what_cannot_be_saved_is_refused_by_its_true_cause(tmp_path):
    body = "end = Unsqueeze(count, zero) rows = Slice(x, zero, end) at = NonZero(rows) y = Gather(x, at)"
    imported = make_model(body, "float[6, 4] x, int64 count", stored={"zero": np.int64([0])})
    model = cotan.load_onnx(imported.SerializeToString())
    for whole in model.grad("x"), model.grad("x").graph(rows(4)):
        with pytest.raises(cotan.Error, match="its shapes or branches depend on its data") as refusal:
            cotan.to_onnx(whole)
        assert "graph(feeds)" not in str(refusal.value)
    with pytest.raises(cotan.Error, match="depend on its data"):
        cotan.save_coreml(model.graph(rows(4)), tmp_path / "model.mlpackage")


WEIGHTS = {name: normal(4, 4, seed=seed) / 2 for seed, name in enumerate(["left", "right", "out"])}
LEFT, RIGHT, NEITHER = ({"x": np.abs(X) * sign, "y": X} for sign in (1, -1, 0))


def routed(declares_early=True, right="right"):
    """The sign of the batch's sum picks a layer. At 0 there is none."""

    def build(graph):
        def weight(name):
            return graph.param(name, WEIGHTS[name])

        x = graph.input("x", ["rows", 4])
        for name in WEIGHTS if declares_early else []:
            weight(name)
        total = float(cotan.known_value(cotan.sign(cotan.sum(x))))
        if total == 0:
            return x
        if total < 0 and right == "transposed":
            return cotan.tanh(x @ cotan.transpose(weight("left"))) @ weight("out")
        return cotan.tanh(x @ weight("left" if total > 0 else "right")) @ weight("out")

    return cotan.Func("routed", build)


def trainer_of(model, **options):
    options = options if "devices" in options else options | {"device": "cpu"}
    return cotan.Trainer(model, cotan.mse_loss("y"), cotan.SGD(lr=0.5, momentum=0), threads=1, **options)


def loss_of(model, batch):
    return np.mean((np.asarray(model.run_on(CPU, {"x": batch["x"]})[0]) - batch["y"]) ** 2)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"lora_rank": 2, "devices": ["cpu"] * 2}], ids=str)
@pytest.mark.parametrize("declares_early", [True, False])
def test_a_later_batch_trains_the_branch_that_it_takes(declares_early, options):
    model = routed(declares_early)
    trainer = trainer_of(model, **options)
    trainer.step(LEFT)
    trainer.evaluate(RIGHT, batch=6)
    for batch in RIGHT, NEITHER, RIGHT, LEFT:
        assert not trainer.step(batch).skipped()
    assert set(trainer.weights()) == ({"left", "right"} if options else set(WEIGHTS))
    resumed = trainer_of(model, **options)
    resumed.step(RIGHT)
    resumed.load_checkpoint(trainer.save_checkpoint())
    assert resumed.trained() == trainer.trained()
    for batch in RIGHT, LEFT:
        tuned = loss_of(trainer.model(), batch)
        assert tuned < loss_of(model, batch)
        assert loss_of(resumed.model(), batch) == tuned
        assert trainer.evaluate(batch, batch=6).loss == pytest.approx(tuned, rel=1e-5)
    assert resumed.step(RIGHT).loss() == trainer.step(RIGHT).loss()


@pytest.mark.parametrize("declares_early", [True, False])
def test_an_update_applies_what_was_accumulated_on_other_branches(declares_early):
    model, batches = routed(declares_early), [LEFT, RIGHT, NEITHER]
    first = trainer_of(model, accumulate=3)
    first.step(LEFT)
    first.step(RIGHT)
    trainer = trainer_of(model, accumulate=3)
    trainer.load_checkpoint(first.save_checkpoint())
    expected = {name: value.copy() for name, value in WEIGHTS.items()}
    for batch in batches[:2]:
        alone = trainer_of(model)
        alone.step(batch)
        for name, value in alone.weights().items():
            expected[name] += (np.asarray(value) - WEIGHTS[name]) / len(batches)
    for each in first, trainer:
        each.step(NEITHER)
        for name, value in expected.items():
            np.testing.assert_allclose(each.weights()[name], value, atol=1e-6)


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"accumulate": 3, "lora_rank": 2, "devices": ["cpu"] * 2}])
def test_a_run_resumes_exactly_from_before_and_after_it_reaches_a_branch(options):
    batches, checkpoints = [LEFT, LEFT, LEFT, RIGHT, NEITHER, LEFT, RIGHT], []
    whole = trainer_of(routed(declares_early=False), **options)
    for batch in batches:
        whole.step(batch)
        checkpoints.append(whole.save_checkpoint())
    for done in 3, 4:
        resumed = trainer_of(routed(declares_early=False), **options)
        resumed.load_checkpoint(checkpoints[done - 1])
        for batch in batches[done:]:
            resumed.step(batch)
        for name, value in whole.weights().items():
            np.testing.assert_array_equal(resumed.weights()[name], value)


def test_a_first_batch_that_reaches_nothing_chosen_says_so():
    with pytest.raises(cotan.Error, match=r"nothing to train.*another branch"):
        trainer_of(routed(), train_only=["right"]).step(LEFT)


def test_lora_says_why_it_cannot_adapt():
    trainer = trainer_of(routed(right="transposed"), lora_rank=2)
    with pytest.raises(cotan.Error, match="it may have taken another branch"):
        trainer.step(NEITHER)
    trainer.step(LEFT)
    with pytest.raises(cotan.Error, match='adapts "left" as one matmul'):
        trainer.step(RIGHT)

    def recurrent(graph):
        weights = [graph.param(name, normal(12, 4)) for name in ("weight_ih", "weight_hh")]
        return cotan.gru(cotan.unsqueeze(graph.input("x", ["rows", 4]), [0]), weights)[0][0]

    with pytest.raises(cotan.Error, match="Those of an LSTM, GRU or RNN are not among them"):
        trainer_of(cotan.Func("recurrent", recurrent), lora_rank=2).step(LEFT)
