"""Each row of tests/conformance/numerics_rows.cpp, written again in JAX."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logsumexp


def knots(gaps):
    return gaps + jnp.arange(gaps.size)


TWINS = {
    "asin_and_acos": lambda x: jnp.concatenate([jnp.asin(x), jnp.acos(x)]),
    "sinh_and_cosh": lambda x: jnp.concatenate([jnp.sinh(x), jnp.cosh(x)]),
    "inverse_hyperbolic": lambda x, y, z: jnp.asinh(x) * jnp.acosh(y) * jnp.atanh(z),
    "atan2": jnp.atan2,
    "lgamma": lambda *x: lax.lgamma(jnp.concatenate(x)),
    "logsumexp": lambda x: logsumexp(x, (0, 2)),
    "logsumexp_weighted": lambda x, b: logsumexp(x, -1, b, keepdims=True),
    "einsum": lambda *x: jnp.einsum("...ij,...jj,jk->k...i", *x),
    "top_k": lambda x: lax.top_k(x * x, 3)[0],
    "searchsorted": lambda v, gaps: jnp.searchsorted(knots(gaps), v, "right").astype("int64"),
    "interp": lambda x, gaps, fp: jnp.interp(x, knots(gaps), fp, left=2.0),
}
