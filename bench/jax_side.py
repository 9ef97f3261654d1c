"""JAX's side of the training benchmarks: the whole step in one jit, with its buffers donated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from networks import LEARNING_RATE, NETWORKS, WEIGHT_DECAY, Array
from workloads import Arrays, Workload


class JaxLayers:
    """Images are NHWC, filters HWIO and matrices [in, out]. Batch norm keeps no running statistics."""

    def __init__(self, parameters: dict[str, Array]) -> None:
        self.parameters = parameters

    def weight(self, name: str, shape: tuple[int, ...]) -> Array:
        return self.parameters[name]

    def linear(self, x: Array, name: str, width: int) -> Array:
        return x @ self.parameters[f"{name}.weight"] + self.parameters[f"{name}.bias"]

    def conv(self, x: Array, name: str, channels: int, side: int, stride: int, has_bias: bool) -> Array:
        w, padding = self.parameters[f"{name}.weight"], [(side // 2, side // 2)] * 2
        layouts, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // w.shape[2]
        y = jax.lax.conv_general_dilated(
            x, w, (stride, stride), padding, dimension_numbers=layouts, feature_group_count=groups
        )
        return y + self.parameters[f"{name}.bias"] if has_bias else y

    def depthwise(self, x: Array, name: str, side: int, stride: int) -> Array:
        return self.conv(x, name, x.shape[-1], side, stride, has_bias=False)

    def scale_and_shift(self, x: Array, name: str) -> Array:
        return x * self.parameters[f"{name}.weight"] + self.parameters[f"{name}.bias"]

    def batch_norm(self, x: Array, name: str) -> Array:
        return self.scale_and_shift(jax.nn.standardize(x, (0, 1, 2)), name)

    def group_norm(self, x: Array, name: str, groups: int) -> Array:
        grouped = x.reshape(*x.shape[:3], groups, -1)
        return self.scale_and_shift(jax.nn.standardize(grouped, (1, 2, 4)).reshape(x.shape), name)

    def layer_norm(self, x: Array, name: str) -> Array:
        return self.scale_and_shift(jax.nn.standardize(x, -1), name)

    def embed(self, table: Array, ids: Array) -> Array:
        return table[ids]

    def attention(self, q: Array, k: Array, v: Array, heads: int, is_causal: bool) -> Array:
        q, k, v = (part.reshape(*part.shape[:2], heads, -1) for part in (q, k, v))
        return jax.nn.dot_product_attention(q, k, v, is_causal=is_causal).reshape(*q.shape[:2], -1)

    def bidirectional_lstm(self, x: Array, name: str, width: int) -> Array:
        def run(way: str, reverse: bool) -> Array:
            def step(state: tuple[Array, Array], given: Array) -> tuple[tuple[Array, Array], Array]:
                i, f, g, o = jnp.split(given + project(state[0], f"{way}.hidden"), 4, -1)
                cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
                hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
                return (hidden, cell), hidden

            first = jnp.zeros((len(x), width))
            return jax.lax.scan(step, (first, first), project(x.swapaxes(0, 1), f"{way}.input"), reverse=reverse)[1]

        def project(x: Array, name: str) -> Array:
            return x @ self.parameters[name].T + self.parameters[f"{name}.bias"]

        return jnp.concatenate([run(f"{name}.forward", False), run(f"{name}.reverse", True)], -1).swapaxes(0, 1)

    def max_pool(self, x: Array, side: int, stride: int, padding: int) -> Array:
        pads = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, side, side, 1), (1, stride, stride, 1), pads)

    def mean_pool(self, x: Array) -> Array:
        return x.mean((1, 2))

    def upsample(self, x: Array) -> Array:
        return x.repeat(2, 1).repeat(2, 2)

    def join_channels(self, x: Array, y: Array) -> Array:
        return jnp.concatenate([x, y], -1)

    def flatten(self, x: Array) -> Array:
        return x.transpose(0, 3, 1, 2).reshape(len(x), -1)

    def split(self, x: Array, parts: int) -> Sequence[Array]:
        return jnp.split(x, parts, -1)

    def to_pixels(self, x: Array) -> Array:
        return x

    def to_image(self, x: Array) -> Array:
        return x

    def relu(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def gelu(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=False)

    def silu(self, x: Array) -> Array:
        return jax.nn.silu(x)

    def sigmoid(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)


def in_own_layout(name: str, array: Array) -> Array:
    if array.ndim == 4:
        return jnp.asarray(array.transpose(0, 2, 3, 1) if name == "x" else array.transpose(2, 3, 1, 0))
    return jnp.asarray(array.T if name.endswith(".weight") else array)


def prepare(workload: Workload, data: Arrays, side: str, threads: int) -> Callable[[], Any]:
    """JAX has no setting for threads: it takes the cores that the process is held to."""
    parameters = {name: in_own_layout(name, data.pop(name)) for name in list(data)}
    x, labels = parameters.pop("x"), parameters.pop("labels")
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    state = parameters, optimizer.init(parameters)

    def loss_of(parameters: dict[str, Array], x: Array, labels: Array) -> Array:
        logits = NETWORKS[workload.name].forward(JaxLayers(parameters), x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, x: Array, labels: Array) -> Any:
        parameters, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(parameters, x, labels)
        changes, moments = optimizer.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, changes), moments), loss

    def step() -> float:
        nonlocal state
        state, loss = update(state, x, labels)
        return float(loss)

    return step
