"""Models of the kind that people fit, each written once for cotan and for JAX.

A loss takes the library's functions as `m`, and its arrays by name. Those in `fitted` are differentiated.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = Any
Arrays = dict[str, Array]


class Model(NamedTuple):
    description: str
    loss: Callable[..., Array]
    fitted: Arrays
    data: Arrays


def transistor(points: int) -> Model:
    """The EKV model of a MOSFET's current, against measurements on a logarithmic scale."""

    def loss(m: Any, threshold: Array, slope: Array, gain: Array, early: Array, **data: Array) -> Array:
        def inversion(volts: Array) -> Array:
            root = m.log1p(m.exp(volts / (2 * 0.02585)))
            return root * root

        pinch_off = (data["gate"] - threshold) / slope
        current = gain * (inversion(pinch_off) - inversion(pinch_off - data["drain"])) * (1 + early * data["drain"])
        error = m.log(current) - data["measured"]
        return m.mean(error * error)

    random = np.random.default_rng(0)
    data = {"gate": random.uniform(0, 1.8, points), "drain": random.uniform(0.05, 1.8, points)}
    fitted = {"threshold": 0.45, "slope": 1.3, "gain": 1e-6, "early": 0.08}
    return Model(f"A transistor's curves, {points:,} points", loss, fitted, data | {"measured": data["gate"] * 8 - 20})


def mlp(rows: int, widths: list[int]) -> Model:
    layers = range(len(widths) - 1)

    def loss(m: Any, x: Array, y: Array, **weights: Array) -> Array:
        for layer in layers:
            x = (m.tanh(x) if layer else x) @ weights[f"w{layer}"] + weights[f"b{layer}"]
        return m.mean((x - y) * (x - y))

    random = np.random.default_rng(0)
    fitted = {f"w{i}": random.normal(0, widths[i] ** -0.5, widths[i : i + 2]) for i in layers}
    fitted |= {f"b{i}": random.normal(0, 0.1, widths[i + 1]) for i in layers}
    data = {"x": random.normal(size=(rows, widths[0])), "y": random.normal(size=(rows, widths[-1]))}
    return Model(f"An MLP of {'-'.join(map(str, widths))}, {rows:,} rows", loss, fitted, data)


def predators(steps: int, trajectories: tuple[int, ...]) -> Model:
    """Lotka and Volterra's equations, by the classic Runge-Kutta method."""
    dt = 0.005

    def loss(m: Any, birth: Array, catch: Array, death: Array, growth: Array, **data: Array) -> Array:
        def rates(prey: Array, hunters: Array) -> tuple[Array, Array]:
            return birth * prey - catch * prey * hunters, growth * prey * hunters - death * hunters

        def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            x, y = state
            x1, y1 = rates(x, y)
            x2, y2 = rates(x + dt / 2 * x1, y + dt / 2 * y1)
            x3, y3 = rates(x + dt / 2 * x2, y + dt / 2 * y2)
            x4, y4 = rates(x + dt * x3, y + dt * y3)
            return (x + dt / 6 * (x1 + 2 * x2 + 2 * x3 + x4), y + dt / 6 * (y1 + 2 * y2 + 2 * y3 + y4)), x

        error = m.scan(step, (data["prey"], data["hunters"]), None, length=steps)[1] - data["counted"]
        return m.mean(error * error)

    random = np.random.default_rng(0)
    shapes = {"prey": trajectories, "hunters": trajectories, "counted": (steps, *trajectories)}
    data = {name: random.uniform(1, 3, shape) for name, shape in shapes.items()}
    fitted = {"birth": 1.5, "catch": 1.0, "death": 3.0, "growth": 1.0}
    count = f"{trajectories[0]} trajectories" if trajectories else "one trajectory"
    return Model(f"{steps:,} Runge-Kutta steps, {count}", loss, fitted, data)


def pendulum(steps: int) -> Model:
    """A damped pendulum, by the semi-implicit Euler method. A step is so short that XLA compiles both loops whole."""
    dt = 0.005

    def loss(m: Any, gravity: Array, damping: Array, angle: Array, speed: Array, seen: Array) -> Array:
        def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            angle, speed = state
            speed = speed - dt * (gravity * m.sin(angle) + damping * speed)
            return (angle + dt * speed, speed), angle

        error = m.scan(step, (angle, speed), None, length=steps)[1] - seen
        return m.mean(error * error)

    data = {"angle": 1.0, "speed": 0.0, "seen": np.cos(3 * dt * np.arange(steps))}
    return Model(f"{steps:,} short steps of a pendulum", loss, {"gravity": 9.81, "damping": 0.3}, data)


def circuits(count: tuple[int, ...], nodes: int) -> Model:
    """The voltages that given currents cause in networks of conductances."""

    def loss(m: Any, conductances: Array, currents: Array, volts: Array) -> Array:
        error = m.solve(conductances, currents) - volts
        return m.mean(error * error)

    random = np.random.default_rng(0)
    fitted = {"conductances": random.normal(size=(*count, nodes, nodes)) + 3 * nodes**0.5 * np.eye(nodes)}
    data = {name: random.normal(size=(*count, nodes, 1)) for name in ("currents", "volts")}
    systems = f"{count[0]:,} solves" if count else "A solve"
    return Model(f"{systems} of {nodes} unknowns", loss, fitted, data)


def spectrum(signals: int, samples: int) -> Model:
    """The logarithmic power spectra of damped oscillations."""

    def loss(m: Any, decay: Array, frequency: Array, times: Array, measured: Array) -> Array:
        error = m.log1p(m.power_spectrum(m.exp(-decay * times) * m.sin(frequency * times))) - measured
        return m.mean(error * error)

    random = np.random.default_rng(0)
    fitted = {"decay": random.uniform(1, 5, (signals, 1)), "frequency": random.uniform(50, 3000, (signals, 1))}
    data = {"times": np.linspace(0, 1, samples), "measured": random.uniform(0, 1, (signals, samples // 2 + 1))}
    return Model(f"{signals} spectra of {samples:,} samples", loss, fitted, data)


MODELS: dict[str, Callable[[], Model]] = {
    "elementwise": lambda: transistor(100_000),
    "mlp": lambda: mlp(1024, [16, 128, 128, 1]),
    "ode": lambda: predators(2000, ()),
    "odes": lambda: predators(2000, (256,)),
    "pendulum": lambda: pendulum(2000),
    "solve": lambda: circuits((), 512),
    "solves": lambda: circuits((1000,), 8),
    "spectrum": lambda: spectrum(32, 4096),
}
