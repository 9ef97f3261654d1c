"""Finds the rates at which hares and lynxes breed and die from noisy counts of both, through the ODE's solver."""

import cotan
import numpy as np
from numpy.typing import ArrayLike

STEP, STEPS = 0.05, 200
TRUTH: dict[str, ArrayLike] = {"birth": 1.1, "predation": 0.4, "growth": 0.1, "death": 0.4, "start": [10, 5]}
GUESS: dict[str, ArrayLike] = {"birth": 0.9, "predation": 0.3, "growth": 0.15, "death": 0.5, "start": [8, 4]}


def populations(g: cotan.Graph) -> cotan.Value:
    """The Lotka-Volterra equations, solved by Runge-Kutta."""
    birth, predation, growth, death, start = (g.param(name, np.shape(GUESS[name]), "f64") for name in GUESS)

    def slope(y: cotan.Value) -> cotan.Value:
        hares, lynxes = y[0], y[1]
        return y * cotan.stack([birth - predation * lynxes, growth * hares - death])

    def advance(y: cotan.Value, _: None) -> tuple[cotan.Value, cotan.Value]:
        k1 = slope(y)
        k2 = slope(y + STEP / 2 * k1)
        k3 = slope(y + STEP / 2 * k2)
        k4 = slope(y + STEP * k3)
        return y + STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4), y

    history: cotan.Value = cotan.scan(advance, start, length=STEPS)[1]
    return history


model = cotan.Func("populations", populations)
exact = model.with_params(TRUTH).run()[0].numpy()
counts = exact * np.random.default_rng(0).lognormal(sigma=0.05, size=exact.shape)

misfit = cotan.Func("misfit", lambda g: cotan.log(model.call(g)[0] / counts)).with_params(GUESS)
fit = cotan.levenberg_marquardt(misfit, on_step=lambda at: print(f"step {at.steps}: loss {at.loss:.4f}"))

print("converged" if fit.converged else fit.status)
for name, truth in TRUTH.items():
    print(f"{name:10} {fit.values[name].numpy().round(3)}, truly {truth!r}")
