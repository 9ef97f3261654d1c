"""The training models of training.cpp, written once over layers that PyTorch and JAX each supply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

Array = Any


class Layers(Protocol):
    """Images are in whichever layout the framework likes best. Weights have PyTorch's shapes."""

    def weight(self, name: str, shape: tuple[int, ...]) -> Array: ...
    def linear(self, x: Array, name: str, width: int) -> Array: ...
    def conv(self, x: Array, name: str, channels: int, side: int, stride: int, has_bias: bool) -> Array: ...
    def batch_norm(self, x: Array, name: str) -> Array: ...
    def layer_norm(self, x: Array, name: str) -> Array: ...
    def embed(self, table: Array, ids: Array) -> Array: ...
    def causal_attention(self, qkv: Array, heads: int) -> Array: ...
    def bidirectional_lstm(self, x: Array, name: str, width: int) -> Array: ...
    def max_pool(self, x: Array, side: int, stride: int, padding: int) -> Array: ...
    def mean_pool(self, x: Array) -> Array: ...
    def flatten(self, x: Array) -> Array: ...
    def relu(self, x: Array) -> Array: ...
    def gelu(self, x: Array) -> Array: ...


def mlp(layers: Layers, x: Array) -> Array:
    return layers.linear(layers.relu(layers.linear(x, "hidden", 256)), "head", 10)


def cnn(layers: Layers, x: Array) -> Array:
    x = layers.max_pool(layers.relu(layers.conv(x, "conv0", 32, 3, 1, True)), 2, 2, 0)
    x = layers.max_pool(layers.relu(layers.conv(x, "conv1", 64, 3, 1, True)), 2, 2, 0)
    return layers.linear(layers.relu(layers.linear(layers.flatten(x), "hidden", 128)), "head", 10)


def gpt_mini(layers: Layers, x: Array) -> Array:
    width = 256
    tokens = layers.weight("tokens", (256, width))
    x = layers.embed(tokens, x) + layers.weight("positions", (x.shape[1], width))
    for index in range(4):
        block = f"block{index}"
        qkv = layers.linear(layers.layer_norm(x, f"{block}.norm0"), f"{block}.qkv", 3 * width)
        x = x + layers.linear(layers.causal_attention(qkv, 4), f"{block}.out", width)
        hidden = layers.gelu(layers.linear(layers.layer_norm(x, f"{block}.norm1"), f"{block}.up", 4 * width))
        x = x + layers.linear(hidden, f"{block}.down", width)
    return layers.layer_norm(x, "norm") @ tokens.T


def resnet18(layers: Layers, x: Array) -> Array:
    def normed_conv(x: Array, name: str, channels: int, side: int, stride: int) -> Array:
        return layers.batch_norm(layers.conv(x, name, channels, side, stride, False), f"{name}.norm")

    x = layers.max_pool(layers.relu(normed_conv(x, "stem", 64, 7, 2)), 3, 2, 1)
    for index in range(8):
        block, channels, stride = f"block{index}", 64 << index // 2, 2 if index in (2, 4, 6) else 1
        shortcut = x if stride == 1 else normed_conv(x, f"{block}.shortcut", channels, 1, stride)
        x = layers.relu(normed_conv(x, f"{block}.conv0", channels, 3, stride))
        x = layers.relu(normed_conv(x, f"{block}.conv1", channels, 3, 1) + shortcut)
    return layers.linear(layers.mean_pool(x), "head", 10)


def lstm(layers: Layers, x: Array) -> Array:
    for index in range(2):
        x = layers.bidirectional_lstm(x, f"layer{index}", 256)
    return layers.linear(x, "head", 16)


@dataclass(frozen=True)
class Network:
    forward: Callable[[Layers, Array], Array]
    input_shape: tuple[int, ...]
    classes: int
    takes_tokens: bool = False


NETWORKS = {
    "mlp": Network(mlp, (128, 784), 10),
    "cnn": Network(cnn, (64, 1, 28, 28), 10),
    "gpt-mini": Network(gpt_mini, (8, 128), 256, takes_tokens=True),
    "resnet18": Network(resnet18, (16, 3, 64, 64), 10),
    "lstm": Network(lstm, (32, 64, 128), 16),
}
LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.01
COMPARED_STEPS = 3
