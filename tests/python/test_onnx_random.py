"""ONNX's random ops: their laws, and where their seed comes from."""

import cotan
import numpy as np
import onnx
import pytest
from onnx_models import Runner, make_model, normal, run_in_onnx_runtime

COUNT = 20000
SEED = "random/seed"
ZEROS = {"x": np.zeros((2, 8), np.float32)}
NOISY = "e = RandomNormalLike(x) y = Add(x, e)"


def load(body, inputs="float[n, 8] x", outputs="y", stored=None):
    return cotan.load_onnx(make_model(body, inputs, outputs, stored=stored).SerializeToString())


def run(model, feeds=ZEROS, seed=None, device="cpu"):
    return np.asarray(model.run_on(device, feeds if seed is None else feeds | {SEED: seed})[0])


def all_differ(arrays):
    return len({array.tobytes() for array in arrays}) == len(arrays)


@pytest.mark.parametrize(("element", "dtype"), [(1, np.float32), (10, np.float16), (11, np.float64)])
def test_normal_and_uniform_have_their_laws(element, dtype):
    shape = f"shape = [{COUNT}], dtype = {element}"
    body = f"a = RandomNormal<{shape}, mean = 3.0, scale = 2.0>() b = RandomUniform<{shape}, low = 4.0, high = 6.0>()"
    a, b = map(np.asarray, load(body, "", "a, b").run_on("cpu", {SEED: 1}))
    assert (a.dtype, b.dtype) == (dtype, dtype)
    a, b = a.astype(float), b.astype(float)
    assert [a.mean(), a.std(), np.mean(a < 1)] == pytest.approx([3, 2, 0.1587], abs=0.04)
    assert [b.mean(), b.var(), np.corrcoef(a, b)[0, 1]] == pytest.approx([5, 1 / 3, 0], abs=0.02)
    assert 4 <= b.min() < b.max() < 6


def test_bernoulli_and_multinomial_have_their_laws():
    chances = np.tile(np.float32([0, 0.2, 0.9, 1]), (COUNT, 1))
    drawn = run(load("y = Bernoulli<dtype = 9>(x)", "float[n, 4] x"), {"x": chances}, 0).mean(0)
    assert drawn[[0, 3]].tolist() == [0, 1]
    assert drawn == pytest.approx(chances[0], abs=0.01)

    logits = np.float32([[-np.inf, np.log(1), np.log(3)], [1e9, 1e9, 0]])
    classes = run(load(f"y = Multinomial<sample_size = {COUNT}>(x)", "float[2, 3] x"), {"x": logits}, 0)
    assert classes.dtype == np.int32
    shares = np.array([np.bincount(row, minlength=3) for row in classes]) / COUNT
    np.testing.assert_allclose(shares, [[0, 0.25, 0.75], [0.5, 0.5, 0]], rtol=0.05)


def test_a_seed_settles_the_noise_on_every_device_and_needs_no_compiling():
    model = load(NOISY)
    first = run(model, seed=7)
    held = cotan.cache_bytes()
    assert all_differ([run(model, seed=seed) for seed in (7, 8, 7 + 2**32, -7)])
    assert cotan.cache_bytes() == held
    for device in cotan.devices():
        if device.available:
            np.testing.assert_allclose(run(load(NOISY), seed=7, device=device.device), first, atol=1e-3)


def test_a_run_without_a_seed_is_fresh():
    model = load(NOISY)
    compiled = cotan.Session("cpu").compile(model.graph(ZEROS))
    assert all_differ([run(model), run(model), run(load(NOISY))] + [np.asarray(compiled.run(ZEROS)[0]) for _ in "ab"])


def test_a_nodes_own_seed_starts_a_series_that_repeats_when_the_model_is_opened_again():
    def series(seed):
        model = load(f"y = RandomUniformLike<seed = {seed}>(x)")
        return [run(model), run(model)]

    np.testing.assert_array_equal(series(1.0), series(1.0))
    assert all_differ(series(1.0) + series(2.0))


def test_nodes_calls_and_mapped_entries_draw_apart():
    twins = load("a = RandomNormalLike<seed = 0.0>(x) b = RandomNormalLike<seed = 0.0>(x)", outputs="a, b")
    assert all_differ([np.asarray(each) for each in twins.run(ZEROS)])
    model = load(NOISY)
    parts = [model, model, model.with_prefix("a."), model.with_prefix("b.")]
    together = cotan.Func("together", lambda g: [part.call(g)[0] for part in parts])
    assert all_differ([np.asarray(each) for each in together.run(ZEROS)])
    stacked = {"x": np.zeros((3, 2, 8), np.float32)}
    assert all_differ(list(run(model.vmap(["x"]), stacked, 1)))
    by_seed = run(model.vmap([SEED]), ZEROS, np.int64([5, 6]))
    np.testing.assert_allclose(by_seed, [run(model, seed=5), run(model, seed=6)], atol=1e-6)


def test_each_step_of_a_loop_draws_afresh():
    body = "step (int64 i, bool go) => (bool on, float[2, 8] e) { on = Identity(go) e = RandomNormalLike(x) }"
    looping = load(f'y = Loop<body = {body}>(count, "")', stored={"count": np.int64(40)})
    assert all_differ(list(run(looping, seed=0)))

    def build(g):
        def step(total, _):
            noise = cotan.random_normal(cotan.noise_key(g, "noise"), [4])
            return total + g.param("w", np.ones(4, np.float32)) * noise, noise

        return list(cotan.scan(step, g.full([4], 0), None, length=40))

    total, noises, slope = map(np.asarray, cotan.Func("walk", build).value_and_grad(["w"]).run({SEED: 0}))
    assert all_differ(list(noises))
    np.testing.assert_allclose([total, slope], [noises.sum(0)] * 2, atol=1e-4)


def test_noise_that_decides_a_shape_is_the_same_in_all_stages():
    body = "coins = Bernoulli(x) places = NonZero(coins) y = Add(coins, x)"
    model, feeds = load(body, "float[64] x", "y, places"), {"x": np.full(64, 0.5, np.float32)}
    for _ in range(4):
        y, places = map(np.asarray, model.run_on("cpu", feeds))
        np.testing.assert_array_equal(places, np.nonzero(y > 1))


def test_sharding_keeps_the_noise_of_a_seed():
    model, feeds = load(NOISY), {"x": np.zeros((4, 8), np.float32)}
    np.testing.assert_array_equal(model.run_sharded(["cpu", "cpu"], feeds | {SEED: 3})[0], run(model, feeds, 3))


def sampling_layer():
    body = "e = RandomNormalLike(x) s = Exp(log_scale) n = Mul(e, s) h = MatMul(x, w) y = Add(h, n)"
    return load(body, stored={"w": normal(8, 8), "log_scale": normal(8)})


def test_gradients_see_the_noise_of_the_forward_pass():
    model = sampling_layer()
    y, slope = model.value_and_grad(["log_scale"]).run(ZEROS)
    np.testing.assert_allclose(slope, np.sum(y, 0), rtol=1e-5)
    np.testing.assert_allclose(model.grad(["log_scale"]).run(ZEROS | {SEED: 2})[0], run(model, seed=2).sum(0), 1e-5)


def test_a_trainer_draws_at_each_step_and_resumes_exactly(tmp_path):
    model, batch = sampling_layer(), ZEROS | {"target": ZEROS["x"]}
    assert all(param.trainable for param in model.params())

    def trainer():
        return cotan.Trainer(model, cotan.mse_loss("target"), cotan.SGD(lr=0), device="cpu", seed=4)

    first, second = trainer(), trainer()
    losses = [first.step(batch).loss()]
    first.save_checkpoint(tmp_path / "run")
    losses.append(first.step(batch).loss())
    second.load_checkpoint(tmp_path / "run")
    assert losses[0] != losses[1] == second.step(batch).loss()
    assert first.evaluate(batch).loss == second.evaluate(batch).loss


def test_what_only_meets_noise_is_a_weight():
    model = load("z = RandomNormal<shape = [1, 8]>() y = MatMul(z, w)", "", stored={"w": normal(8, 8)})
    assert [param.trainable for param in model.params()] == [True]


@pytest.mark.parametrize("change", [lambda m: m, lambda m: m.with_outputs(["e"]), lambda m: m.grad(["log_scale"])])
def test_a_saved_model_draws_its_own_noise(change):
    saved = onnx.load_from_string(cotan.to_onnx(change(sampling_layer())))
    assert SEED not in [info.name for info in saved.graph.input]
    feeds = {info.name: ZEROS["x"] + 1 for info in saved.graph.input}
    assert all(np.isfinite(y).all() and y.any() for y in run_in_onnx_runtime(saved, feeds).values())
    again = cotan.load_onnx(saved.SerializeToString())
    assert all_differ([run(again, feeds, 0), run(again, feeds, 1)])


@pytest.fixture
def runner(cotan, tmp_path):
    return Runner(cotan, tmp_path)


def test_the_command_takes_a_seed(runner):
    model = make_model(NOISY, "float[n, 8] x")
    seeded, *fresh = (
        runner.call("run", model, ZEROS, "--device", "cpu", *flags)["y"] for flags in (["--seed", 7], [], [])
    )
    np.testing.assert_array_equal(seeded, run(load(NOISY), seed=7))
    assert all_differ([seeded, *fresh])
    runner.cotan("check", runner.save(model), "--device", "cpu")


def test_bench_trains_a_model_that_draws_noise(cotan, tmp_path):
    body, path = "h = MatMul(x, w) noise = RandomNormalLike(h) y = Add(h, noise)", tmp_path / "model.onnx"
    path.write_bytes(make_model(body, "float[2, 4] x", stored={"w": normal(4, 3)}).SerializeToString())
    assert "median" in cotan("bench", path, "--train", "--seconds", "0.01", "--device", "cpu").stdout
