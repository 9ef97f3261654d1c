"""JAX's side of the GPU benchmarks: the whole step in one jit, with its buffers donated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gpu_networks import LEARNING_RATE, WEIGHT_DECAY, Array, Arrays, Network

HALF = jnp.bfloat16


class JaxLayers:
    """Products are in bf16 and statistics in f32. Images are NHWC, and batch norm keeps no running statistics."""

    def __init__(self, parameters: Arrays) -> None:
        self.parameters = parameters

    def weight(self, name: str, *shape: int) -> Array:
        return self.parameters[name]

    def bias(self, name: str) -> Array:
        return self.parameters[f"{name}.bias"].astype(HALF)

    def project(self, x: Array, weight: Array) -> Array:
        return x.astype(HALF) @ weight.astype(HALF).T

    def linear(self, x: Array, name: str, width: int) -> Array:
        return self.project(x, self.parameters[f"{name}.weight"]) + self.bias(name)

    def conv(self, x: Array, name: str, channels: int, side: int, stride: int, has_bias: bool) -> Array:
        w, padding = self.parameters[f"{name}.weight"].astype(HALF), [(side // 2, side // 2)] * 2
        layouts = "NHWC", "OHWI", "NHWC"
        y = jax.lax.conv_general_dilated(x.astype(HALF), w, (stride, stride), padding, dimension_numbers=layouts)
        return y + self.bias(name) if has_bias else y

    def normalise(self, x: Array, name: str | None, axes: tuple[int, ...]) -> Array:
        y = jax.nn.standardize(x.astype(jnp.float32), axes)
        return (y * self.parameters[f"{name}.weight"] + self.parameters[f"{name}.bias"] if name else y).astype(x.dtype)

    def batch_norm(self, x: Array, name: str) -> Array:
        return self.normalise(x, name, (0, 1, 2))

    def layer_norm(self, x: Array, name: str | None = None) -> Array:
        return self.normalise(x, name, (-1,))

    def embed(self, table: Array, ids: Array) -> Array:
        return table[ids]

    def attention(self, qkv: Array, heads: int, is_causal: bool) -> Array:
        q, k, v = jnp.split(qkv.reshape(*qkv.shape[:2], 3 * heads, -1), 3, axis=2)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=is_causal, implementation="cudnn")
        return mixed.reshape(*qkv.shape[:2], -1)

    def split(self, x: Array, count: int) -> Sequence[Array]:
        return jnp.split(x, count, -1)

    def max_pool(self, x: Array) -> Array:
        padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    def mean_pool(self, x: Array) -> Array:
        return x.mean((1, 2))

    def relu(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def gelu(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=False)

    def silu(self, x: Array) -> Array:
        return jax.nn.silu(x)


def open_card() -> None:
    jnp.zeros(()).block_until_ready()


def fetch(result: Array) -> Array:
    return np.asarray(result).astype(np.float32)


def prepare(network: Network, weights: Arrays, batch: Arrays, side: str) -> Callable[[], Array]:
    """Training keeps its weights in f32. Inference is wholly in bf16."""

    def on_card(array: Array) -> Array:
        narrows = array.dtype == np.float32 and not network.labels
        array = array.transpose(0, 2, 3, 1) if array.ndim == 4 else array
        return jax.device_put(np.ascontiguousarray(array, HALF if narrows else None))

    parameters = {name: on_card(array) for name, array in weights.items()}
    inputs = [on_card(batch[name]) for name in network.inputs]

    def forward(parameters: Arrays, inputs: list[Array]) -> Array:
        assert callable(network.forward)
        return network.forward(JaxLayers(parameters), *inputs)

    if not network.labels:
        return functools.partial(jax.jit(forward), parameters, inputs)

    def loss_of(parameters: Arrays, inputs: list[Array], labels: Array) -> Array:
        y = forward(parameters, inputs).astype(jnp.float32)
        if labels.dtype == jnp.float32:
            return jnp.square(y - labels).mean()
        return optax.softmax_cross_entropy_with_integer_labels(y, labels).mean()

    labels, optimizer = on_card(batch["labels"]), optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    state = parameters, jax.jit(optimizer.init)(parameters)

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, inputs: list[Array], labels: Array) -> Any:
        parameters, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(parameters, inputs, labels)
        changes, moments = optimizer.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, changes), moments), loss

    def step() -> Array:
        nonlocal state
        state, loss = update(state, inputs, labels)
        return loss

    return step
