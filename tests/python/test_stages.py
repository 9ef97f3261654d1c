"""Shapes and branches that depend on data: running in stages, the cache, transforms, and training."""

from concurrent.futures import ThreadPoolExecutor

import cotan
import numpy as np
import pytest
from onnx_models import normal

W, V = normal(4, 4), normal(4, 4, seed=1)
CPU = cotan.Session("cpu", threads=1)


def selection(builds=None, dtype=np.float32):
    """The rows whose first feature is positive go through a second layer."""

    def build(graph):
        x = graph.input("x", ["rows", 4])
        if builds is not None:
            builds.append(x.shape)
        w, v = (cotan.cast(graph.param(name, value.astype(dtype)), "f32") for name, value in (("w", W), ("v", V)))
        hidden = cotan.tanh(x @ w)
        return cotan.gather(hidden, cotan.nonzero(hidden[:, 0] > 0)[:, 0]) @ v

    return cotan.Func("selection", build)


def selected(x, w=W, v=V):
    hidden = np.tanh(x @ w)
    return hidden[hidden[:, 0] > 0] @ v


def rows_with(count, seed=0, rows=6):
    """Of which `selection` takes so many."""
    x = normal(rows, 4, seed=seed)
    wanted = np.where(np.random.default_rng(seed).permutation(rows) < count, 1, -1)
    return (x * (np.sign(x @ W[:, 0]) * wanted)[:, None]).astype(np.float32)


def assert_near(got, expected):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("device", [status.device for status in cotan.devices() if status.available], ids=str)
def test_the_shape_follows_the_data(device):
    model = selection()
    for seed, count in enumerate([3, 0, 6, 3]):
        x = rows_with(count, seed)
        assert_near(model.run_on(device, {"x": x})[0], selected(x))


def test_only_a_new_count_builds_again():
    builds = []
    model = selection(builds)
    for seed, (count, total) in enumerate([(3, 1), (3, 1), (2, 2), (3, 2), (2, 2)]):
        model.run_on(CPU, {"x": rows_with(count, seed)})
        assert len(builds) == total


def test_no_product_runs_twice_in_a_first_call_or_after_a_new_count():
    model = selection()
    for count in 3, 2, 3:
        steps = cotan.profile(model, CPU, {"x": rows_with(count)}).steps
        assert sum("matmul" in step.kernel for step in steps) == 2


def test_the_cache_stays_bounded_and_a_call_needs_none():
    model = selection()
    try:
        for limit in 40_000, 0:
            cotan.set_cache_limit(limit)
            for count in [*range(20), *range(20)]:
                x = rows_with(count, rows=20)
                assert_near(model.run_on(CPU, {"x": x})[0], selected(x))
                assert cotan.cache_bytes() <= limit
    finally:
        cotan.set_cache_limit(1 << 30)


def test_threads_share_the_stages():
    model, batches = selection(), [rows_with(seed % 4, seed) for seed in range(32)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(batches, pool.map(lambda x: model.run_on(CPU, {"x": x}), batches), strict=True):
            assert_near(y, selected(x))


def test_other_weights_give_other_counts():
    model, x = selection(), rows_with(2)
    assert model.run_on(CPU, {"x": x})[0].shape == (2, 4)
    assert_near(model.with_param("w", -W).run_on(CPU, {"x": x})[0], selected(x, -W))
    with pytest.raises(cotan.Error, match='no parameter "u"'):
        model.with_param("u", W).run_on(CPU, {"x": x})


def test_a_builder_may_loop_on_computed_values():
    def build(graph):
        x = graph.input("x", [3])
        while np.asarray(cotan.known_value(cotan.sum(x) < 100)):
            x = x * graph.param("growth", np.float32(3))
        return x

    model = cotan.Func("growing", build)
    for start, end in (1, 81), (5, 45), (50, 50), (1.2, 97.2):
        assert_near(model.run_on(CPU, {"x": np.full(3, start, np.float32)})[0], np.full(3, end))


def test_a_failed_stage_is_not_hidden_by_a_builder_that_catches_it():
    def build(graph):
        table, index = graph.param("table", W), graph.input("index", [1], "i64")
        try:
            return cotan.nonzero(cotan.gather(table, index))
        except cotan.Error:
            return table

    model = cotan.Func("careless", build)
    with pytest.raises(cotan.Error, match="out of range"):
        model.run_on(CPU, {"index": [9]})
    assert model.run_on(CPU, {"index": [1]})[0].shape == (4, 2)


def gradients(x, w=W, v=V):
    """Of the sum of `selected`."""
    hidden = np.tanh(x @ w)
    is_taken = hidden[:, :1] > 0
    inner = is_taken * v.sum(1) * (1 - hidden**2)
    return inner @ w.T, x.T @ inner, np.outer((hidden * is_taken).sum(0), np.ones(4))


def test_derivatives_pass_through():
    model = selection()
    reverse, forward = model.grad(["x", "w", "v"]), model.jvp("x")
    for seed, count in enumerate([3, 5, 3, 0]):
        x, direction = rows_with(count, seed), normal(6, 4, seed=9)
        for got, expected in zip(reverse.run_on(CPU, {"x": x}), gradients(x), strict=True):
            assert_near(got, expected)
        tangent = forward.run_on(CPU, {"x": x, "tangent.x": direction})[1]
        assert_near(np.sum(np.asarray(tangent)), np.sum(gradients(x)[0] * direction))


def test_a_transformed_model_can_be_called_on_computed_arguments():
    inner = selection().with_prefix("inner.").grad("x")
    model = cotan.Func("outer", lambda graph: inner.call(graph, {"x": -graph.input("y", [2000, 4])}))
    for count in 700, 5:
        x = rows_with(count, rows=2000)
        assert_near(model.run_on(CPU, {"y": -x})[0], gradients(x)[0])


def test_vmap_refuses_only_a_count_that_it_maps():
    def build(graph):
        return cotan.gather(graph.input("x", [4]), cotan.nonzero(graph.input("mask", [4]))[:, 0])

    model, mask = cotan.Func("masked", build), np.float32([1, 0, 0, 1])
    assert_near(model.vmap("x").run_on(CPU, {"x": W, "mask": mask})[0], W[:, [0, 3]])
    with pytest.raises(cotan.Error, match="vmap maps"):
        model.vmap("mask").run_on(CPU, {"x": mask, "mask": W})
    with pytest.raises(cotan.Error, match="depends on mapped data"):
        cotan.vmap(model.graph({"x": mask, "mask": mask}), "mask", 2)


def test_a_graph_that_is_compiled_alone_checks_its_guards():
    model = selection()
    assert cotan.static_graph(model, {"x": rows_with(3)}) is None
    graph = model.graph({"x": rows_with(3)})
    compiled, other = CPU.compile(graph), rows_with(3, seed=1)
    assert compiled.output_names() == ["output0"]
    assert_near(compiled.run({"x": other})[0], selected(other))
    for out in None, [np.empty((3, 4), np.float32)]:
        with pytest.raises(cotan.Error, match="decides otherwise"):
            compiled.run({"x": rows_with(4)}, out=out)
    with pytest.raises(cotan.Error, match="its shapes or branches depend on its data"):
        cotan.to_onnx(graph)


def test_a_model_can_be_listed_without_data():
    model = selection()
    assert [spec.name for spec in model.inputs()] == ["x"]
    assert [spec.name for spec in model.params()] == ["w", "v"]
    assert model.outputs() == ["output0"]


def test_a_batch_is_not_sharded():
    x = rows_with(4)
    assert_near(selection().run_sharded([CPU, CPU], {"x": x})[0], selected(x))


def trainer_of(model, **options):
    loss = cotan.Loss("sum", terms=lambda graph, outputs: cotan.LossTerms(cotan.sum(outputs[0]), graph.full([], 1)))
    return cotan.Trainer(model, loss, cotan.SGD(lr=0.2, momentum=0), threads=1, **options)


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"device": "cpu", "recompute": True}, {"devices": ["cpu"] * 2}])
def test_training_follows_the_counts_as_the_weights_change(options):
    trainer, x, w, v, counts = trainer_of(selection(), **options), rows_with(9, rows=16), W, V, set()
    for _ in range(5):
        counts.add(len(selected(x, w, v)))
        assert_near(trainer.step({"x": x}).loss(), selected(x, w, v).sum())
        _, by_w, by_v = gradients(x, w, v)
        w, v = w - 0.2 * by_w, v - 0.2 * by_v
    assert len(counts) > 1
    assert_near(trainer.weights()["w"], w)
    assert_near(trainer.evaluate({"x": x}, batch=16).loss, selected(x, w, v).sum())


@pytest.mark.parametrize(("dtype", "options"), [(np.float32, {"lora_rank": 2}), (np.float16, {})])
def test_stages_see_adapters_and_master_weights(dtype, options):
    trainer, batch = trainer_of(selection(dtype=dtype), device="cpu", **options), {"x": rows_with(20, rows=40)}
    trainer.evaluate(batch, batch=40)
    counts = set()
    for _ in range(8):
        (y,) = trainer.model().run_on(CPU, batch)
        counts.add(y.shape[0])
        np.testing.assert_allclose(trainer.step(batch).loss(), np.sum(np.asarray(y)), rtol=1e-3)
    assert len(counts) > 1


def test_stages_and_their_step_draw_the_same_dropout():
    def build(graph):
        kept = cotan.dropout_layer(graph.input("x", [32]) * graph.param("w", np.float32(1)), 0.5, "dropout")
        return 1 / cotan.gather(kept, cotan.nonzero(kept)[:, 0])

    trainer = trainer_of(cotan.Func("survivors", build), device="cpu")
    losses = [trainer.step({"x": np.full(32, 1e3, np.float32)}).loss() for _ in range(4)]
    assert np.isfinite(losses).all() and len(set(losses)) > 1


def test_a_loss_may_count_too():
    def over_labelled(graph, outputs):
        target = graph.input("target", ["rows", 4])
        return cotan.gather(outputs[0] - target, cotan.nonzero(cotan.is_finite(target[:, 0]))[:, 0]) ** 2

    model = cotan.Func("linear", lambda graph: graph.input("x", ["rows", 4]) @ graph.param("w", W))
    trainer = cotan.Trainer(model, cotan.Loss("labelled", over_labelled), cotan.SGD(lr=0), device="cpu")
    for labelled in 1, 3:
        target = np.where(np.arange(4)[:, None] < labelled, np.zeros_like(V), np.nan)
        assert_near(trainer.step({"x": V, "target": target}).loss(), np.mean((V @ W)[:labelled] ** 2))


def test_a_checkpoint_resumes_without_the_data():
    first, second, batch = (
        trainer_of(selection(), device="cpu"),
        trainer_of(selection(), device="cpu"),
        {"x": rows_with(4)},
    )
    first.step(batch)
    second.load_checkpoint(first.save_checkpoint())
    assert second.step(batch).loss() == first.step(batch).loss()


@pytest.mark.parametrize(("policy", "tolerance"), [("f64", 1e-5), ("mixed", 2e-2), ("mixed-bf16", 1e-1)])
def test_stages_follow_the_precision_policy(policy, tolerance):
    x = rows_with(3)
    (y,) = selection().run_on(cotan.Session("cpu", policy=policy), {"x": x})
    np.testing.assert_allclose(y, selected(x), atol=tolerance)


def test_a_loop_may_count_what_lies_outside_it():
    def build(graph):
        mask = graph.input("mask", [4])

        def step(total, row):
            return total + cotan.sum(cotan.gather(row, cotan.nonzero(mask)[:, 0])), None

        return cotan.scan(step, graph.full([], 0), graph.input("x", [4, 4]))[0]

    model = cotan.Func("masked sums", build).value_and_grad("x")
    for mask in np.float32([[1, 0, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]]):
        total, gradient = model.run_on(CPU, {"x": W, "mask": mask})
        assert_near(total, (W * mask).sum())
        assert_near(gradient, np.tile(mask, (4, 1)))
