"""A number keeps its precision until it meets a tensor, and a NumPy array may be the other operand."""

import math

import cotan
import numpy as np
import pytest

CPU = cotan.Session("cpu", threads=1)
X = np.array([1.0, -2.0])
A = np.array([0.1, 0.7])


def evaluate(expression, dtype="f64", session=CPU):
    """`x` is X in that type, and `c` is `graph.constant`."""

    def build(g):
        x = g.input("x", [2], dtype)
        if callable(expression):
            return expression(x, g.constant)
        return eval(expression, vars(cotan) | {"g": g, "c": g.constant, "x": x, "np": np, "A": A})

    return cotan.Func("f", build).run_on(session, {"x": X.tolist()})[0].numpy()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("x * c(0.1)", X * 0.1),
        ("c(0.1) * 3 + x", 0.1 * 3 + X),
        ("x * exp(c(0.1))", X * math.exp(0.1)),
        ("x * (c(1) + c(0.1))", X * 1.1),
        ("x * (c([7, 3]) * 0.1)", X * [7 * 0.1, 3 * 0.1]),
        ("x * lgamma(c(0.1)) * atan2(c(0.1), 3)", X * math.lgamma(0.1) * math.atan2(0.1, 3)),
        ("x + c(1e300) * 1e-299", X + 10),
        ("cast(c(0.1), 'f64')", 0.1),
        ("cast(where(x > 0, 0.1, 0.2), 'f64')", [0.1, 0.2]),
        ("x * sinh(where(x > 0, 0.1, 0.2) * 3)", X * np.sinh([0.1 * 3, 0.2 * 3])),
        ("where(x > 0, c(0.1), x)", [0.1, -2]),
        ("where(c(0.1) < 0.1 + 1e-12, x, 0)", X),
        ("concat([x, reshape(c(0.1), [1])])", [1, -2, 0.1]),
        ("stack([c(0.1), c(7) * c(0.1)]) @ x", A @ X),
        ("x * mean(c([0.1, 0.7]))", X * 0.4),
        ("x * gather(c([0.1, 0.7]), c([1, 0]))", X * A[::-1]),
        ("scatter_along(x, c([1]), c(0.1), 0)", [1, 0.1]),
        ("layer_norm(x, c([0.1, 0.7]), c([0, 0]) * c(1.0), eps=0)", [0.1, -0.7]),
        ("cond(x[0] > 0, lambda: c(0.1), lambda: x[1])", 0.1),
        ("Func('f', lambda g: g.input('y', [], 'f64')).call(g, {'y': c(0.1)})[0]", 0.1),
        ("x * cond(x[0] > 0, lambda: 0.1, lambda: 0.2)", X * 0.1),
        ("cond(c([0.1 + 1e-12]) > 0.1, lambda: x, lambda: -x)", X),
        ("where((c([0.1, 0.1 + 1e-12]) > 0.1) & (x < 0), x, 0.1)", [0.1, -2]),
        ("gather(x, argmax(c([0.1, 0.1 + 1e-12])))", -2),
        ("scan(lambda total, t: (total + t, None), x, c([0.1, 0.7]))[0]", X + 0.1 + 0.7),
        ("scan(lambda total, t: (total + t, None), 0.1, x)[0]", 0.1 + 1 - 2),
        ("scan(lambda total, t: (total * t, None), x, A)[0]", X * 0.1 * 0.7),
        ("x * scan(lambda t, _: (t + 0.1, t), 0, x)[1]", X * [0, 0.1]),
        ("while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 0.1, s[1] * 2), (0.0, x))[1]", X * 2**11),
        ("conv(reshape(x, [1, 1, 2]), c([[[0.1, 0.7]]]), c([0.1]))", [[[A @ X + 0.1]]]),
        ("stft(x, 2, 1, c([0.1, 0.7]))[0, 0, 0]", A @ X),
        ("c(0.1) * A", 0.1 * A),
        ("x + np.arange(2) * c(0.1)", X + np.arange(2) * 0.1),
    ],
)
def test_a_bare_value_reaches_f64_whole(expression, expected):
    result = evaluate(expression)
    assert result.dtype == np.float64
    np.testing.assert_allclose(result, expected, rtol=1e-15)


def test_it_is_rounded_once_and_is_f32_if_it_meets_nothing():
    lost = "((c(1.0) + 1e-10) - 1)"
    np.testing.assert_array_equal(evaluate(lost, "f32"), np.float32(0), strict=True)
    np.testing.assert_array_equal(evaluate(f"abs(sign(x)) * {lost}", "f32"), np.float32([1 + 1e-10 - 1] * 2))
    just_over_half = 1 + 2**-11 + 2**-30  # which f32 would round to a tie of f16
    assert evaluate(f"x * where(x > 0, {just_over_half}, 0)", "f16")[0] == np.float16(1 + 2**-10)
    np.testing.assert_array_equal(evaluate("x * (c(0.1) * 3)", "f32", CPU.with_policy("f64")), X * (0.1 * 3))


def test_it_takes_an_integer_type_that_holds_it():
    np.testing.assert_array_equal(evaluate("x + where(x > 0, 2**40 + 1, 0)", "i64"), [2**40 + 2, -2], strict=True)
    np.testing.assert_array_equal(evaluate("x * c(3)", "i8"), np.int8([3, -6]), strict=True)
    np.testing.assert_array_equal(evaluate("cast(where(x > 0, 2.7, -1e20), 'i8')"), [2, -128])


@pytest.mark.parametrize(
    ("expression", "dtype", "message"),
    [
        ("x * g.full([], 0.1)", "f64", "types differ"),
        ("x * c(np.float32(0.1))", "f64", "types differ"),
        ("x * cast(c(0.1), 'f32')", "f64", "types differ"),
        ("x * cast(exp(where(x > 0, 1, 2)), 'f32')", "f64", "types differ"),
        ("x * (c(0.1) * g.input('y', []))", "f64", "types differ"),
        ("x * (where(x > 0, 1, 2) / 2)", "i32", "types differ"),
        ("x * (c(1) / 3.0)", "f64", "types differ"),
        ("x * c(10) ** -3", "f64", "types differ"),
        ("x * c(0.5)", "i32", "mul: i32 cannot hold 0.5"),
        ("x + c(300)", "i8", "i8 cannot hold 300"),
        ("x * A", "i32", "i32 cannot hold 0.1"),
        ("x * np.array([1, 1e300])", "f32", r"f32 cannot hold 1e\+300"),
    ],
)
def test_nothing_else_changes_its_type(expression, dtype, message):
    with pytest.raises(cotan.Error, match=message):
        evaluate(expression, dtype)


def test_a_long_chain_of_bare_values_is_made_again_only_once():
    graph = cotan.Graph()
    x = graph.input("x", [], "f64")
    time = cotan.where(x > 0, 0.1, 0.2)
    for _ in range(500):
        time = time + 0.1
        x = x + time
    assert cotan.is_bare(time) and not cotan.is_bare(x)
    assert len(graph.nodes()) < 6 * 500


@pytest.mark.parametrize(("dtype", "calls"), [("f32", 1), ("f64", 2)])
def test_a_carry_takes_the_type_that_a_step_gives_it(dtype, calls):
    seen = []

    def step(total, x):
        seen.append(total.dtype)
        return total + x, None

    result = evaluate(lambda x, c: cotan.scan(step, c(0.1), x)[0], dtype)
    assert (result, len(seen)) == (result.dtype.type(0.1) + 1 - 2, calls)


def test_a_carry_that_only_counts_time_has_the_precision_of_what_it_meets():
    def clock(x, c):
        return cotan.scan(lambda t, x: (t + 0.1, x * cotan.sin(t)), c(0.1), x)[1]

    def until(x, c):
        return x[0] * cotan.while_loop(lambda t: t < x[0], lambda t: t + 0.3, c(0.0))

    def chained(x, c):
        return cotan.scan(lambda p, x: ((p[0] + p[1], p[1] + x), None), (c(0.1), c(0.7)), x)[0][0]

    np.testing.assert_allclose(evaluate(clock), X * np.sin([0.1, 0.2]), rtol=1e-15)
    assert evaluate(until) == 0.3 + 0.3 + 0.3 + 0.3
    assert evaluate(chained) == 0.1 + 0.7 + (0.7 + 1)


def test_a_carry_that_stays_bare_is_f32_if_it_meets_nothing():
    def clock(x, c):
        def step(t, x):
            return t + 0.1, (x * cotan.cast(t, "f64"), cotan.cast(x, "f32") * t)

        return cotan.scan(step, c(0.1), x)[0]

    np.testing.assert_array_equal(evaluate(clock), np.float32(0.1 + 0.1 + 0.1), strict=True)


def test_a_rule_may_give_a_bare_gradient():
    def build(g):
        x = g.input("x", [], "f64")
        return cotan.custom_gradient(x * 1, [x], lambda _operands, _y, dy: [dy.graph.constant(0.1)])

    assert cotan.Func("f", build).grad("x").run_on(CPU, {"x": 1.0})[0].item() == 0.1


def test_bare_tables_beside_f16_stay_f32_where_an_op_takes_those():
    rotated = "rotary_embedding(reshape(x, [1, 2]), c({0}([[0.1]])), c({0}([[0.7]])))"
    scaled = "group_norm(reshape(x, [1, 1, 2]), c({0}([7e4])), c({0}([-7e4])))[..., 0]"
    for expression in rotated, scaled:
        bare, typed = (evaluate(expression.format(kind), "f16") for kind in ("", "np.float32"))
        np.testing.assert_array_equal(bare, typed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "expression",
    [
        *"A*x x+A A-x A/x A%x A**x A<x x>=A A==x A@x x@np.outer(A,A) x*[0.1,0.7] np.arange(2)*x (A>0.5)*x".split(),  # noqa: SIM905
        *"np.float64(0.1)*x np.array(0.1)-x np.float32(0.1)<x (A>0.5)&(x<0) maximum(A,x) matmul(A,x)".split(),  # noqa: SIM905
        *"where(A>0.5,x,A) where(x>0,0,A)*x stack([A,x]) concat([x,A]) atan2(A,x) einsum('i,j',A,x)".split(),  # noqa: SIM905
    ],
)
def test_an_array_takes_the_type_of_the_value_beside_it(expression, dtype):
    if expression.startswith("where(x") and dtype == np.float32:
        expression = expression.replace("A", "A.tolist()")  # no Value is beside it, so an array would stay f64
    expected = np.asarray(eval(expression, vars(np) | {"np": np, "A": A, "x": X}))
    result = evaluate(expression, dtype)
    assert result.dtype == (bool if expected.dtype == bool else dtype)
    np.testing.assert_allclose(result, expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "policy"), [("f64", "f32"), ("f32", "f64")])
def test_lists_that_are_fed_or_bound_do_not_pass_through_f32(dtype, policy):
    rows, session = [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]], CPU.with_policy(policy)
    model = cotan.Func("f", lambda g: g.input("x", ["m", "n"], dtype) + g.param("w", [2, 3], dtype))
    assert model.with_param("w", rows).run_on(session, {"x": rows})[0].tolist() == (2 * np.array(rows)).tolist()
    compiled = session.compile(model.graph({"x": rows}))
    compiled.set_param("w", rows)
    assert compiled.run({"x": rows})[0].tolist() == (2 * np.array(rows)).tolist()
    with pytest.raises(cotan.Error, match=r"must be f\d+\[2,3\], but was given \[3,2\]"):
        compiled.set_param("w", np.transpose(rows).tolist())


@pytest.mark.parametrize("given", [list, np.array, lambda rows: [row[0] for row in rows]])
def test_the_targets_of_an_f64_model_do_not_pass_through_f32(given):
    model = cotan.Func("f", lambda g: g.input("x", ["batch", 1], "f64") * g.param("w", np.ones(1)))
    trainer = cotan.Trainer(model, cotan.mse_loss("y"), cotan.SGD(lr=0.1), device="cpu")
    assert trainer.evaluate({"x": [[0.1], [0.7]], "y": given([[0.1], [0.7]])}).loss == 0
