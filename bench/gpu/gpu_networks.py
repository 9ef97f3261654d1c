"""The GPU workloads. The seven of workloads.cpp are written once, over layers that PyTorch and JAX each supply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

Array = Any
Arrays = dict[str, Any]

LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.01
PEAK_SIDE = 8192  # of the matrices whose product stands for the card's peak


class Layers(Protocol):
    """Images are in whichever layout the framework likes best. Weights have PyTorch's shapes."""

    def weight(self, name: str, *shape: int) -> Array: ...
    def project(self, x: Array, weight: Array) -> Array: ...
    def linear(self, x: Array, name: str, width: int) -> Array: ...
    def conv(self, x: Array, name: str, channels: int, side: int, stride: int, has_bias: bool) -> Array: ...
    def batch_norm(self, x: Array, name: str) -> Array: ...
    def layer_norm(self, x: Array, name: str | None = None) -> Array: ...
    def embed(self, table: Array, ids: Array) -> Array: ...
    def attention(self, qkv: Array, heads: int, is_causal: bool) -> Array: ...
    def split(self, x: Array, count: int) -> Sequence[Array]: ...
    def max_pool(self, x: Array) -> Array: ...
    def mean_pool(self, x: Array) -> Array: ...
    def relu(self, x: Array) -> Array: ...
    def gelu(self, x: Array) -> Array: ...
    def silu(self, x: Array) -> Array: ...


def self_attention(layers: Layers, x: Array, block: str, heads: int, is_causal: bool) -> Array:
    mixed = layers.attention(layers.linear(x, f"{block}.qkv", 3 * x.shape[2]), heads, is_causal)
    return layers.linear(mixed, f"{block}.out", x.shape[2])


def feed_forward(layers: Layers, x: Array, block: str) -> Array:
    return layers.linear(layers.gelu(layers.linear(x, f"{block}.up", 4 * x.shape[2])), f"{block}.down", x.shape[2])


def transformer(depth: int, width: int, heads: int, vocabulary: int, predicts: bool, layers: Layers, x: Array) -> Array:
    tokens = layers.weight("tokens", vocabulary, width)
    x = layers.embed(tokens, x) + layers.weight("positions", x.shape[1], width)
    for index in range(depth):
        block = f"block{index}"
        x = x + self_attention(layers, layers.layer_norm(x, f"{block}.norm0"), block, heads, predicts)
        x = x + feed_forward(layers, layers.layer_norm(x, f"{block}.norm1"), block)
    x = layers.layer_norm(x, "norm")
    return layers.project(x, tokens) if predicts else x


def mlp(layers: Layers, x: Array) -> Array:
    return layers.linear(layers.relu(layers.linear(x, "hidden", 256)), "head", 10)


def dit(layers: Layers, patches: Array, condition: Array) -> Array:
    width = 384
    condition = layers.silu(condition)[:, None]

    def adapted(x: Array, scale: Array, shift: Array) -> Array:
        return layers.layer_norm(x) * (1 + scale) + shift

    x = layers.linear(patches, "patches", width) + layers.weight("positions", patches.shape[1], width)
    for index in range(12):
        block = f"block{index}"
        by = layers.split(layers.linear(condition, f"{block}.modulation", 6 * width), 6)
        x = x + by[2] * self_attention(layers, adapted(x, by[0], by[1]), block, 6, False)
        x = x + by[5] * feed_forward(layers, adapted(x, by[3], by[4]), block)
    by = layers.split(layers.linear(condition, "modulation", 2 * width), 2)
    return layers.linear(adapted(x, by[0], by[1]), "head", patches.shape[2])


def resnet50(is_folded: bool, layers: Layers, x: Array) -> Array:
    def conv(x: Array, name: str, channels: int, side: int, stride: int = 1) -> Array:
        x = layers.conv(x, name, channels, side, stride, is_folded)
        return x if is_folded else layers.batch_norm(x, f"{name}.norm")

    x = layers.max_pool(layers.relu(conv(x, "stem", 64, 7, 2)))
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(count):
            block, stride = f"block{width}.{index}", 2 if index == 0 and width > 64 else 1
            shortcut = conv(x, f"{block}.shortcut", 4 * width, 1, stride) if index == 0 else x
            x = layers.relu(conv(x, f"{block}.conv0", width, 1))
            x = layers.relu(conv(x, f"{block}.conv1", width, 3, stride))
            x = layers.relu(conv(x, f"{block}.conv2", 4 * width, 1) + shortcut)
    return layers.linear(layers.mean_pool(x), "head", 1000)


def peak(layers: Layers, x: Array) -> Array:
    return layers.project(x, layers.weight("square", PEAK_SIDE, PEAK_SIDE))[:1, :1]


@dataclass(frozen=True)
class Entry:
    """Of a batch: normal floats, or integers below a limit."""

    shape: tuple[int, ...]
    limit: int = 0

    def draw(self, random: np.random.Generator) -> Array:
        if self.limit:
            return random.integers(self.limit, size=self.shape)
        return random.standard_normal(self.shape, np.float32)


@dataclass(frozen=True)
class Network:
    forward: Callable[..., Array] | str  # over `Layers`, or the name of a module of gpu_modules.py
    inputs: dict[str, Entry]
    labels: Entry | None = None  # it trains if it has these: with cross-entropy, or for floats the squared error
    compared_steps: int = 3
    precision: str = "mixed-bf16"  # or, for a module, "f32"

    def batch(self) -> Arrays:
        random = np.random.default_rng(0)
        entries = self.inputs | ({"labels": self.labels} if self.labels else {})
        return {name: entry.draw(random) for name, entry in entries.items()}


def gpt(depth: int, width: int, heads: int, vocabulary: int, length: int) -> Network:
    tokens = Entry((8, length), vocabulary)
    return Network(partial(transformer, depth, width, heads, vocabulary, True), {"x": tokens}, tokens, 200)


def classifier(module: str) -> Network:
    return Network(module, {"x": Entry((64, 3, 224, 224))}, Entry((64,), 1000))


LAYERED = {
    "mlp": Network(mlp, {"x": Entry((128, 784))}, Entry((128,), 10)),
    "gpt-mini": gpt(4, 256, 4, 256, 128),
    "gpt2": gpt(12, 768, 12, 50304, 1024),
    "resnet50": Network(partial(resnet50, False), {"x": Entry((64, 3, 224, 224))}, Entry((64,), 1000)),
    "dit": Network(dit, {"x": Entry((64, 256, 16)), "condition": Entry((64, 384))}, Entry((64, 256, 16))),
    "resnet50-inference": Network(partial(resnet50, True), {"x": Entry((1, 3, 224, 224))}),
    "minilm-inference": Network(partial(transformer, 6, 384, 12, 30522, False), {"x": Entry((1, 128), 30522)}),
}
MODULES = {
    "convnext": classifier("convnext_tiny"),
    "mobilenetv3": classifier("mobilenetv3_large_100"),
    "efficientnet": classifier("efficientnet_b0"),
    "resnext": classifier("resnext50_32x4d"),
    "unet": Network("unet", {"x": Entry((16, 3, 128, 128))}, Entry((16, 3, 128, 128))),
    "resnet50-f32-inference": Network("resnet50", {"x": Entry((1, 3, 224, 224))}, precision="f32"),
}
WORKLOADS = LAYERED | MODULES
NETWORKS = WORKLOADS | {"peak": Network(peak, {"x": Entry((PEAK_SIDE, PEAK_SIDE))})}
