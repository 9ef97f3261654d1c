"""The functions of numerics.h over their whole ranges, against mpmath and NumPy."""

import functools

import cotan
import mpmath
import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
CPU = cotan.Session("cpu", threads=1)
FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float64])
INF, NAN = np.inf, np.nan
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, INF, -INF, NAN]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def func(build, *arrays):
    inputs = {f"x{i}": np.asarray(array) for i, array in enumerate(arrays)}
    return cotan.Func("f", lambda g: build(*(g.input(n, x.shape, x.dtype) for n, x in inputs.items()))), inputs


def run(build, *arrays, session=CPU):
    model, feeds = func(build, *arrays)
    return model.run_on(session, feeds)[0].numpy()


def derivatives(build, *arrays, wrt="x0"):
    """The first and second of an elementwise function, on which forward and reverse mode must agree."""
    model, feeds = func(build, *arrays)
    first, second = (model.grad(wrt).run_on(CPU, feeds)[0], model.grad(wrt).grad(wrt).run_on(CPU, feeds)[0])
    pushed = model.jvp(wrt).run_on(CPU, feeds | {f"tangent.{wrt}": np.ones_like(feeds[wrt])})[1]
    np.testing.assert_allclose(pushed, first, rtol=1e-5, atol=1e-5)
    return first.numpy(), second.numpy()


def exactly(function, *arrays):
    with mpmath.workprec(160):
        return np.array([float(function(*map(mpmath.mpf, map(float, xs)))) for xs in zip(*arrays, strict=True)])


def assert_within(ulps, got, exact, at_least=0.0):
    """`at_least` is the size below which the error is an absolute one."""
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    errors = abs(got - exact) / np.spacing(np.maximum(abs(rounded), at_least).astype(got.dtype))
    worst = np.where(finite, errors, 0).argmax()
    assert errors[worst] <= ulps, f"{got[worst]!r} at {worst} should be {exact[worst]!r}"


def assert_identical(got, expected):
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(expected) & (expected == 0))


def everywhere(dtype, low=-INF, high=INF):
    """Numbers of every size, and those around the places where a formula changes or a function is hard."""
    info = np.finfo(dtype)
    sizes = np.exp(np.linspace(np.log(float(info.smallest_subnormal)), np.log(float(info.max)) - 0.1, 80))
    steps = np.geomspace(info.eps, 0.3, 25)
    edges = [0.25, 0.5, 0.75, 1.25, 8, 20, 1e9, 1e18, np.log(float(info.max)) + 0.6, info.max]
    x = np.concatenate([sizes, edges, RANDOM.uniform(0, 3, 150), RANDOM.uniform(0, 25, 50), [0]])
    x = np.concatenate([x, 1 - steps, 1 + steps, 2 - steps, 2 + steps]).astype(dtype)
    x = np.concatenate([x, -x])
    return x[(x > low) & (x < high)]


# Each with its two derivatives, and its domain.
FUNCTIONS = {
    "asin": (lambda x: (1 - x * x) ** -0.5, lambda x: x * (1 - x * x) ** -1.5, -1, 1),
    "acos": (lambda x: -((1 - x * x) ** -0.5), lambda x: -x * (1 - x * x) ** -1.5, -1, 1),
    "sinh": (mpmath.cosh, mpmath.sinh, -1000, 1000),
    "cosh": (mpmath.sinh, mpmath.cosh, -1000, 1000),
    "asinh": (lambda x: (1 + x * x) ** -0.5, lambda x: -x * (1 + x * x) ** -1.5, -INF, INF),
    "acosh": (lambda x: (x * x - 1) ** -0.5, lambda x: -x * (x * x - 1) ** -1.5, 1, INF),
    "atanh": (lambda x: 1 / (1 - x * x), lambda x: 2 * x / (1 - x * x) ** 2, -1, 1),
}


@FLOATS
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_derivatives_are_right_to_a_few_ulp(name, dtype):
    slope, curvature, low, high = FUNCTIONS[name]
    function, x = getattr(cotan, name), everywhere(dtype, low, high)
    assert_within(4, run(function, x), exactly(getattr(mpmath, name), x))
    x = x[np.isfinite(getattr(np, name)(x))]
    first, second = derivatives(function, x)
    assert_within(4, first, exactly(slope, x))
    assert_within(8, second, exactly(curvature, x))

    special = np.array([*SPECIAL, -1e10, 1e30], dtype)
    got, expected = run(function, special), getattr(np, name)(special)
    np.testing.assert_allclose(got, expected, rtol=4 * np.finfo(dtype).eps)
    assert_identical(got[expected == 0], expected[expected == 0])


@FLOATS
def test_atan2(dtype):
    y, x = (RANDOM.permutation(everywhere(dtype)) for _ in range(2))
    y, x = y[y != 0], x[y != 0]
    assert_within(4, run(cotan.atan2, y, x), exactly(mpmath.atan2, y, x))
    assert_within(4, derivatives(cotan.atan2, y, x)[0], exactly(lambda y, x: x / (x * x + y * y), y, x), 1e-30)
    y, x = RANDOM.integers(-2, 3, (2, 40)).astype(dtype)  # the axes too
    square = np.where((x == 0) & (y == 0), 1, x * x + y * y)
    expected = [-y / square, 2 * x * y / square**2]
    np.testing.assert_allclose(derivatives(cotan.atan2, y, x, wrt="x1"), expected, atol=4 * np.finfo(dtype).eps)

    y, x = np.array(SPECIAL, dtype)[:, None], np.array(SPECIAL, dtype)
    got, expected = run(cotan.atan2, y, x), np.arctan2(y, x)
    np.testing.assert_allclose(got, expected, rtol=2 * np.finfo(dtype).eps)
    assert_identical(got[expected == 0], expected[expected == 0])
    np.testing.assert_allclose(run(lambda x: cotan.atan2(-0.0, x), x), np.arctan2(-0.0, x), rtol=1e-6)


@FLOATS
def test_lgamma(dtype):
    def lgamma(x):
        return mpmath.loggamma(x).real

    x = everywhere(dtype, 0)
    assert_within(4, run(cotan.lgamma, x), exactly(lgamma, x))
    x = everywhere(dtype, high=0)
    x = x[x != np.floor(x)]
    assert_within(4, run(cotan.lgamma, x), exactly(lgamma, x), at_least=2)
    special = np.array([*SPECIAL, -1e30], dtype)
    assert_identical(run(cotan.lgamma, special), np.array([INF, INF, 0, INF, 0, INF, INF, INF, NAN, INF]))

    x = np.concatenate([everywhere(dtype, 1e-15)[::3], np.arange(1, 10), -RANDOM.uniform(0, 20, 20)]).astype(dtype)
    first, second = derivatives(cotan.lgamma, x)
    assert_within(16, first, exactly(mpmath.digamma, x), at_least=2)
    assert_within(64, second, exactly(functools.partial(mpmath.psi, 1), x))  # its terms cancel below 8


def test_the_f64_policy_gives_functions_of_f32_all_its_digits():
    x = np.float32([0.1, 1.1, 5, 30, -2.2])
    got = run(cotan.lgamma, x, session=CPU.with_policy("f64"))
    assert_within(8, got, exactly(lambda x: mpmath.loggamma(x).real, x))


@FLOATS
def test_logsumexp(dtype):
    huge = np.finfo(dtype).max
    rows = [[0, -40, -50], [1, 1, -INF], [huge, -huge, 0], [-1e30, -1e30, -1e30], [3, 2, 1]]
    rows = np.array([*rows, [-INF] * 3, [INF, 0, -INF], [NAN, 0, 0]], dtype)
    model, feeds = func(lambda a: cotan.logsumexp(a, -1), rows)
    y, gradient = (result.numpy() for result in model.value_and_grad("x0").run_on(CPU, feeds))
    assert_within(4, y, np.logaddexp.reduce(rows.astype(np.longdouble), -1))
    shares = np.exp(rows[:5] - rows[:5].max(-1, keepdims=True))
    np.testing.assert_allclose(gradient[:5], shares / shares.sum(-1, keepdims=True), rtol=4 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(gradient[5:], [[0] * 3, [0] * 3, [NAN] * 3])

    assert run(cotan.logsumexp, np.zeros((0, 2), dtype)) == -INF
    a, b = np.array([[1000, 1, 2], [0, 0, 0]], dtype), np.array([[0, 2, 3], [0, 0, 0]], dtype)
    weighted = run(lambda a, b: cotan.logsumexp(a, 1, b, keepdims=True), a, b)
    np.testing.assert_allclose(weighted, [[np.log(2 * np.e + 3 * np.e**2)], [-INF]], rtol=1e-6)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("size", [0, 1, 2, 7, 8, 13])
def test_searchsorted(size, side):
    values = np.array([*SPECIAL, 0.5, 3])
    a = RANDOM.choice(values[:-2], size)
    expected = np.searchsorted(np.sort(a), values, side)
    np.testing.assert_array_equal(run(lambda a, v: cotan.searchsorted(a, v, side), np.sort(a), values), expected)
    np.testing.assert_array_equal(run(lambda v: cotan.searchsorted(a, v, side, np.argsort(a)), values), expected)


def test_a_search_takes_logarithmic_steps_and_no_table():
    model, feeds = func(cotan.searchsorted, np.arange(100_000) * 2, np.arange(3000).reshape(3, -1))
    nodes = model.graph(feeds).nodes()
    assert sum(node.kind == cotan.OpKind.Gather for node in nodes) == 17
    assert max(np.prod(node.results[0].shape) for node in nodes) == 100_000
    np.testing.assert_array_equal(model.run_on(CPU, feeds)[0], (feeds["x1"] + 1) // 2)


@pytest.mark.parametrize("options", [{}, {"left": -7, "right": NAN}, {"period": 2.5}], ids=str)
@pytest.mark.parametrize(
    ("xp", "fp"),
    [([0, 1, 1, 2], [1, 2, 5, 0.1]), ([0, 0, 2, 2], [1, 2, 3, 4]), ([-1, 0.5, 1, 2], [1, INF, 3, -INF]), ([1], [3])],
)
def test_interp_is_numpys(xp, fp, options):
    x = np.array([*SPECIAL[: 6 if "period" in options or len(xp) == 1 else None], 0.25, 0.75, 1.5, 1.9, 7])
    got = run(lambda x: cotan.interp(x, xp, fp, **options), x)
    np.testing.assert_allclose(got, np.interp(x, xp, fp, **options), rtol=2e-15)


@FLOATS
def test_interp_neither_overflows_nor_cancels(dtype):
    huge, eps = np.finfo(dtype).max, np.finfo(dtype).eps
    x = np.array([-huge, 0, huge / 2], dtype)
    assert_within(2, run(lambda x: cotan.interp(x, [-huge, huge], [huge, -huge]), x), -x.astype(float))
    assert_within(2, run(lambda x: cotan.interp(x, [0, 1], [3, 0]), np.array([1 - eps], dtype)), np.array([3.0 * eps]))
    x = np.array([-INF, 0, 0.5, 1, 3, 4, INF], dtype)
    first, second = derivatives(lambda x: cotan.interp(x, [0, 1, 1, 3], [0, 2, 5, 4]), x)
    np.testing.assert_array_equal([first, second], [[0, 2, 2, -0.5, -0.5, 0, 0], [0] * 7])


def test_interp_in_a_table_that_falls_is_nan():
    x = np.array([-1, 0.5, 9])
    assert np.isnan(run(lambda x: cotan.interp(x, [0, 2, 1, 3], [0, 1, 2, 3]), x)).all()
    assert np.isnan(derivatives(lambda x: cotan.interp(x, [0, 2, 1], [0, 1, 2]), x[1:2])[0]).all()


def test_top_k():
    x = np.array([[1, NAN, 3, 3], [4, 2, 2, -INF]])
    np.testing.assert_array_equal(run(lambda x: cotan.top_k(x, 3).indices, x), [[1, 2, 3], [0, 1, 2]])
    np.testing.assert_array_equal(run(lambda x: cotan.top_k(x, 1, 0, largest=False).values, x), [[1, 2, 2, -INF]])


@pytest.mark.parametrize(
    "case",
    [
        *["ij,jk 23 34", "ji 23", "Ba,aA 23 34", "ii 33", "iji->ji 323", "i,j 2 3", ",i->i _ 3", "ij,ij-> 13 21"],
        *["...ij,...jk 2134 542", "i...,...->... 23 43", "i...i 232", "ij,jk->ik 20 03", "ij,j->i 23 1"],
        *["bi,bj,bk,b->b 23 24 25 2", "ab,cd,bc,da 23 45 34 52", "ab,bc,cd,de,ef,fg,gh,hi,ij,jk" + " 22" * 10],
    ],
)
def test_einsum_is_numpys(case):
    subscripts, *shapes = case.split()
    arrays = [RANDOM.standard_normal([int(size) for size in shape.strip("_")]) for shape in shapes]
    got = run(functools.partial(cotan.einsum, subscripts), *arrays)
    np.testing.assert_allclose(got, np.einsum(subscripts, *arrays), rtol=1e-12, atol=1e-13, strict=True)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "multiply_adds"),
    [
        ("ij,jk,k", [(50, 50), (50, 50), (50,)], 2 * 50**2),
        ("ab,bc,cd,de,ef,fg", [(30, 35), (35, 15), (15, 5), (5, 10), (10, 20), (20, 25)], 15125),
        ("pi,qj,ijkl,rk,sl", [(6, 6), (6, 6), (6, 6, 6, 6), (6, 6), (6, 6)], 4 * 6**5),
        ("ab,bc,cd,de,ef,fg,gh,hi,ij,j", [(20, 20)] * 9 + [(20,)], 9 * 20**2),
    ],
)
def test_einsum_multiplies_in_a_cheap_order(subscripts, shapes, multiply_adds):
    model, feeds = func(functools.partial(cotan.einsum, subscripts), *map(np.ones, shapes))
    assert cotan.count_flops(model.graph(feeds)) == 2 * multiply_adds


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("einsum('ij,jk', x)", "has 2 terms, but there are 1 operands"),
        ("einsum('i', x)", "does not suit"),
        ("einsum('i1', x)", "only letters"),
        ("einsum('...i...', x)", "only letters"),
        ("einsum('ii', x)", "differ in size"),
        ("einsum('ij,jk', x, x)", "named j have the sizes 3 and 2"),
        ("einsum('ij->k', x)", "no operand has the axis k"),
        ("einsum('ij->ii', x)", "axis i twice"),
        ("top_k(x, 4)", "k is 4"),
        ("searchsorted(x, 1)", "needs a vector"),
        ("interp(x, [0, 1], [1])", "vectors of one length"),
        ("interp(x, [0], [1], period=0)", "period"),
        ("lgamma(cast(x, 'i32'))", "lgamma: needs floats"),
        ("atan2(x, cast(x, 'f32'))", "types differ"),
    ],
)
def test_a_mistake_is_named(expression, message):
    with pytest.raises(cotan.Error, match=message):
        run(lambda x: eval(expression, vars(cotan) | {"x": x}), np.ones((2, 3)))


def test_calls_on_plain_numbers_still_reach_the_standard_library(run_cpp, tmp_path):
    (tmp_path / "plain.cpp").write_text("""
        #include <cotan/numerics.h>
        #include <cmath>
        using namespace cotan;
        int main() {
          Graph g;
          const Value x = g.input("x", {2}), y = atan2(1, x) + atan2(x, 0.5f) + atan2(x, x) + einsum("i,i", x, x);
          const double plain = atan2(1.0, 2.0) + atan2(1, 2) + atan2(1.f, 2.0) + lgamma(3) + sinh(1.f) + acos(0);
          using namespace std;
          return y.rank() == 1 && plain > atan2(1, 2.f) + asinh(1) ? 0 : 1;
        }""")
    run_cpp("plain.cpp")


def test_they_are_saved_with_dynamic_axes(tmp_path):
    def build(g):
        x = g.input("x", ["rows", 3])
        angle = cotan.atan2(cotan.sinh(x), cotan.lgamma(x)) * cotan.sqrt(g.constant(float(x.shape[0])))
        spread = cotan.einsum("ij,ik,k->j", angle, x, [1, 2, 3])
        return cotan.logsumexp(cotan.interp(x, [0, 1, 3], [1, 0, 2]) * spread, 1)

    model, feeds = cotan.Func("f", build), {"x": RANDOM.uniform(0.1, 3, (11, 3)).astype(np.float32)}
    cotan.save_onnx(model, tmp_path / "f.onnx")
    saved = cotan.load_onnx(tmp_path / "f.onnx")
    np.testing.assert_allclose(saved.run_on(CPU, feeds)[0], model.run_on(CPU, feeds)[0], rtol=1e-5)
