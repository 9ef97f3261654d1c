"""L-BFGS and Levenberg-Marquardt find known optima, and say truly why they ended."""

import gc
import os
import runpy
import signal
import threading
from pathlib import Path

import cotan
import numpy as np
import pytest
from cotan import FitStatus, exp, stack

CPU = cotan.Session("cpu", threads=1)
METHODS = pytest.mark.parametrize("method", [cotan.lbfgs, cotan.levenberg_marquardt], ids=["lbfgs", "marquardt"])
TIMES = np.arange(1, 11) / 10
VOLTS = np.linspace(0.4, 0.7, 20)


def rosenbrock(x):
    return cotan.concat([10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]])


def powell_singular(x):
    return stack([x[0] + 10 * x[1], 5**0.5 * (x[2] - x[3]), (x[1] - 2 * x[2]) ** 2, 10**0.5 * (x[0] - x[3]) ** 2])


def diode(x):
    return cotan.log(x[0] * cotan.expm1(VOLTS / x[1]) + VOLTS / x[2]) - np.log(
        2e-14 * np.expm1(VOLTS / 0.03) + VOLTS / 5e5
    )


def meyer(x):
    ohms = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744, 8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872]
    return x[0] * exp(x[1] / (np.arange(50, 130, 5) + x[2])) - ohms


def wood(x):
    pairs = [10 * (x[1] - x[0] ** 2), 1 - x[0], 90**0.5 * (x[3] - x[2] ** 2), 1 - x[2]]
    return stack([*pairs, 10**0.5 * (x[1] + x[3] - 2), (x[1] - x[3]) / 10**0.5])


def saturation(x):
    """It has a plateau where the rate is high."""
    return x[0] * -cotan.expm1(-x[1] * np.arange(1, 7)) + 200 * np.expm1(-0.5 * np.arange(1, 7))


def brown_dennis(x):
    t = np.arange(1, 21) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


# Residuals, a start and the optimum. Most are from More, Garbow and Hillstrom's collection.
PROBLEMS = {
    "rosenbrock": (rosenbrock, [-1.2, 1], [1, 1]),
    "long_rosenbrock": (rosenbrock, [0] * 20, [1] * 20),
    "brown_badly_scaled": (lambda x: stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2]), [1, 1], [1e6, 2e-6]),
    "powell_badly_scaled": (
        lambda x: stack([1e4 * x[0] * x[1] - 1, exp(-x[0]) + exp(-x[1]) - 1.0001]),
        [0, 1],
        [1.098159329699759e-5, 9.106146739867],
    ),
    "powell_singular": (powell_singular, [3, -1, 0, 1], [0] * 4),
    "beale": (lambda x: [1.5, 2.25, 2.625] - x[0] * (1 - stack([x[1], x[1] ** 2, x[1] ** 3])), [1, 1], [3, 0.5]),
    "jennrich_sampson": (
        lambda x: 2 + 20 * TIMES - exp(10 * TIMES * x[0]) - exp(10 * TIMES * x[1]),
        [0.3, 0.4],
        [0.2578252136, 0.2578252136],
    ),
    "diode": (diode, [1e-13, 0.04, 1e5], [2e-14, 0.03, 5e5]),
    "past_a_saddle": (wood, [-3, -1, -3, -1], [1] * 4),
    "beside_a_plateau": (saturation, [1, 1], [200, 0.5]),
    "on_a_plateau": (saturation, [10, 30], [200, 0.5]),
    "beside_nan": (lambda x: cotan.log(x) + 9, [5.0], [np.exp(-9)]),
    "from_near_overflow": (lambda x: exp(x) - 2, [40.0], [np.log(2)]),
}


def problem(method, residuals, start, dtype=np.float64):
    def build(g):
        values = residuals(g.param("x", np.array(start, dtype)))
        return cotan.sum(values * values) / 2 if method is cotan.lbfgs else values

    return cotan.Func("problem", build)


def solve(method, residuals, start, dtype=np.float64, **options):
    return method(problem(method, residuals, start, dtype), **{"session": CPU} | options)


@METHODS
@pytest.mark.parametrize("name", PROBLEMS)
def test_it_finds_the_optimum_and_knows_it_again(method, name):
    residuals, start, optimum = PROBLEMS[name]
    fit = solve(method, residuals, start)
    assert fit.converged, fit
    np.testing.assert_allclose(fit.values["x"], optimum, rtol=1e-6, atol=0 if any(optimum) else 1e-6)
    if any(optimum):  # else there is no scale by which to call it small
        again = method(fit.model, session=CPU)
        assert again.converged and again.steps <= 5, again


@METHODS
@pytest.mark.parametrize(
    "name", ["rosenbrock", "brown_badly_scaled", "diode", "past_a_saddle", "beside_a_plateau", "on_a_plateau"]
)
def test_tolerances_follow_the_float_type(method, name):
    residuals, start, optimum = PROBLEMS[name]
    fit = solve(method, residuals, start, np.float32)
    assert fit.converged and fit.values["x"].dtype == cotan.DType.F32, fit
    np.testing.assert_allclose(fit.values["x"], optimum, rtol=1e-3)


@METHODS
@pytest.mark.parametrize("start", [[0.02, 4000, 250], [0.01, 5000, 300]])
def test_a_narrow_valley_is_followed_to_its_end_in_f32(method, start):
    assert solve(method, meyer, start, np.float32).loss == pytest.approx(43.973, rel=0.02)


@METHODS
def test_a_valley_too_narrow_for_f32_is_not_taken_for_a_minimum(method):
    fit = solve(method, meyer, [2, 400_000, 25_000], np.float32)
    assert not fit.converged or fit.loss < 45, fit


def test_a_value_that_has_lost_its_effect_has_not_converged():
    fit = solve(cotan.levenberg_marquardt, lambda x: stack([x[0] - 3, 1 + exp(-x[1])]), [1, 1], np.float32)
    assert not fit.converged and fit.loss == pytest.approx(0.5)
    assert solve(cotan.levenberg_marquardt, lambda x: x[0] - [3, 4], [1, 1], np.float32).converged  # x[1] never had one


def test_a_value_whose_optimum_is_zero_is_not_on_a_plateau():
    for slope in 1, 1e-20:
        assert solve(cotan.levenberg_marquardt, lambda x: x[0] + x[1] * [-1, 0, 1] - [1, 4, 1], [1, slope]).converged


def test_large_residuals_do_not_make_it_crawl():
    fit = solve(cotan.levenberg_marquardt, brown_dennis, [25, 5, -5, -1], max_steps=200)
    assert fit.converged and fit.loss == pytest.approx(85822.2016 / 2, rel=1e-8)


@pytest.mark.parametrize("policy", ["mixed-bf16", "tf32"])
def test_a_policy_that_narrows_nothing_leaves_the_tolerances_alone(policy):
    def residuals(x):
        return cotan.rfft(cotan.solve([[2.0, 1], [1, 3]], exp(x))) - [[3, 1], [-1, 1]]

    plain, mixed = (
        solve(cotan.levenberg_marquardt, residuals, [0, 0], np.float32, session=session)
        for session in (CPU, CPU.with_policy(policy))
    )
    assert mixed.steps == plain.steps
    np.testing.assert_allclose(mixed.values["x"], np.log([4, 7]), rtol=1e-3)


@METHODS
def test_the_f64_policy_fits_an_f32_model_in_f64(method):
    wide = CPU.with_policy("f64")
    fit = solve(method, lambda x: x * x - 0.1, [1], np.float32, session=wide)
    assert fit.values["x"].item() == pytest.approx(0.1**0.5, rel=1e-11)
    assert abs(fit.model.run_on(wide)[0].item()) < 1e-11 and abs(fit.model.run_on(CPU)[0].item()) < 1e-7


@METHODS
@pytest.mark.parametrize("rows", [50, 2])
def test_noisy_data_gives_the_least_squares_solution_in_one_build(method, rows):
    random, builds = np.random.default_rng(0), []
    a, y = random.standard_normal((rows, 3)), random.standard_normal(rows)

    def build(g):
        builds.append(g.name)
        line = g.input("a", ["rows", 3], "f64") @ g.param("w", np.zeros(3)) + g.param("b", np.ones(()), trainable=False)
        residuals = line - g.input("y", ["rows"], "f64")
        return {"line": line, "misfit": cotan.sum(residuals**2) / 2 if method is cotan.lbfgs else residuals}

    fit = method(cotan.Func("line", build), {"a": a, "y": y}, output="misfit", session=CPU)
    assert fit.converged and list(fit.values) == ["w"] and len(builds) == 1
    best = a @ np.linalg.lstsq(a, y - 1)[0] + 1
    assert fit.loss == pytest.approx(((best - y) ** 2).sum() / 2, rel=1e-12, abs=1e-20)
    gc.collect()
    np.testing.assert_allclose(fit.model.run_on(CPU, {"a": a, "y": y})["line"], best, atol=1e-7)


@METHODS
def test_inputs_are_fitted_too_and_noise_is_held_still(method):
    def build(g):
        noise = cotan.random_uniform(cotan.noise_key(g, "noise"), [], "f64")
        return (g.input("x", [], "f64") - g.param("w", np.array(3.0)) - noise) ** (2 if method is cotan.lbfgs else 1)

    model = cotan.Func("f", build)
    fit = method(model, {"x": 0}, wrt="x", session=CPU)
    assert fit.converged and 3 < fit.values["x"].item() < 4
    assert abs(fit.model.run_on(CPU, fit.values | {"random/seed": 0})[0].item()) < 1e-10


@METHODS
def test_a_fit_that_fails_says_how(method):
    def wrong_slope(x):
        return cotan.custom_gradient(x - 3, [x], lambda _operands, _y, dy: [-dy])

    assert solve(method, rosenbrock, [-1.2, 1], max_steps=3)[3:5] == (FitStatus.OutOfSteps, 3)
    assert solve(method, cotan.log, [-1]).status == FitStatus.NotFinite
    assert solve(method, wrong_slope, [1]).status == FitStatus.Stalled
    at_a_wall = solve(method, lambda x: cotan.where(x > 2, np.nan, x - 3), [1])
    assert not at_a_wall.converged and at_a_wall.values["x"].item() == pytest.approx(2)
    at_a_kink = solve(method, lambda x: abs(x[:1] - x[1:] ** 2) * 10 + abs(1 - x[1:]) + 1, [-1.2, -1.3])
    assert not at_a_kink.converged or at_a_kink.loss == pytest.approx(0.5)


def test_a_loss_with_no_floor_does_not_converge():
    assert not cotan.lbfgs(cotan.Func("slope", lambda g: -g.param("x", np.ones(()))), session=CPU).converged


@METHODS
def test_looser_tolerances_end_sooner(method):
    residuals, start, _ = PROBLEMS["jennrich_sampson" if method is cotan.lbfgs else "from_near_overflow"]
    full = solve(method, residuals, start)
    for option in "gradient_tolerance", "step_tolerance":
        loose = solve(method, residuals, start, **{option: 0.01})
        assert loose.converged and loose.evaluations < full.evaluations


@METHODS
def test_progress_is_told_and_may_end_it(method):
    seen = []
    fit = solve(method, rosenbrock, [-1.2, 1], on_step=seen.append, should_stop=lambda: len(seen) == 4)
    assert fit.status == FitStatus.Stopped and [at.steps for at in seen] == [1, 2, 3, 4]
    assert seen[0].loss > seen[-1].loss == fit.loss and seen[-1].values["x"].tolist() == fit.values["x"].tolist()
    with pytest.raises(ZeroDivisionError):
        solve(method, rosenbrock, [-1.2, 1], on_step=lambda _: 1 / 0)
    with cotan.StopScope(lambda: True), pytest.raises(cotan.Error, match="stopped"):
        solve(method, rosenbrock, [-1.2, 1])


def test_ctrl_c_ends_it():
    timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        solve(cotan.lbfgs, rosenbrock, [0] * 100_000, max_steps=10**9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "must be one number"),
        ({"wrt": "y"}, 'no input or parameter "y"'),
        ({"wrt": ["x", "x"]}, "listed twice"),
        ({"wrt": "unset"}, "no value to start from"),
        ({"output": "loss"}, 'no output "loss"'),
        ({"step_tolerance": np.nan}, "a tolerance is nan"),
    ],
)
def test_a_mistake_is_named(options, message):
    model = cotan.Func("f", lambda g: g.param("x", np.ones(2)) + g.param("unset", [], "f64", trainable=False))
    with pytest.raises(cotan.Error, match=message):
        cotan.lbfgs(model, **options)


def test_the_example_recovers_the_rates_of_its_ode():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/fit_ode.py"))
    assert example["fit"].converged
    for name, truth in example["TRUTH"].items():
        np.testing.assert_allclose(example["fit"].values[name], truth, rtol=0.03)
