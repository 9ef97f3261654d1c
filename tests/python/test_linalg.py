"""Linear algebra against NumPy: conventions, sizes that take the blocked kernels, and what is singular.

The conformance table holds values and derivatives at ordinary matrices to JAX.
"""

import cotan
import numpy as np
import onnxruntime
import pytest

COUNTING = np.arange(1.0, 10).reshape(3, 3)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def traced(build, arrays):
    def builder(g):
        results = build(*(g.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)))
        return list(results) if isinstance(results, tuple) else results

    return cotan.Func("linalg", builder), {f"x{i}": x for i, x in enumerate(arrays)}


def run(build, *arrays, session="cpu", transform=lambda func: func):
    func, feeds = traced(build, arrays)
    results = [result.numpy() for result in transform(func).run_on(session, feeds)]
    return results if len(results) > 1 else results[0]


def gradient(build, *arrays):
    return run(lambda *x: cotan.sum(build(*x)), *arrays, transform=lambda func: func.grad("x0"))


def assert_close(actual, expected, tolerance=1e-10):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_slope(build, a, *rest):
    """The gradient agrees with a central difference."""
    direction = normal(*a.shape, seed=9)
    above, below = (run(build, a + step * direction, *rest).sum() for step in (1e-6, -1e-6))
    assert_close((gradient(build, a, *rest) * direction).sum(), (above - below) / 2e-6, 1e-6)


def assert_orthonormal(columns):
    assert_close(columns.mT @ columns, np.eye(columns.shape[-1]) + np.zeros((*columns.shape[:-2], 1, 1)), 1e-13)


def with_values(rows, values):
    left, right = (np.linalg.qr(normal(size, len(values), seed=i))[0] for i, size in enumerate([rows, len(values)]))
    return left * values @ right.T


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 1), (1,)),
        ((4, 3, 3), (3,)),
        ((3, 3), (2, 4, 3, 5)),
        ((2, 1, 3, 3), (4, 3, 1)),
        ((300, 7, 7), (300, 7, 2)),
        ((3, 17, 17), (3, 17, 43)),
        ((131, 131), (131,)),
        ((0, 3, 3), (3, 2)),
        ((2, 0, 0), (0, 2)),
        ((3, 3), (3, 0)),
    ],
)
def test_solve_inv_and_determinants_are_numpys(a, b):
    a, b = normal(*a), normal(*b)
    actual = run(lambda a, b: (cotan.solve(a, b), cotan.inv(a), cotan.det(a), *cotan.slogdet(a)), a, b)
    expected = [np.linalg.solve(a, b), np.linalg.inv(a), np.linalg.det(a), *np.linalg.slogdet(a)]
    for own, theirs in zip(actual, expected, strict=True):
        assert_close(own, theirs, 1e-8)


def test_an_array_or_a_list_may_be_the_other_operand():
    a, b = normal(3, 3), [0.1, 0.2, 0.3]
    assert_close(run(lambda a: cotan.solve(a, b), a), np.linalg.solve(a, b), 1e-13)
    assert_close(run(lambda b: cotan.lstsq(a, b)[0], np.array(b)), np.linalg.solve(a, b), 1e-13)


@pytest.mark.parametrize(("trans", "lower", "unit"), [(0, False, False), ("T", False, True), (True, True, False)])
def test_solve_triangular_reads_one_triangle(trans, lower, unit):
    a, b = normal(2, 37, 37) / 9 + 2 * np.eye(37), normal(2, 37)
    is_read = np.tri(37, k=-unit, dtype=bool) if lower else np.tri(37, k=-unit, dtype=bool).T
    x = run(lambda a, b: cotan.solve_triangular(a, b, trans, lower, unit), np.where(is_read, a, np.nan), b)
    triangle = a * is_read + unit * np.eye(37)
    assert_close(np.matvec(triangle.mT if trans else triangle, x), b)


@pytest.mark.parametrize("size", [0, 1, 16, 17, 150])
def test_cholesky_is_numpys(size):
    a = normal(2, size, size) @ normal(2, size, size).mT + np.eye(size)
    assert_close(run(cotan.cholesky, a), np.linalg.cholesky(a))
    upper = run(lambda a: cotan.cholesky(a, upper=True, symmetrize_input=False), np.triu(a))
    assert_close(upper, np.linalg.cholesky(a).mT)


HARD = {
    "tall": normal(2, 9, 4),
    "wide": normal(2, 4, 9),
    "large": normal(70, 67),
    "one column": normal(5, 1),
    "no columns": normal(3, 0),
    "no rows": normal(2, 0, 3),
    "zeros": np.zeros((4, 3)),
    "ones": np.ones((40, 40)),
    "nilpotent": np.eye(6, k=1),
    "zeros on top": np.eye(6, 3, k=-3),
    "low rank": normal(40, 3) @ normal(3, 30),
    "clustered": with_values(40, np.repeat([1, 1 + 1e-15, 1e-8, 0], 8)),
    "graded": with_values(30, np.logspace(0, -20, 30)),
}


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("full", [False, True])
def test_qr_and_svd_rebuild_the_matrix(name, full):
    a, kept = HARD[name], min(HARD[name].shape[-2:])
    mode = "complete" if full else "reduced"
    q, r, u, s, vh = run(lambda a: (*cotan.qr(a, mode), *cotan.svd(a, full)), a)
    assert [x.shape for x in (q, r, u, s, vh)] == [x.shape for x in (*np.linalg.qr(a, mode), *np.linalg.svd(a, full))]
    for columns in (q, u, vh.mT):
        assert_orthonormal(columns)
    assert_close(q @ r, a, 1e-12)
    assert (r == np.triu(r)).all() and (np.diagonal(r, 0, -2, -1) >= 0).all()
    assert_close(u[..., :kept] * s[..., None, :] @ vh[..., :kept, :], a, 1e-12)
    assert_close(s, np.linalg.svdvals(a), 1e-12)


@pytest.mark.parametrize("name", HARD)
def test_eigh_rebuilds_the_matrix(name):
    a = HARD[name] @ HARD[name].mT
    values, vectors = run(lambda a: cotan.eigh(a, "U"), np.triu(a))
    assert_orthonormal(vectors)
    assert_close(vectors * values[..., None, :] @ vectors.mT, a)
    assert_close(values, np.linalg.eigvalsh(a))


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_values_alone_are_right_at_any_scale(scale):
    a = normal(6, 6) + normal(6, 6).T
    w, s, r = run(lambda a: (cotan.eigh(a)[0], cotan.svd(a, compute_uv=False), cotan.qr(a, "r")), a * scale)
    assert_close(w / scale, np.linalg.eigvalsh(a))
    assert_close(s / scale, np.linalg.svdvals(a))
    assert_close(abs(r) / scale, abs(np.linalg.qr(a, "r")))


def test_the_first_of_equally_large_elements_is_positive():
    a = np.array([[2.0, 1], [1, 2]])
    vectors, u = run(lambda a: (cotan.eigh(a).eigenvectors, cotan.svd(a).U), a)
    assert_close(vectors * 2**0.5, [[1, 1], [-1, 1]])
    assert_close(u * 2**0.5, [[1, 1], [1, -1]])


@pytest.mark.parametrize(
    ("name", "rcond"), [("large", None), ("low rank", None), ("zeros", None), ("no columns", None), ("graded", 0.01)]
)
def test_lstsq_is_numpys(name, rcond):
    for a in (HARD[name], HARD[name].T):
        b = normal(len(a))
        x, residuals, rank, values = run(lambda a, b: cotan.lstsq(a, b, rcond), a, b)
        expected = np.linalg.lstsq(a, b, rcond)
        assert_close(x, expected[0])
        assert_close(residuals, [np.sum((a @ x - b) ** 2)])
        assert rank == expected[2]
        assert_close(values, expected[3])


def singular_matrices(size):
    product = normal(40, size, size - 1) @ normal(40, size - 1, size, seed=1)
    weights = abs(normal(40, size, size))
    pattern = normal(40, size, size, seed=2)
    pattern[:, :2, 1:] = 0  # two rows with one column between them
    order = np.random.default_rng(0).permutation(size)
    scaled = product * 10 ** (2 * normal(40, size, 1))
    return np.concatenate(
        [product, scaled, scaled.mT, np.eye(size) * weights.sum(-1)[..., None] - weights, pattern[..., order]]
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [3, 6, 30])
def test_only_the_singular_matrices_of_a_batch_give_nan(size, dtype):
    a = np.concatenate([normal(1, size, size), singular_matrices(size)]).astype(dtype)
    b = normal(size).astype(dtype)
    x, inverse, sign, logarithm = run(lambda a, b: (cotan.solve(a, b), cotan.inv(a), *cotan.slogdet(a)), a, b)
    for result in (x, inverse, gradient(cotan.solve, a, b), gradient(lambda a: cotan.slogdet(a)[1], a)):
        assert np.isfinite(result[0]).all() and np.isnan(result[1:]).all()
    assert abs(sign[0]) == 1 and (sign[1:] == 0).all() and (logarithm[1:] == -np.inf).all()


@pytest.mark.parametrize("session", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_pivot_of_rounding_noise_gives_nan(dtype, session):
    a = np.stack([COUNTING, np.zeros((3, 3)), np.ones((3, 3))]).astype(dtype)
    assert np.isnan(run(cotan.inv, a, session=session)).all()
    assert np.isnan(run(cotan.cholesky, np.concatenate([a, a @ a.mT]), session=session)).all()
    assert np.isnan(run(cotan.solve_triangular, np.diag([1, 0, 1]).astype(dtype), a[0], session=session)).all()


@pytest.mark.parametrize("size", [3, 40])
def test_cholesky_of_a_semi_definite_or_indefinite_matrix_is_nan(size):
    thin = normal(50, size, size - 1)
    a = thin @ thin.mT + np.eye(size) * np.array([1e-9, -1] + [0] * 48)[:, None, None]
    lower = run(cotan.cholesky, a)
    assert np.isfinite(lower[0]).all() and np.isnan(lower[1:]).all()


@pytest.mark.parametrize(("rows", "columns"), [(1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize("is_kept", [True, np.tri(7), normal(60, 7, 7, seed=1) > 0.7], ids=["full", "lower", "sparse"])
def test_badly_scaled_matrices_solve(rows, columns, is_kept):
    scales = 10 ** (8 * normal(2, 60, 7).clip(-2.5, 2.5))
    left, right = scales[0] ** rows, scales[1] ** columns
    a, x = normal(60, 7, 7) * is_kept + 8 * np.eye(7), normal(60, 7, 1)
    found = run(cotan.solve, left[..., None] * a * right[:, None], left[..., None] * (a @ x))
    assert_close(found * right[..., None], x, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_tiny_diagonal_element_is_no_zero(dtype):
    a = np.diag([1e-20, 1]).astype(dtype)
    inverse, lower = run(lambda a: (cotan.inv(a), cotan.cholesky(a)), a)
    np.testing.assert_allclose(inverse, np.diag([1e20, 1]), rtol=1e-6)
    np.testing.assert_allclose(lower, np.diag([1e-10, 1]), rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1e32])
def test_an_ill_conditioned_matrix_solves_at_any_scale(scale):
    a, b = ((x * scale).astype(np.float32) for x in (with_values(4, [1, 1, 1, 1e-4]), normal(4) / 1e4))
    assert_close(run(cotan.solve, a, b), np.linalg.solve(a.astype(float), b), 1e-2)


def test_transposes_are_spelled_as_in_numpy():
    a = normal(2, 3, 4)
    for own, theirs in zip(run(lambda a: (a.T, a.mT, a[0, 0].T), a), [a.T, a.mT, a[0, 0]], strict=True):
        assert_close(own, theirs, 0)


def test_hilberts_matrix_solves_up_to_11_rows():
    solves = [np.isfinite(run(cotan.inv, 1 / (np.arange(n) + np.arange(n)[:, None] + 1))).all() for n in (11, 12)]
    assert solves == [True, False]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("size", [3, 20])
def test_a_number_that_is_not_finite_spoils_its_matrix_alone(size, bad):
    def everything(a):
        solved = cotan.inv(a), cotan.solve_triangular(a, a), cotan.det(a), *cotan.slogdet(a), cotan.lstsq(a, a)[0]
        return *solved, cotan.cholesky(a), *cotan.qr(a), *cotan.eigh(a), *cotan.svd(a)

    a = normal(3, size, size) + size * np.eye(size)
    a[1, 0, 0] = a[2, 0, -1] = bad
    for result in run(everything, a):
        assert np.isfinite(result[0]).all() and np.isnan(result[1:]).all()


@pytest.mark.parametrize("a", [COUNTING, np.ones((3, 3)), np.zeros((3, 3)), np.eye(3, k=1), np.diag([0.0, 2, 3])])
def test_the_gradient_of_a_singular_determinant_is_the_cofactors(a):
    assert_close(gradient(cotan.det, a), np.cross(np.roll(a, -1, 0), np.roll(a, -2, 0)))
    assert np.isnan(run(cotan.det, a, transform=lambda func: func.grad("x0").grad("x0"))).all()


def test_repeated_values_have_gradients():
    a = 2 * np.eye(4)
    assert_close(gradient(lambda a: cotan.eigh(a)[0] ** 2, a), 2 * a)
    assert_close(gradient(lambda a: cotan.svd(a).S ** 2, a[:3]), 2 * a[:3])
    for rcond in (None, 1e-3):
        assert_slope(lambda a, b, rcond=rcond: cotan.lstsq(a, b, rcond)[0], a[:, :3].copy(), normal(4))


def test_lstsq_has_gradients_where_it_drops_values():
    assert_slope(lambda a, b: cotan.lstsq(a, b, 0.3)[0], with_values(5, [3, 2, 0.5]), normal(5))
    assert_slope(lambda a, right, b: cotan.lstsq(a @ right, b, 1e-9)[0], normal(6, 2), normal(2, 5), normal(6))


def test_square_forms_have_gradients():
    assert_slope(lambda a, weights: cotan.qr(a, "complete").Q * weights, normal(5, 2), normal(5, 5))
    assert_slope(lambda a, weights: cotan.svd(a).Vh * weights, normal(2, 5), normal(5, 5))


def test_a_scan_solves_with_gradients():
    def filtered(a, xs):
        def step(state, x):
            following = cotan.solve(a, state + x)
            return following, cotan.eigh(a * following)[0]

        return cotan.scan(step, xs[0], xs)[1]

    assert_slope(filtered, normal(3, 3) + 3 * np.eye(3), normal(5, 3))


@pytest.mark.parametrize("readings", [1, 2, 9])
def test_a_kalman_filter_has_a_gradient(readings):
    """The backward scan computes a part of the test for singular matrices again."""
    moves, reads = np.array([[1, 0.1], [0, 1]]), normal(readings, 2)

    def misfit(noise, ys):
        def step(state, y):
            mean, spread = moves @ state[0], moves @ state[1] @ moves.T + noise @ noise.T
            expected, surprise = reads @ spread @ reads.T + np.eye(readings), y - reads @ mean
            gain = cotan.solve(expected, reads @ spread).T
            loss = cotan.sum(surprise * cotan.solve(expected, surprise)) + cotan.slogdet(expected)[1]
            return (mean + gain @ surprise, spread - gain @ reads @ spread), loss

        return cotan.scan(step, (noise[:, :1], noise @ noise.T), ys)[1]

    assert_slope(misfit, normal(2, 2), normal(50, readings, 1))


def test_a_mixed_policy_keeps_the_product_that_makes_a_matrix():
    points, b = normal(30, 3).astype(np.float32), normal(30).astype(np.float32)
    jitter, session = np.eye(30) / 100, cotan.Session("cpu", policy="mixed")
    x = run(lambda points, b: cotan.solve(points @ points.T + jitter, b), points, b, session=session)
    assert_close(x, np.linalg.solve(points @ points.T + jitter, b), 1e-2)


@pytest.mark.parametrize("policy", ["mixed", "mixed-bf16"])
def test_a_mixed_policy_keeps_f32(policy):
    a, b = normal(9, 4).astype(np.float32), normal(9, 2).astype(np.float32)
    func = cotan.Func("fit", lambda g: cotan.lstsq(g.param("a", a), g.input("b", b.shape))[0])
    (x,) = func.run_on(cotan.Session("cpu", policy=policy), {"b": b})
    assert_close(x.numpy(), np.linalg.lstsq(a, b)[0], 1e-5)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda a: cotan.inv(a[:2]), "inv: needs square matrices"),
        (lambda a: cotan.svd(a[0]), "svd: needs matrices"),
        (lambda a: cotan.det(cotan.cast(a, "i32")), "det: needs floats"),
        (lambda a: cotan.solve(a, a[:2]), "has 3 rows, but the right side"),
        (lambda a: cotan.lstsq(a, cotan.cast(a, "f32")), "types differ"),
        (lambda a: cotan.lstsq(a, a, np.nan), "rcond is nan"),
        (lambda a: cotan.qr(a, "raw"), "must be one of: reduced complete r"),
    ],
)
def test_mistakes_are_named(build, words):
    with pytest.raises(cotan.Error, match=words):
        run(build, COUNTING)


def test_only_the_determinant_is_saved_as_onnx(tmp_path):
    a = normal(2, 4, 4).astype(np.float32)
    func, feeds = traced(cotan.det, [a])
    cotan.save_onnx(func, tmp_path / "det.onnx")
    assert_close(onnxruntime.InferenceSession(tmp_path / "det.onnx").run(None, feeds)[0], np.linalg.det(a), 1e-5)
    with pytest.raises(cotan.Error, match="no linear algebra .* solve, inv"):
        cotan.save_onnx(traced(cotan.inv, [a])[0], tmp_path / "inv.onnx")


@pytest.mark.parametrize("device", ["gpu", "metal", "mlx", "ane"])
def test_a_device_without_linear_algebra_names_the_function(device):
    func, feeds = traced(lambda a: cotan.lstsq(a, a)[0], [COUNTING.astype(np.float32)])
    assert not cotan.supports(device, "svd")
    assert "lstsq" in cotan.first_unsupported_op(device, func.graph(feeds)).reason
