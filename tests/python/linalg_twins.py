"""The rows of the conformance table for linear algebra, written again in JAX, with cotan's signs."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax_twins import joined


def spread(x, alternates=True):
    place = np.arange(x.shape[-1])
    return x + np.eye(*x.shape[-2:]) * (place * 2 + 3) * (-1 if alternates else 1) ** place


def shuffled(x):
    return jnp.flip(spread(x), -2)


def leading_signs(vectors):
    return jnp.sign(jnp.take_along_axis(vectors, jnp.argmax(jnp.abs(vectors), -2, keepdims=True), -2))


def qr(a):
    q, r = jnp.linalg.qr(a)
    signs = jnp.sign(jnp.diagonal(r, 0, -2, -1))
    return q * signs[..., None, :], r * signs[..., None]


def eigh(x):
    values, vectors = jnp.linalg.eigh(spread(x))
    return joined(values, vectors * leading_signs(vectors))


def svd(x):
    u, s, vh = jnp.linalg.svd(spread(x), full_matrices=False)
    return joined(u * leading_signs(u), s, vh * leading_signs(u).mT)


def lstsq(a, b):
    solution, residuals, _, values = jnp.linalg.lstsq(spread(a), b)
    return joined(solution, residuals, values)


TWINS = {
    "solve": lambda a, b: jnp.linalg.solve(shuffled(a), b),
    "solve_vector": lambda a, b: jnp.linalg.solve(shuffled(a), b),
    "solve_triangular": lambda a, b: joined(
        solve_triangular(spread(a), b), solve_triangular(a, b, trans=1, lower=True, unit_diagonal=True)
    ),
    "inv": lambda a: jnp.linalg.inv(shuffled(a)),
    "det": lambda a: jnp.linalg.det(shuffled(a) * 0.25),
    "slogdet": lambda a: joined(*jnp.linalg.slogdet(shuffled(a))),
    "cholesky": lambda a: jnp.linalg.cholesky(spread(a, alternates=False)),
    "qr": lambda a: joined(*qr(spread(a)), *qr(spread(a).mT)),
    "eigh": eigh,
    "svd": svd,
    "lstsq": lstsq,
}
