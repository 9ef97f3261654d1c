"""The training models of training.cpp, written once over layers that PyTorch and JAX each supply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Array = Any


class Layers(Protocol):
    """Images are in whichever layout the framework likes best, and pixels are NHWC. Weights have PyTorch's shapes."""

    def weight(self, name: str, shape: tuple[int, ...]) -> Array: ...
    def linear(self, x: Array, name: str, width: int) -> Array: ...
    def conv(self, x: Array, name: str, channels: int, side: int, stride: int, has_bias: bool) -> Array: ...
    def depthwise(self, x: Array, name: str, side: int, stride: int) -> Array: ...
    def batch_norm(self, x: Array, name: str) -> Array: ...
    def group_norm(self, x: Array, name: str, groups: int) -> Array: ...
    def layer_norm(self, x: Array, name: str) -> Array: ...
    def embed(self, table: Array, ids: Array) -> Array: ...
    def attention(self, q: Array, k: Array, v: Array, heads: int, is_causal: bool) -> Array: ...
    def bidirectional_lstm(self, x: Array, name: str, width: int) -> Array: ...
    def max_pool(self, x: Array, side: int, stride: int, padding: int) -> Array: ...
    def mean_pool(self, x: Array) -> Array: ...
    def upsample(self, x: Array) -> Array: ...
    def join_channels(self, x: Array, y: Array) -> Array: ...
    def flatten(self, x: Array) -> Array: ...
    def split(self, x: Array, parts: int) -> Sequence[Array]: ...
    def to_pixels(self, x: Array) -> Array: ...
    def to_image(self, x: Array) -> Array: ...
    def relu(self, x: Array) -> Array: ...
    def gelu(self, x: Array) -> Array: ...
    def silu(self, x: Array) -> Array: ...
    def sigmoid(self, x: Array) -> Array: ...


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
        q, k, v = layers.split(qkv, 3)
        x = x + layers.linear(layers.attention(q, k, v, 4, is_causal=True), f"{block}.out", width)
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


def bert(layers: Layers, x: Array) -> Array:
    width = 384
    x = layers.embed(layers.weight("tokens", (8192, width)), x) + layers.weight("positions", (x.shape[1], width))
    x = layers.layer_norm(x, "norm")
    for index in range(2):
        block = f"block{index}"
        q, k, v = (layers.linear(x, f"{block}.{name}", width) for name in "qkv")
        mixed = layers.attention(q, k, v, 12, is_causal=False)
        x = layers.layer_norm(x + layers.linear(mixed, f"{block}.out", width), f"{block}.norm0")
        hidden = layers.gelu(layers.linear(x, f"{block}.up", 4 * width))
        x = layers.layer_norm(x + layers.linear(hidden, f"{block}.down", width), f"{block}.norm1")
    return layers.linear(x.mean(1), "head", 4)


def efficientnet(layers: Layers, x: Array) -> Array:
    def normed_conv(x: Array, name: str, channels: int, side: int = 1, stride: int = 1) -> Array:
        return layers.batch_norm(layers.conv(x, name, channels, side, stride, False), f"{name}.norm")

    width = 16
    x = layers.silu(normed_conv(x, "stem", width, 3, 2))
    for index, (channels, side, stride) in enumerate([(24, 3, 2), (24, 3, 1), (40, 5, 2), (40, 5, 1), (80, 3, 2)]):
        block = f"block{index}"
        y = layers.silu(normed_conv(x, f"{block}.expand", 6 * width))
        y = layers.depthwise(y, f"{block}.depthwise", side, stride)
        y = layers.silu(layers.batch_norm(y, f"{block}.depthwise.norm"))
        squeezed = layers.silu(layers.linear(layers.mean_pool(y), f"{block}.squeeze", width // 4))
        gate = layers.sigmoid(layers.linear(squeezed, f"{block}.excite", 6 * width))
        y = normed_conv(y * layers.to_image(gate[:, None, None]), f"{block}.project", channels)
        x, width = x + y if stride == 1 else y, channels
    return layers.linear(layers.mean_pool(x), "head", 10)


def convnext(layers: Layers, x: Array) -> Array:
    for stage, (width, side, stride) in enumerate([(96, 5, 4), (192, 3, 2)]):
        x = layers.conv(x, f"stage{stage}", width, side, stride, True)
        for index in range(2):
            block = f"stage{stage}.block{index}"
            y = layers.layer_norm(layers.to_pixels(layers.depthwise(x, f"{block}.depthwise", 7, 1)), f"{block}.norm")
            y = layers.linear(layers.gelu(layers.linear(y, f"{block}.up", 4 * width)), f"{block}.down", width)
            x = x + layers.to_image(y)
    return layers.linear(layers.layer_norm(layers.mean_pool(x), "norm"), "head", 10)


def unet(layers: Layers, x: Array) -> Array:
    def block(x: Array, name: str, channels: int, stride: int = 1) -> Array:
        return layers.silu(layers.group_norm(layers.conv(x, name, channels, 3, stride, True), f"{name}.norm", 8))

    top = block(x, "stem", 32)
    middle = block(block(top, "down0", 64, 2), "middle", 64)
    x = block(block(middle, "down1", 128, 2), "bottom", 128)
    x = block(layers.join_channels(layers.upsample(x), middle), "up1", 64)
    x = block(layers.join_channels(layers.upsample(x), top), "up0", 32)
    return layers.to_pixels(layers.conv(x, "head", 4, 1, 1, True))


@dataclass(frozen=True)
class Network:
    forward: Callable[[Layers, Array], Array]
    input_shape: tuple[int, ...]
    classes: int
    vocabulary: int = 0  # if the input is tokens


NETWORKS = {
    "mlp": Network(mlp, (128, 784), 10),
    "cnn": Network(cnn, (64, 1, 28, 28), 10),
    "gpt-mini": Network(gpt_mini, (8, 128), 256, vocabulary=256),
    "resnet18": Network(resnet18, (16, 3, 64, 64), 10),
    "lstm": Network(lstm, (32, 64, 128), 16),
    "bert": Network(bert, (8, 96), 4, vocabulary=8192),
    "efficientnet": Network(efficientnet, (16, 3, 96, 96), 10),
    "convnext": Network(convnext, (16, 3, 64, 64), 10),
    "unet": Network(unet, (4, 3, 64, 64), 4),
}
LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.01
COMPARED_STEPS = 3
