"""Loops and branches give what the same steps give when they are written out, under every transform and in training."""

import collections
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import cotan
import numpy as np
import pytest

DEVICE = os.environ.get("COTAN_TEST_DEVICE") or "cpu"
SESSION = cotan.Session(DEVICE, threads=1)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("f")


def run(graph, feeds=None, session=SESSION):
    cotan.verify(graph)
    return [np.asarray(output.to("cpu")) for output in session.compile(graph).run(feeds)]


def build(function, **inputs):
    g = cotan.Graph()
    outputs = function(**{name: g.input(name, np.shape(x), np.asarray(x).dtype) for name, x in inputs.items()})
    g.set_outputs(outputs if isinstance(outputs, (list, tuple)) else [outputs])
    return g


def compute(function, **inputs):
    return run(build(function, **inputs), inputs)


def assert_close(got, expected, tolerance=1e-4):
    for a, b in zip(got, expected, strict=True):
        assert np.isfinite(a).all()
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def kernels(graph):
    return [step.kernel for step in SESSION.compile(graph).plan().steps]


def unrolled(step, carry, xs, reverse=False, checkpoint_every=0):
    places = range(xs.shape[0])
    ys = {}
    for place in reversed(places) if reverse else places:
        carry, ys[place] = step(carry, xs[place])
    return carry, None if ys[0] is None else cotan.stack([ys[place] for place in places])


def lstm(scan, xs, w, **options):
    def step(carry, x):
        h, c = carry
        i, f, o, new = cotan.split(cotan.concat([x, h], 1) @ w, [8] * 4, 1)
        c = cotan.sigmoid(f) * c + cotan.sigmoid(i) * cotan.tanh(new)
        h = cotan.sigmoid(o) * cotan.tanh(c)
        return (h, c), h

    start = xs.graph.full([xs.shape[1], 8], 0)
    (_, c), ys = scan(step, (start, start), xs, **options)
    return cotan.sum(ys * ys) + cotan.sum(c)


def nested(scan, xs, w):
    def outer(carry, x):
        inner, ys = scan(lambda c, row: (cotan.sin(c * row[0] + carry), c * w[0, :3]), carry, x, reverse=True)
        return inner + cotan.layer_norm(cotan.sum(ys, 0), None, None), cotan.softmax(inner)

    last, ys = scan(outer, w[1, :3], xs)
    return cotan.sum(last * last) + cotan.sum(ys * ys)


def projected(scan, xs, w):
    last, ys = scan(lambda h, x: (cotan.tanh(x @ w[:5, :8] + h @ w[5:, :8]), x[0] @ w[:5]), xs[0] @ w[:5, 8:16], xs)
    return cotan.sum(last * last) + cotan.sum(cotan.sin(ys))


def swapped(scan, xs, w):
    def step(carry, x):
        a, b, same, unread = carry
        return (b, a * same + cotan.sum(x), same, cotan.log(unread - 9)), None

    (a, b, *_), _ = scan(step, (w[0], w[1], w[2], w[3]), xs)
    return cotan.sum(a * cotan.cos(b))


def embedded(scan, xs, w):
    tokens = cotan.cast(cotan.abs(xs[:, :, 0]) * 3, "i32")
    last, _ = scan(lambda h, ids: (cotan.tanh(h + cotan.gather(w, ids)), None), xs[0] @ w[:5], tokens)
    return cotan.sum(last * last)


def with_own_gradient(scan, xs, w):
    def step(carry, x):
        y = cotan.custom_gradient(carry * x, [carry, x], lambda operands, y, dy: [dy * 0.5, dy * operands[0]])
        return cotan.tanh(y) + cotan.stop_gradient(carry), None

    return cotan.sum(scan(step, w[:3, :5], xs)[0])


MODELS = {
    "lstm": lstm,
    "reversed": lambda *given: lstm(*given, reverse=True),
    "checkpoints": lambda *given: lstm(*given, checkpoint_every=3),
    "reversed_checkpoints": lambda *given: lstm(*given, reverse=True, checkpoint_every=2),
    "nested": nested,
    "projected": projected,
    "swapped": swapped,
    "embedded": embedded,
    "own_gradient": with_own_gradient,
}
DATA = {"xs": normal(7, 3, 5), "w": normal(13, 32) / 3}
TRANSFORMS = {
    "gradient": (lambda g: cotan.grad_with_loss(g, ["xs", "w"]), DATA),
    "jvp": (lambda g: cotan.jvp(g, ["w"]), DATA | {"tangent.w": normal(13, 32, seed=1)}),
    "hvp": (lambda g: cotan.hvp(g, ["w"]), DATA | {"tangent.w": normal(13, 32, seed=1)}),
    "twice": (lambda g: cotan.grad_with_loss(cotan.grad_with_loss(g, ["w"]), ["xs"], output="grad.w"), DATA),
    "per_sample": (
        lambda g: cotan.vmap(cotan.grad_with_loss(g, ["w"]), ["xs"], 2),
        DATA | {"xs": normal(2, 7, 3, 5)},
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("model", MODELS)
def test_a_scan_is_its_steps_written_out(model, transform):
    apply, feeds = TRANSFORMS[transform]
    looped, flat = (apply(build(lambda xs, w, s=s: MODELS[model](s, xs, w), **DATA)) for s in (cotan.scan, unrolled))
    assert_close(run(looped, feeds), run(flat, feeds, cotan.Session("reference")), 1e-3)


@pytest.mark.parametrize("policy", ["f64", "auto_mixed_bf16", "auto_mixed"])
def test_policies_reach_into_bodies(policy):
    graph = cotan.grad_with_loss(build(lambda xs, w: lstm(cotan.scan, xs, w), **DATA), ["w"])
    session = SESSION.with_policy(policy.replace("_", ""))
    if not cotan.supports_graph(DEVICE, graph, session.policy):
        pytest.skip("the device has no f64")
    exact = run(graph, DATA, cotan.Session("reference", policy="f64"))
    assert_close(run(graph, DATA, session), exact, 1e-11 if policy == "f64" else 0.1)


def test_carries_xs_and_ys_may_be_nested_or_absent():
    Pair = collections.namedtuple("Pair", "low high")

    def function(xs):
        def step(carry, x):
            return {"sum": carry["sum"] + x.low * x.high, "none": None}, [x.low, (carry["sum"],)]

        last, (lows, (sums,)) = cotan.scan(step, {"sum": xs[0] * 0, "none": None}, Pair(xs, xs + 1))
        doubled, nothing = cotan.scan(lambda c, x: (c * 2, x), xs[1], length=10)
        _, squares = cotan.scan(lambda c, x: (c, x * x), None, xs)
        assert (last["none"], nothing) == (None, None)
        return last["sum"], lows, sums, doubled, squares

    expected = [20, [0, 1, 2, 3], [0, 0, 2, 8], 1024, [0, 1, 4, 9]]
    assert [x.tolist() for x in compute(function, xs=np.arange(4, dtype="i"))] == expected


@pytest.mark.parametrize("length", [0, 1, 2])
def test_short_and_empty_scans(length):
    last, ys = compute(
        lambda c, xs: cotan.scan(lambda c, x: (c + x, c > 1), c, xs), c=np.ones(3, "f"), xs=np.ones((length, 3), "f")
    )
    assert last.tolist() == [1 + length] * 3
    assert ys.tolist() == [[False] * 3, [True] * 3][:length]
    assert ys.shape == (length, 3)


def collatz(n, **options):
    def step(carry):
        n, steps = carry
        return cotan.cond(cotan.equal(n & 1, 0), lambda n: n >> 1, lambda n: 3 * n + 1, n), steps + 1

    return cotan.while_loop(lambda carry: carry[0] > 1, step, (n, n * 0), **options)[1]


def test_a_while_loop_runs_as_long_as_its_data_says():
    assert [compute(collatz, n=np.int32(n))[0] for n in (1, 6, 27)] == [0, 8, 111]
    assert compute(lambda n: collatz(n, max_steps=20), n=np.int32(27)) == [20]
    mapped = cotan.vmap(build(collatz, n=np.int32(0)), ["n"], 3)
    assert run(mapped, {"n": np.array([6, 1, 27], "i")})[0].tolist() == [8, 0, 111]


def square_root(a, **options):
    return cotan.while_loop(lambda x: cotan.abs(x * x - a) > 1e-5 * a, lambda x: (x + a / x) / 2, a, **options)


@pytest.mark.parametrize("options", [{"max_steps": 12}, {"max_steps": 11, "checkpoint_every": 3}, {"max_steps": 2000}])
def test_a_bounded_while_loop_has_a_gradient(options):
    graph = build(lambda a: square_root(a, **options), a=np.float32(0))
    assert_close(run(cotan.grad_with_loss(graph, ["a"]), {"a": np.float32(16)}), [4, 1 / 8])
    a = np.array([4, 100], "f")
    assert_close(run(cotan.grad_with_loss(cotan.vmap(graph, ["a"], 2), ["a"]), {"a": a}), [a**0.5, 0.5 / a**0.5])


def test_without_a_bound_only_forward_mode_works():
    graph = build(square_root, a=np.float32(0))
    assert_close(run(cotan.jvp(graph, ["a"]), {"a": np.float32(16), "tangent.a": np.float32(1)}), [4, 1 / 8])
    with pytest.raises(cotan.Error, match="while_loop: its gradient needs a bound.*max_steps"):
        cotan.grad_with_loss(graph, ["a"])


def test_a_branch_that_is_not_taken_gives_no_nan_and_no_error():
    def function(x, i, table):
        logarithm = cotan.cond(x > 0, lambda: cotan.log(x) * cotan.sqrt(x) * table[0], lambda: 3 * x)
        return logarithm + cotan.cond(i < 3, lambda: cotan.gather(table, i), lambda: x * 0)

    feeds = {"x": np.array([-1, 1, 0], "f"), "i": np.array([7, 2, 3], "i"), "table": np.array([2, 3, 5], "f")}
    one = feeds | {"x": feeds["x"][0], "i": feeds["i"][0]}
    graph = build(function, **one)
    assert_close(run(cotan.grad_with_loss(graph, ["x", "table"]), one), [-3, 3, [0, 0, 0]])
    mapped = cotan.grad_with_loss(cotan.vmap(graph, ["x", "i"], 3), ["x", "table"])
    assert_close(run(mapped, feeds), [[-3, 5, 0], [3, 2, 3], [0, 0, 1]])


def test_a_bad_index_counts_only_if_its_step_is_taken():
    g = cotan.Graph()
    table, index = g.param("table", np.ones(3, "f")), g.param("index", np.array([5], "i"))
    count = g.param("count", np.zeros(1, "f"))
    x = g.input("x", [1])
    looped = cotan.while_loop(lambda c: c < 0, lambda c: c + cotan.gather(table, index), x)
    folded = cotan.cond(x > 9, lambda: cotan.gather(g.constant(np.ones(3, "f")), g.full([1], 4, "i32")), lambda: x)
    g.set_outputs([looped + folded])
    g.update(count, count + 1)
    compiled = SESSION.compile(g)
    assert np.asarray(compiled.run({"x": [2.0]})[0].to("cpu")) == 4
    for x, index in ((-1.0, 5), (10.0, 4)):
        with pytest.raises(cotan.Error, match=f"index {index} is out of range"):
            compiled.run({"x": [x]})[0].to("cpu")
    assert np.asarray(compiled.param("count")) == 1


def test_an_update_in_a_body_is_made_at_each_step():
    g = cotan.Graph()
    total, odd = g.param("total", np.float32(1)), g.param("odd", np.float32(0))

    def step(carry, x):
        g.update(total, total * 2 + x)
        cotan.cond(cotan.fmod(x, 2) > 0, lambda: g.update(odd, odd + x), lambda: None)
        return carry + total, None

    g.set_outputs([cotan.scan(step, g.full([], 0), g.input("xs", [3]))[0]])
    compiled = SESSION.compile(g)
    assert np.asarray(compiled.run({"xs": [1.0, 2.0, 3.0]})[0].to("cpu")) == 3
    assert [np.asarray(compiled.param(name)) for name in ("total", "odd")] == [19, 4]


def test_each_step_draws_its_own_numbers():
    g = cotan.Graph()

    def row(carry, _):
        draw = lambda c, _: (c, cotan.random_uniform(cotan.random_key(g, "noise"), []))  # noqa: E731
        return cotan.scan(draw, carry, length=4)

    g.set_outputs([cotan.scan(row, g.full([], 0), length=5)[1]])
    assert len(set(run(g)[0].ravel())) == 20


def test_mistakes_are_named():
    g = cotan.Graph()
    x, leaked = g.input("x", [3]), []
    for words, call in {
        r"carry 0 starts as f32\[3\], but a step makes it f32\[\]": lambda: cotan.scan(
            lambda c, _: (c[0], None), x, length=2
        ),
        "needs xs or a length": lambda: cotan.scan(lambda c, _: (c, None), x),
        r"there are 2 steps, but xs is f32\[3\]": lambda: cotan.scan(lambda c, _: (c, None), x, x, 2),
        "must be a bool of one element": lambda: cotan.while_loop(lambda c: c > 0, lambda c: c, x),
        r"one branch gives f32\[3\], and the other f32\[\]": lambda: cotan.cond(x[0] > 0, lambda: x, lambda: x[0]),
        "may differ from step to step": lambda: cotan.scan(lambda c, _: (c, cotan.known_value(c)), x, length=2),
        r"the pair \(carry, y\)": lambda: cotan.scan(lambda c, _: c, x, length=2),
        "must be nested as": lambda: cotan.scan(lambda c, _: ((c, c), None), x, length=2),
    }.items():
        with pytest.raises((cotan.Error, TypeError), match=words):
            call()
    cotan.scan(lambda c, _: (c, leaked.append(c + 1)), x, length=2)
    g.set_outputs(leaked)
    for device in ("reference", DEVICE):
        with pytest.raises(cotan.Error, match="inside a loop's body is used outside"):
            cotan.Session(device).compile(g)


def recurrent_graph(length, width=64):
    g = cotan.Graph()

    def step(h, x):
        w = g.param("w", normal(width, width) / width)
        return cotan.tanh(h @ cotan.transpose(w * 2) + x), cotan.exp(h)

    g.set_outputs([cotan.sum(cotan.scan(step, g.full([4, width], 0), g.input("xs", [length, 4, width]))[0])])
    return g


def test_the_program_is_the_same_at_any_length_and_holds_no_needless_work():
    short, long = (kernels(recurrent_graph(length)) for length in (5, 50000))
    assert [name.replace("50000", "5") for name in long] == short
    assert not any("exp" in name or "mul" in name.replace("matmul", "") for name in short)
    assert SESSION.compile(recurrent_graph(5)).plan().hoisted_bytes >= 64 * 64 * 4
    assert cotan.count_flops(recurrent_graph(5)) == 5 * 2 * 4 * 64 * 64
    assert "tanh" in str(recurrent_graph(5))
    assert "subgraph cluster" in cotan.to_dot(recurrent_graph(5))


def test_a_weights_gradient_is_one_product_after_the_loop():
    steps = SESSION.compile(cotan.grad_with_loss(recurrent_graph(50), ["w"])).profile({"xs": normal(50, 4, 64)}).steps
    assert all(step.seconds >= 0 for step in steps) and sum(step.seconds for step in steps) > 0
    in_loops = [result.shape for step in steps if step.kernel.startswith("scan[50]") for result in step.results]
    assert (4, 64) in in_loops and (64, 64) not in in_loops


def test_few_rows_of_xs_are_projected_before_the_loop():
    names = kernels(
        build(lambda xs, w: cotan.scan(lambda h, x: (cotan.sin(h + x @ w[:5, :5]), None), xs[0], xs)[0], **DATA)
    )
    assert [name.startswith("scan") for name in names if "matmul" in name] == [False]


def test_a_long_loop_is_not_evaluated_by_the_builder():
    g = cotan.Graph()
    count = lambda length: cotan.scan(lambda c, _: (c + 1, None), g.full([], 0, "i64"), length=length)[0]  # noqa: E731
    assert np.asarray(cotan.known_value(count(5))) == 5
    for value in count(10**9), cotan.while_loop(lambda c: c > 0, lambda c: c, g.full([], 1)):
        with pytest.raises(cotan.Error, match="takes more than the limit"):
            cotan.known_value(value)


def test_threads_may_run_one_loop_at_once():
    compiled = SESSION.compile(build(collatz, n=np.int32(0)))
    with ThreadPoolExecutor(3) as pool:
        counts = pool.map(lambda n: int(np.asarray(compiled.run({"n": np.int32(n)})[0].to("cpu"))), [6, 27, 7] * 4)
    assert list(counts) == [8, 111, 16] * 4


def test_core_ml_unrolls_what_has_a_bound(tmp_path):
    cotan.save_coreml(build(lambda a: square_root(a, max_steps=5), a=np.ones(1, "f")), tmp_path / "root.mlpackage")
    refused = cotan.first_unsupported_op("ane", build(square_root, a=np.ones(1, "f")))
    assert "the device has no loops" in refused.reason


def test_a_refusal_names_the_loop_and_what_is_in_it():
    def step(c, _):
        return cotan.cast(cotan.sin(cotan.cast(c, "f64")), "f32"), None

    refused = cotan.first_unsupported_op("gpu", build(lambda x: cotan.scan(step, x, length=3)[0], x=np.ones(1, "f")))
    assert refused.kind == cotan.OpKind.Scan
    assert refused.reason == "cast in its body: WebGPU has no f64, so use cpu or cuda"


def classifier(scan, normalizes=False, dropout=0.0, quantized=False):
    def builder(g):
        def step(h, x):
            if quantized:
                mixed = cotan.quantized_matmul(h, g.param("mix", cotan.quantize(normal(32, 32) / 6, "q8_0")), "q8_0")
            else:
                mixed = h @ cotan.transpose(g.param("mix", normal(32, 32) / 6))
            h = mixed + x @ g.param("read", normal(5, 32) / 2)
            h = cotan.batch_norm_layer(h, "norm") if normalizes else h
            return cotan.dropout_layer(cotan.tanh(h), dropout, "drop"), None

        x = g.input("x", ["batch", "length", 5])
        h, _ = scan(step, g.full([x.shape[0], 32], 0), cotan.transpose(x, [1, 0, 2]))
        return h @ g.param("head", normal(32, 3) / 6)

    return cotan.Func("classifier", builder)


BATCH = {"x": normal(6, 18, 5), "labels": np.arange(6) % 3}


def trainer_of(model, **options):
    options = {"device": "auto" if "devices" in options else DEVICE, "threads": 1} | options
    return cotan.Trainer(model, cotan.cross_entropy_loss("labels"), cotan.SGD(0.1), **options)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {}),
        ({}, {"recompute": True}),
        ({}, {"lora_rank": 2}),
        ({"quantized": True}, {"lora_rank": 2}),
        ({"normalizes": True}, {}),
        ({}, {"devices": [DEVICE, DEVICE], "shares": [1, 1], "threads": 2}),
    ],
)
def test_a_trainer_learns_the_same_from_a_scan(model, options):
    looped, flat = (trainer_of(classifier(scan, **model), **options) for scan in (cotan.scan, unrolled))
    losses = [[trainer.step(BATCH).loss() for _ in range(3)] for trainer in (looped, flat)]
    assert_close([losses[0]], [losses[1]], 1e-3)
    assert losses[0][2] < losses[0][0]
    assert [param.name for param in looped.trained()] == [param.name for param in flat.trained()]
    weights = flat.weights()
    for name, value in looped.weights().items():
        if np.asarray(value).dtype == np.float32:
            assert_close([np.asarray(value)], [np.asarray(weights[name])], 1e-3)
    if "devices" in options:
        assert any("all_reduce" in step.kernel for step in looped.prepare(BATCH).steps)
        assert (18, 3, 5) in [x.shape for step in looped.prepare(BATCH).steps for x in step.results]


def test_a_weight_behind_a_y_that_the_loss_ignores_is_not_trained():
    def builder(g):
        used, spare = (g.param(name, normal(5, 5, seed=len(name))) for name in ("used", "spare"))
        xs = cotan.transpose(g.input("x", ["batch", "length", 5]), [1, 0, 2])
        return list(cotan.scan(lambda h, x: (cotan.tanh(h + x) @ used, h @ spare), xs[0], xs))

    trainer = trainer_of(cotan.Func("two_outputs", builder))
    trainer.step(BATCH)
    assert [param.name for param in trainer.trained()] == ["used"]


def test_recomputing_keeps_few_steps_and_the_same_dropout():
    long = BATCH | {"x": normal(6, 400, 5)}
    plain, frugal = (trainer_of(classifier(cotan.scan, dropout=0.3), recompute=flag) for flag in (False, True))
    assert frugal.prepare(long).arena_bytes < plain.prepare(long).arena_bytes / 3
    assert_close([[frugal.step(BATCH).loss() for _ in range(3)]], [[plain.step(BATCH).loss() for _ in range(3)]])


def test_a_checkpoint_knows_what_a_body_computes():
    trainer = trainer_of(classifier(cotan.scan, dropout=0.3))
    trainer.step(BATCH)
    saved = trainer.save_checkpoint()
    again = trainer_of(classifier(cotan.scan, dropout=0.3))
    again.load_checkpoint(saved)
    assert again.step(BATCH).loss() == trainer.step(BATCH).loss()
    with pytest.raises(cotan.Error, match="the model differs"):
        other = trainer_of(classifier(cotan.scan, dropout=0.4))
        other.load_checkpoint(saved)
        other.step(BATCH)


def test_a_condition_draws_anew_for_each_test():
    def tosses(g):
        def goes_on(_):
            return cotan.random_uniform(cotan.noise_key(g, "coin"), []) < 0.75

        return cotan.while_loop(goes_on, lambda count: count + g.input("one", []), g.full([], 0), max_steps=100)

    model = cotan.Func("tosses", tosses).value_and_grad("one")
    counts, slopes = np.transpose(
        [[y.item() for y in model.run_on(SESSION, {"one": np.float32(1), "random/seed": seed})] for seed in range(200)]
    )
    assert 2.3 < counts.mean() < 3.7  # geometric, with a mean of 3 and a standard error of 0.25
    np.testing.assert_array_equal(slopes, counts)


def endless(g):
    """Ends only for an input that is all zeros."""
    x = g.input("x", ["batch", 1])
    return x * g.param("w", np.ones(1, "f")) + cotan.while_loop(lambda c: cotan.sum(c * c) > 0, lambda c: -c, x)


def soon(action):
    timer = threading.Timer(0.05, action)
    timer.start()
    return timer


def test_a_stop_ends_an_endless_loop_and_leaves_parameters_alone():
    g = cotan.Graph()
    count, x = g.param("count", np.float32(0)), g.input("x", [])
    g.update(count, count + 1)
    g.set_outputs([cotan.while_loop(lambda c: c * c > 0, lambda c: -c, x)])
    for device in ("reference", DEVICE):
        compiled, stop = cotan.Session(device).compile(g), threading.Event()
        soon(stop.set)
        with pytest.raises(cotan.Error) as raised, cotan.StopScope(stop):
            compiled.run({"x": np.float32(1)})
        assert raised.value.kind == cotan.ErrorKind.Stopped
        compiled.run({"x": np.float32(0)})
        assert np.asarray(compiled.param("count")) == 1


def test_ctrl_c_ends_an_endless_loop(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts without it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model, feeds = cotan.Func("endless", endless), {"x": np.array([[0], [1]], "f")}
    trainer = cotan.Trainer(model, cotan.mse_loss("y"), cotan.SGD(0.1), device=DEVICE)
    for call in (
        lambda: model.run_on(SESSION, feeds),
        lambda: model.run_sharded([SESSION] * 2, feeds),
        lambda: trainer.evaluate(feeds | {"y": feeds["x"]}),
    ):
        with pytest.raises(KeyboardInterrupt):
            soon(lambda: os.kill(os.getpid(), signal.SIGINT))
            call()


def test_a_signal_handler_waits_for_the_step_and_so_may_use_its_trainer(request):
    def slow(g):
        x = g.input("x", ["rows", 1])
        return x * g.param("w", np.ones(1, "f")) + cotan.while_loop(lambda c: cotan.sum(c) > 0, lambda c: c - 1, x)

    trainer = cotan.Trainer(cotan.Func("slow", slow), cotan.mse_loss("y"), cotan.SGD(0), device="cpu", threads=1)
    data, seen = {"x": np.full((1, 1), 5e5, "f"), "y": np.ones((1, 1), "f")}, []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(trainer.weights()))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    for call in (trainer.step, trainer.fit):
        trainer.step(data | {"x": data["y"]})
        timer = soon(lambda: os.kill(os.getpid(), signal.SIGUSR1))
        call(data)
        timer.join()
    assert len(seen) == 2


def test_the_stop_of_fit_reaches_an_endless_loop():
    trainer = cotan.Trainer(cotan.Func("endless", endless), cotan.mse_loss("y"), cotan.SGD(0.1), device=DEVICE)
    data, stop = {"x": np.array([[0], [1]], "f"), "y": np.ones((2, 1), "f")}, threading.Event()
    assert not trainer.fit(data, batch=1, shuffle=False, stop=stop, on_step=lambda _: soon(stop.set))
    assert trainer.steps == 1


def test_a_stop_reaches_a_worker_that_waits_for_an_endless_one():
    model = cotan.Func("endless", endless)
    trainer = cotan.Trainer(model, cotan.mse_loss("y"), cotan.SGD(0.1), devices=["cpu"] * 2, threads=1)
    ending = {"x": np.zeros((2, 1), "f"), "y": np.ones((2, 1), "f")}
    trainer.step(ending)
    before, stop = trainer.save_checkpoint(), threading.Event()
    soon(stop.set)
    with pytest.raises(cotan.Error, match="stopped"), cotan.StopScope(stop):
        trainer.step(ending | {"x": np.array([[0], [1]], "f")})
    assert trainer.save_checkpoint() == before
    trainer.step(ending)
    assert trainer.steps == 2


def test_a_stop_that_comes_while_workers_update_lets_the_step_finish():
    def in_a_loop(step):
        return cotan.scan(lambda w, _: (w - step.lr * step.gradient, None), step.param, length=10)[0]

    model = cotan.Func("linear", lambda g: g.input("x", ["rows", 1]) * g.param("w", np.zeros(1, "f")))
    optimizer, batch = cotan.Optimizer("loop", 0.01, in_a_loop), dict.fromkeys("xy", np.ones((2, 1), "f"))
    trainer = cotan.Trainer(model, cotan.mse_loss("y"), optimizer, devices=["cpu"] * 2, threads=1)
    trainer.step(batch)
    with cotan.StopScope(lambda: True):
        trainer.step(batch)
    assert trainer.steps == 2
    np.testing.assert_allclose(trainer.weights()["w"], [1 - 0.8**2], rtol=1e-5)


def test_a_number_as_a_carry_is_told_how_to_become_a_value():
    def count_from(start):
        return cotan.Func("count", lambda g: cotan.while_loop(lambda i: i < 3, lambda i: i + 1, start(g)))

    with pytest.raises(TypeError, match=r"graph\.constant"):
        count_from(lambda g: 0).run_on(SESSION, {})
    assert np.asarray(count_from(lambda g: g.full([], 0, "i64")).run_on(SESSION, {})[0].to("cpu")) == 3
