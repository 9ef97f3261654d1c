"""cuFFT and the solvers on a card, against NumPy, at sizes on both sides of each choice of routine."""

import os
from concurrent.futures import ThreadPoolExecutor

import cotan
import numpy as np
import pytest

NAMED = os.environ.get("COTAN_TEST_DEVICE", "")
DEVICE = NAMED if NAMED.startswith("cuda") else "cuda"
pytestmark = pytest.mark.skipif(DEVICE != NAMED and not cotan.is_available(DEVICE), reason="it needs an NVIDIA GPU")
in_both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])

MANY = 33_000  # more than one call of a batched routine takes
SQUARES = [
    (1, 1),
    (1, 5),
    (MANY, 3),
    (7, 16),
    (7, 17),
    (1, 33),
    (7, 33),
    (2, 129),
    (3, 129),
    (2, 300),
    (3, 300),
    (1, 1030),
]
TALL = [(1, 40, 3), (MANY, 4, 3), (2, 2000, 9), (20, 2000, 9), (5, 33, 32), (2, 90, 33), (3, 90, 33), (1, 700, 260)]


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def regular(dtype, count, n):
    """Well conditioned, but only with its rows exchanged."""
    order = np.random.default_rng(n).permuted(np.tile(np.arange(n), (count, 1)), axis=1)
    return (normal(dtype, count, n, n) / (8 * n**0.5) + np.eye(n)[order]).astype(dtype)


def definite(dtype, count, n):
    a = regular(dtype, count, n)
    return a @ a.mT


def func_of(function, *arrays):
    feeds = {f"x{index}": array for index, array in enumerate(arrays)}

    def build(g):
        results = function(*(g.input(name, x.shape, f"f{8 * x.itemsize}") for name, x in feeds.items()))
        return results if isinstance(results, cotan.Value) else list(results)

    return cotan.Func("f", build), feeds


def run(function, *arrays):
    """Launches it, records it and replays it, which must all agree. Another input comes first, to leave its traces."""
    func, feeds = func_of(function, *arrays)
    first = [np.asarray(result) for result in func.run_on(DEVICE, feeds)]
    func.run_on(DEVICE, {name: x + 1 for name, x in feeds.items()})
    for again, result in zip(func.run_on(DEVICE, feeds), first, strict=True):
        np.testing.assert_array_equal(np.asarray(again), result)
    return first[0] if len(first) == 1 else first


def assert_near(actual, expected, roundings=100):
    assert actual.shape == np.shape(expected)
    error = np.abs(actual - expected).max()
    assert error <= roundings * np.finfo(actual.dtype).eps * np.abs(expected).max()


def wide(x):
    return x.astype(np.float64)


def assert_orthonormal(q):
    assert_near((wide(q).mT @ q).astype(q.dtype), np.tile(np.eye(q.shape[-1]), (len(q), 1, 1)))


def assert_product(product, a):
    """A stable method errs by a few roundings of each matrix's norm."""
    norms = np.linalg.svdvals(wide(a))[:, 0]
    assert (np.abs(product - a).max((1, 2)) <= 50 * np.finfo(a.dtype).eps * norms).all()


def reduced_svd(a):
    return cotan.svd(a, full_matrices=False)


@in_both_types
@pytest.mark.parametrize(("count", "n"), SQUARES)
def test_solves_and_determinants(dtype, count, n):
    def solved(a, b, column):
        return cotan.solve(a, b), cotan.solve(a, column), *cotan.slogdet(a), cotan.det(a)

    a, b, column = regular(dtype, count, n), normal(dtype, count, n, 35), normal(dtype, count, n, 1)
    x, y, sign, logarithm, det = run(solved, a, b, column)
    assert_near(x, np.linalg.solve(wide(a), b))
    assert_near(y, np.linalg.solve(wide(a), column))
    assert_near(det, np.linalg.det(wide(a)), 100 + n)
    assert_near(sign * np.exp(logarithm), np.linalg.det(wide(a)), 100 + n)


@in_both_types
@pytest.mark.parametrize(("count", "n"), [(1, 5), (7, 33), (2, 300), (3, 300)])
def test_the_gradient_of_a_solve_takes_the_transpose(dtype, count, n):
    a, b = regular(dtype, count, n), normal(dtype, count, n, 2)
    func, feeds = func_of(lambda a, b: cotan.sum(cotan.solve(a, b) ** 2), a, b)
    gradient = np.asarray(func.value_and_grad(["x1"]).run_on(DEVICE, feeds)[1])
    assert_near(gradient, np.linalg.solve(wide(a).mT, 2 * np.linalg.solve(wide(a), b)))


@in_both_types
@pytest.mark.parametrize(
    ("count", "n", "columns"), [(1, 3, 70_000), (2, 3, 70_000), (2, 300, 1), (3, 300, 1), (1, 70, 9)]
)
def test_each_triangle_is_solved_and_no_more_is_read(dtype, count, n, columns):
    ways = [(lower, trans, unit) for lower in (False, True) for trans in (False, True) for unit in (False, True)]
    a, b = normal(dtype, count, n, n) / (4 * n) + 2 * np.eye(n, dtype=dtype), normal(dtype, count, n, columns)
    masks = [np.tri(n, k=-unit, dtype=bool) if lower else ~np.tri(n, k=unit - 1, dtype=bool) for lower, _, unit in ways]

    def solved(b, *triangles):
        for triangle, (lower, trans, unit) in zip(triangles, ways, strict=True):
            yield cotan.solve_triangular(triangle, b, lower=lower, trans=trans, unit_diagonal=unit)

    results = run(solved, b, *(np.where(mask, a, np.nan) for mask in masks))
    for x, mask, (_, trans, unit) in zip(results, masks, ways, strict=True):
        triangle = a * mask + unit * np.eye(n)
        assert_near(x, np.linalg.solve(triangle.mT if trans else triangle, b))


@in_both_types
@pytest.mark.parametrize(("count", "n"), [*SQUARES, (1100, 33)])
def test_symmetric_matrices(dtype, count, n):
    a = definite(dtype, count, n)
    lower, values, vectors = run(lambda a: [cotan.cholesky(a), *cotan.eigh(a)], a)
    assert_near(lower, np.linalg.cholesky(wide(a)))
    assert_near(values, np.linalg.eigvalsh(wide(a)))
    assert_near(run(lambda a: cotan.eigh(a)[0], a), values)
    assert_near(vectors * values[:, None], wide(a) @ vectors)
    assert_orthonormal(vectors)


def check_factors(a):
    q, r, u, s, vh = run(lambda a: [*cotan.qr(a), *reduced_svd(a)], a)
    assert_product(wide(q) @ r, a)
    assert (r == np.triu(r)).all()
    assert_product(wide(u) * s[:, None] @ vh, a)
    assert_near(s, np.linalg.svdvals(wide(a)))
    for orthonormal in q, u, vh:
        assert_orthonormal(orthonormal)
    alone = run(lambda a: [cotan.qr(a)[1], reduced_svd(a)[1]], a)
    assert_near(alone[0], r)
    assert_near(alone[1], s)


@in_both_types
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 32, 32), (2, 33, 33), (1, 65, 64), (17, 260, 260), *TALL], ids=str)
def test_qr_and_svd(dtype, shape):
    check_factors(normal(dtype, *shape))


@in_both_types
@pytest.mark.parametrize(("rows", "n"), [(6, 6), (16, 16), (32, 32), (50, 20), (50, 40), (130, 130), (260, 260)])
def test_matrices_of_low_rank_or_falling_values_among_others(dtype, rows, n, request):
    if (dtype, n) == (np.float32, 260):
        request.applymarker(pytest.mark.xfail(reason="cuSOLVER's vectors for ones are orthogonal to 106 roundings"))
    a = normal(dtype, 8, rows, n)
    u, _, vh = np.linalg.svd(a[0], full_matrices=False)
    a[1], a[2], a[3, :, 1] = 0, 1, 0
    a[7, :, :-1] = 1
    for index, digits in (4, 3), (5, 6), (6, 14):
        a[index] = u * np.logspace(0, -digits, n) @ vh
    check_factors(a)
    values, vectors = run(cotan.eigh, a.mT @ a)
    assert_near(vectors * values[:, None], wide(a.mT @ a) @ vectors)


@in_both_types
@pytest.mark.parametrize("n", [4, 40])
@pytest.mark.parametrize("power", [-0.8, 0.8])
def test_matrices_whose_squares_are_out_of_range(dtype, n, power):
    a = definite(dtype, 3, n) * np.finfo(dtype).max ** dtype(power)
    check_factors(a)
    assert_near(run(cotan.eigh, a)[0], np.linalg.eigvalsh(wide(a)))


@in_both_types
@pytest.mark.parametrize("n", [3, 20, 40, 520])
def test_a_bad_matrix_spoils_only_itself(dtype, n):
    def results_of(a):
        return cotan.inv(a), cotan.cholesky(a), cotan.det(a), *cotan.eigh(a), *cotan.qr(a), *reduced_svd(a)

    good = definite(dtype, 3, n)
    expected = run(results_of, good)
    for flaw, spoiled in (np.nan, 10), (np.inf, 10), ("zero column", 2), ("ones", 2), ("zeros", 2), ("indefinite", 0):
        a = good.copy()
        if flaw == "zero column":
            a[1, 1] = a[1, :, 1] = 0
        elif flaw == "indefinite":
            a[1, -1, -1] = -1
        elif isinstance(flaw, str):
            a[1] = flaw == "ones"
        else:
            a[1, 1, 1] = flaw
        results = run(results_of, a)
        for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            assert_near(result[::2], wanted[::2])
            is_spoiled = index < spoiled or index == 1
            assert (np.isnan if is_spoiled else np.isfinite)(result[1]).all(), (flaw, index)
        assert spoiled != 2 or results[2][1] == 0


def as_pairs(z):
    return np.stack([z.real, z.imag], -1)


@in_both_types
@pytest.mark.parametrize(
    ("rows", "n"), [(3, 1), (3, 2), (70_000, 7), (5, 254), (5, 1009), (3, 4096), (2, 100_003), (1, 1 << 20)]
)
def test_transforms(dtype, rows, n):
    def transformed(x, z, bins):  # the operands are read again, in case cuFFT has written to them
        results = cotan.rfft(x), cotan.fft(z), cotan.ifft(z), cotan.irfft(bins, n=n)
        return *results, cotan.irfft(results[0], n=n) - 2 * x, cotan.rfft(results[3]) + bins

    x, z, bins = normal(dtype, rows, n), normal(dtype, rows, n, 2), normal(dtype, rows, n // 2 + 1, 2)
    signal = np.fft.irfft(bins @ [1, 1j], n)
    spectra = [np.fft.rfft(wide(x)), np.fft.fft(z @ [1, 1j]), np.fft.ifft(z @ [1, 1j])]
    expected = [*map(as_pairs, spectra), signal, -x, as_pairs(np.fft.rfft(signal)) + bins]
    results = run(transformed, x, z, bins)
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, 30)
    assert not results[0][:, 0, 1].any() and (n % 2 or not results[0][:, -1, 1].any())


@in_both_types
@pytest.mark.parametrize("n", [7, 64, 254, 1009, 2018, 3**9, 2 * 3**9, 20_011, 40_022, 1 << 16])
def test_a_transform_reads_neither_other_rows_nor_the_imaginary_parts_that_must_be_zero(dtype, n):
    x, bins = normal(dtype, 6, n), normal(dtype, 6, n // 2 + 1, 2)
    expected = as_pairs(np.fft.rfft(wide(x))), np.fft.irfft(bins @ [1, 1j], n)
    x[1::2] = bins[1::2] = bins[:, 0, 1] = np.nan
    if n % 2 == 0:
        bins[:, -1, 1] = np.nan
    for result, wanted in zip(run(lambda x, z: [cotan.rfft(x), cotan.irfft(z, n=n)], x, bins), expected, strict=True):
        assert_near(result[::2], wanted[::2], 30)


def smoothed(m, a):
    """Has work before, between and after calls that no graph can hold."""
    a = m.cholesky(a + m.inv(a)) * 2
    return m.eigh(a @ m.transpose(a))[0] + m.irfft(m.rfft(a[0]))


class Numpy:
    cholesky, inv, eigh, transpose = map(
        staticmethod, [np.linalg.cholesky, np.linalg.inv, np.linalg.eigh, np.transpose]
    )
    rfft, irfft = staticmethod(np.fft.rfft), staticmethod(np.fft.irfft)


@pytest.mark.parametrize("n", [4, 130])
def test_a_loop_may_hold_them(n):
    matrices = definite(np.float64, 5, n)

    def total(matrices):
        return cotan.scan(lambda sum, a: (sum + smoothed(cotan, a), None), matrices[0, 0] * 0, matrices)[0]

    assert_near(run(total, matrices), sum(smoothed(Numpy, a) for a in matrices))


def test_threads_compile_and_run_at_once_and_a_profile_has_each_library():
    def work(thread):
        a = definite(np.float64, 1, 40 + thread // 2 * 2)[0] * (1 + thread)
        for _ in range(10):
            assert_near(np.asarray(func.run_on(DEVICE, {"a": a})[0]), smoothed(Numpy, a))

    func = cotan.Func("f", lambda g: smoothed(cotan, g.input("a", ["n", "n"], "f64")))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    steps = cotan.profile(func, DEVICE, {"a": np.eye(40)}).steps
    for library in "cuBLAS", "cuSOLVER", "cuFFT":
        assert any(f"({library})" in step.kernel and step.seconds > 0 for step in steps)
