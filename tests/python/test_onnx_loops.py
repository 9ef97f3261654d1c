"""ONNX's If, Loop and Scan as cotan's own loops and back, held to ONNX Runtime."""

import cotan
import numpy as np
import onnx
import pytest
from onnx_models import assert_close, make_model, normal, run_in_cotan, run_in_onnx_runtime

STORED = {
    "w": normal(4, 4) * 0.4,
    "one": np.float32(1),
    "step": np.int64(1),
    "forty": np.int64(40),
    "ever": np.int64(2**63 - 1),
    "yes": np.bool_(True),
}


def loop(limit, condition, collects=False, start="yes"):
    """Each step shrinks `h`, and moves it by the weights."""
    return f"""{"y, all" if collects else "y"} = Loop({limit}, {start}, x) <body = step
        (int64 i, bool again, float[n, 4] h) => (bool more, float[n, 4] next{", float[n, 4] each" * collects}) {{
            product = MatMul(h, w) bent = Tanh(product) mixed = Add(h, bent)
            half = Constant<value_float = 0.6>() next = Mul(mixed, half) each = Neg(next)
            size = ReduceL2<keepdims = 0>(next) following = Add(i, step) {condition} }}>"""


ALWAYS, COUNTED, LARGE = "more = Identity(again)", "more = Less(following, forty)", "more = Greater(size, floor)"
SCAN = """y, all = Scan(start, x) <num_scan_inputs = 1, {} body = step (float[4] h, float[4] row)
    => (float[4] next, float[4] each) {{ product = MatMul(h, w) sum = Add(product, row) next = Tanh(sum)
    each = Neg(next) }}>"""
IF = """total = ReduceSum<keepdims = 0>(x) positive = Greater(total, one)
    y = If(positive) <then_branch = a () => (float[n, 4] p) {{ p = MatMul(x, w) }},
                      else_branch = b () => (float[m, 4] q) {{ {} }}>"""
# The body, and the op that it must become.
ROLLED = {
    "for": (loop("forty", ALWAYS, collects=True), "scan"),
    "for without a condition": (loop("forty", ALWAYS, start='""'), "scan"),
    "while that counts": (loop("ever", COUNTED, collects=True), "scan"),
    "while": (loop('""', LARGE), "while_loop"),
    "while with a bound": (loop("forty", LARGE), "while_loop"),
    "while with a bound that collects": (loop("forty", LARGE, collects=True), "cond"),
    "while that collects": (loop("ever", LARGE, collects=True), "while_loop"),
    "for with a computed count": (
        "norm = ReduceL2<keepdims = 0>(x) count = Cast<to = 7>(norm)" + loop("count", ALWAYS, collects=True),
        "scan",
    ),
    "scan": ("start = ReduceSum<keepdims = 0>(w, axes)" + SCAN.format(""), "scan"),
    "scan backwards": (
        "start = ReduceSum<keepdims = 0>(w, axes)"
        + SCAN.format("scan_input_directions = [1], scan_output_directions = [1], scan_output_axes = [-1],"),
        "scan",
    ),
    "if": (IF.format("q = Sin(x)"), "cond"),
}
UNROLLED = {
    "branches of two shapes": IF.format("q = Concat<axis = 0>(x, x)"),
    "a carry that grows": """y = Loop(forty, yes, x) <body = step (int64 i, bool again, float[n, 4] h)
        => (bool more, float[m, 4] next) { last = MatMul(x, w) next = Concat<axis = 0>(h, last)
        size = ReduceL2<keepdims = 0>(next) far = Constant<value_float = 40.0>() more = Less(size, far) }>""",
}
BODIES = {name: body for name, (body, _) in ROLLED.items()} | UNROLLED


def model_of(body):
    stored = STORED | {"floor": np.float32(9), "axes": np.int64([0])}
    return make_model(body, "float[n, 4] x", "y, all" if "y, all" in body else "y", stored=stored)


def inputs():
    """Their loops take different counts of steps, and they take both branches."""
    return [{"x": normal(rows, 4) * scale + shift} for rows, scale, shift in [(9, 3, 1), (9, 30, -9), (12, 2, -1)]]


def named(func, results):
    return dict(zip(func.outputs(), map(np.asarray, results), strict=True))


@pytest.mark.parametrize("name", BODIES)
def test_one_func_follows_onnx_runtime_through_calls_that_take_other_ways(name):
    model = model_of(BODIES[name])
    func = cotan.load_onnx(model.SerializeToString())
    for feeds in inputs() * 2:
        assert_close(named(func, func.run_on("cpu", feeds)), run_in_onnx_runtime(model, feeds))


@pytest.mark.parametrize("name", ROLLED)
def test_the_body_is_built_once(name):
    body, kind = ROLLED[name]
    text = str(cotan.load_onnx(model_of(body).SerializeToString()).graph(inputs()[0]))
    assert f"= {kind} " in text
    assert len(text.splitlines()) < 300


@pytest.mark.parametrize("name", BODIES)
def test_gradients_pass_through(name):
    func = cotan.load_onnx(model_of(BODIES[name]).SerializeToString())
    session, direction = cotan.Session("cpu", policy="f64"), normal(4, 4, seed=1).astype(np.float64)
    for feeds in inputs():
        gradient = np.asarray(func.grad(["w"]).run_on(session, feeds)[0])
        above, below = (
            np.asarray(func.with_param("w", STORED["w"] + step * direction).run_on(session, feeds)[0]).sum()
            for step in (1e-7, -1e-7)
        )
        np.testing.assert_allclose((gradient * direction).sum(), (above - below) / 2e-7, 1e-4, 1e-5)


def test_a_computed_condition_needs_no_new_program():
    func = cotan.load_onnx(model_of(BODIES["while"]).SerializeToString())
    sizes = set()
    for scale in (3, 30, 300, 3000):
        func.run_on("cpu", {"x": normal(9, 4) * scale})
        sizes.add(cotan.cache_bytes())
    assert len(sizes) == 1


def test_a_million_steps():
    body = """y = Loop(count, "", x) <body = step (int64 i, bool again, int64 h) => (bool more, int64 next)
              { more = Identity(again) next = Add(h, i) }>"""
    feeds = {"count": np.array(10**6), "x": np.array(0)}
    assert run_in_cotan(make_model(body, feeds), feeds)["y"] == 10**6 * (10**6 - 1) // 2


def test_a_carry_that_starts_as_a_number_is_rolled_from_the_next_step():
    body = """y = Loop(count, "", one) <body = step (int64 i, bool again, h) => (bool more, next)
              { more = Identity(again) next = Add(h, x) }>"""
    feeds = {"count": np.array(10**5), "x": np.float32([1, 2])}
    got = run_in_cotan(make_model(body, feeds, stored=STORED), feeds)["y"]
    np.testing.assert_array_equal(got, [1 + 10**5, 1 + 2 * 10**5])


def test_a_branch_that_is_not_taken_cannot_fail():
    body = """total = ReduceSum<keepdims = 0>(x) place = Cast<to = 7>(total) inside = Less(place, four)
        y = If(inside) <then_branch = a () => (p) { p = Gather(w, place) }, else_branch = b () => (q) { q = Neg(x) }>"""
    model = make_model(body, "float[4] x", stored=STORED | {"four": np.int64(4)})
    for x in (np.float32([1, 1, 0, 0]), np.float32([9, 9, 9, 9])):
        assert_close(run_in_cotan(model, {"x": x}), run_in_onnx_runtime(model, {"x": x}))


def built(graph, kind):
    x, w = graph.input("x", ["steps", "rows", 4]), graph.param("w", STORED["w"])
    start = cotan.mean(x, [0])

    def step(h, row):
        h = cotan.tanh(h @ w + row)
        return h, cotan.mean(h, [0])

    def shrink(carry):
        return cotan.tanh(carry[0] @ w) * 0.3 + carry[0] * 0.4, carry[1] + 1

    def is_large(carry):
        return cotan.sum(carry[0] * carry[0]) > 0.5

    if kind in ("scan", "reversed"):
        return list(cotan.scan(step, start, x, reverse=kind == "reversed"))
    if kind == "no xs":
        return list(cotan.scan(lambda h, _: step(h, start), start, None, length=x.shape[0] + 7))
    if kind == "nested":
        return [cotan.scan(lambda h, row: (cotan.scan(step, h + row, x)[0], None), start, x)[0]]
    if kind == "cond":
        return [cotan.cond(cotan.sum(x) > 0, lambda: start @ w, lambda: cotan.sin(start))]
    return list(
        cotan.while_loop(is_large, shrink, (start, graph.full([], 0)), max_steps=3 if kind == "bounded" else None)
    )


SAVED = {"scan": "Scan", "reversed": "Scan", "no xs": "Scan", "nested": "Scan", "cond": "If"}
SAVED |= {"while": "Loop", "bounded": "Loop"}


@pytest.mark.parametrize("differentiates", [False, True])
@pytest.mark.parametrize("kind", SAVED)
def test_loops_are_saved_as_the_standards_own_with_their_dynamic_axes(kind, differentiates):
    func = cotan.Func("model", lambda graph: built(graph, kind))
    func = func.value_and_grad(["w"]) if differentiates and kind != "while" else func
    saved = onnx.load_from_string(cotan.to_onnx(func))
    onnx.checker.check_model(saved, full_check=True)
    assert SAVED[kind] in {node.op_type for node in saved.graph.node} or differentiates
    for shape, shift in [((1, 1, 4), 1), ((7, 3, 4), -1), ((30, 2, 4), 0.1)]:
        feeds = {"x": normal(*shape) + shift}
        expected = named(func, func.run_on("cpu", feeds))
        if "d_output" in {each.name for each in saved.graph.input}:
            feeds["d_output"] = np.ones_like(expected["output0"])
        assert_close(run_in_onnx_runtime(saved, feeds), expected)
        assert_close(run_in_cotan(saved, feeds), expected)


@pytest.mark.parametrize("limit", ["forty", '""'])
def test_a_body_can_end_a_loop_that_has_no_first_condition(limit):
    model = model_of(loop(limit, LARGE, collects=True, start='""'))
    for feeds in inputs():
        assert_close(run_in_cotan(model, feeds), run_in_onnx_runtime(model, feeds))


def test_a_while_over_sizes_may_decide_a_shape():
    model = model_of("""shape = Shape<end = 1>(x) rows = Squeeze(shape)
        power = Loop(ever, yes, step) <body = b (int64 i, bool again, int64 k) => (bool more, int64 twice)
        { twice = Add(k, k) more = Less(twice, rows) }> y = Range(step, power, step)""")
    for rows, power in [(2, 2), (9, 16), (1000, 1024)]:
        np.testing.assert_array_equal(run_in_cotan(model, {"x": normal(rows, 4)})["y"], np.arange(1, power))


def test_check_differentiates_a_loop_without_a_bound(cotan, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(model_of(BODIES["while"]), path)
    assert "ok" in cotan("check", path, "--grad", "--device", "cpu", "--shape", "n=90").stdout
