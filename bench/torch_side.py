"""PyTorch's side of the benchmarks, eager and compiled."""

import math
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import zoo
from networks import LEARNING_RATE, NETWORKS, WEIGHT_DECAY
from torch import Tensor
from torch.nn import functional
from workloads import CONVOLUTIONS, Arrays, Workload, conv_weights


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


class TorchLayers:
    """Makes each parameter at its first use, from `stored` if it is there."""

    def __init__(self, stored: Arrays) -> None:
        self.stored = stored
        self.parameters: dict[str, Tensor] = {}
        self.statistics: dict[str, tuple[Tensor, Tensor]] = {}

    def weight(self, name: str, shape: tuple[int, ...], fill: float | None = None) -> Tensor:
        if name not in self.parameters:
            if name in self.stored:
                value = torch.from_numpy(self.stored.pop(name))
            else:
                value = (
                    torch.randn(shape) / math.sqrt(math.prod(shape[1:])) if fill is None else torch.full(shape, fill)
                )
            self.parameters[name] = channels_last(value).requires_grad_()
        return self.parameters[name]

    def bias(self, name: str, size: int) -> Tensor:
        return self.weight(f"{name}.bias", (size,), 0.0)

    def linear(self, x: Tensor, name: str, width: int) -> Tensor:
        return functional.linear(x, self.weight(f"{name}.weight", (width, x.shape[-1])), self.bias(name, width))

    def conv(self, x: Tensor, name: str, channels: int, side: int, stride: int, has_bias: bool) -> Tensor:
        w = self.weight(f"{name}.weight", (channels, x.shape[1], side, side))
        return functional.conv2d(x, w, self.bias(name, channels) if has_bias else None, stride, side // 2)

    def depthwise(self, x: Tensor, name: str, side: int, stride: int) -> Tensor:
        w = self.weight(f"{name}.weight", (x.shape[1], 1, side, side))
        return functional.conv2d(x, w, None, stride, side // 2, groups=x.shape[1])

    def batch_norm(self, x: Tensor, name: str) -> Tensor:
        size = x.shape[1]
        if name not in self.statistics:
            self.statistics[name] = torch.zeros(size), torch.ones(size)
        gamma = self.weight(f"{name}.weight", (size,), 1.0)
        return functional.batch_norm(x, *self.statistics[name], gamma, self.bias(name, size), training=True)

    def group_norm(self, x: Tensor, name: str, groups: int) -> Tensor:
        size = x.shape[1]
        return functional.group_norm(x, groups, self.weight(f"{name}.weight", (size,), 1.0), self.bias(name, size))

    def layer_norm(self, x: Tensor, name: str) -> Tensor:
        size = x.shape[-1]
        return functional.layer_norm(x, (size,), self.weight(f"{name}.weight", (size,), 1.0), self.bias(name, size))

    def embed(self, table: Tensor, ids: Tensor) -> Tensor:
        return functional.embedding(ids, table)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, is_causal: bool) -> Tensor:
        q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal).transpose(1, 2).flatten(2)

    @torch.compiler.disable  # as PyTorch itself does for nn.LSTM
    def bidirectional_lstm(self, x: Tensor, name: str, width: int) -> Tensor:
        weights = []
        for way in f"{name}.forward", f"{name}.reverse":
            weights += [self.weight(f"{way}.input", (4 * width, x.shape[-1]))]
            weights += [self.weight(f"{way}.hidden", (4 * width, width))]
            weights += [self.bias(f"{way}.input", 4 * width), self.bias(f"{way}.hidden", 4 * width)]
        first = [torch.zeros(2, len(x), width)] * 2
        return torch.lstm(x, first, weights, True, 1, 0.0, train=True, bidirectional=True, batch_first=True)[0]

    def max_pool(self, x: Tensor, side: int, stride: int, padding: int) -> Any:
        return functional.max_pool2d(x, side, stride, padding)

    def mean_pool(self, x: Tensor) -> Tensor:
        return self.flatten(functional.adaptive_avg_pool2d(x, 1))

    def upsample(self, x: Tensor) -> Any:
        return functional.interpolate(x, scale_factor=2)

    def join_channels(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([x, y], 1)

    def flatten(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def split(self, x: Tensor, parts: int) -> Sequence[Tensor]:
        return x.chunk(parts, -1)

    def to_pixels(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1)

    def to_image(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2)

    def relu(self, x: Tensor) -> Tensor:
        return functional.relu(x, inplace=True)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()


def training_data(name: str) -> Arrays:
    """A seeded batch and first weights, which every side starts from."""
    network = NETWORKS[name]
    torch.manual_seed(0)
    shape = network.input_shape
    x = torch.randint(network.vocabulary, shape) if network.vocabulary else torch.randn(shape)
    layers = TorchLayers({})
    labels = torch.randint(network.classes, network.forward(layers, x).shape[:-1])
    tensors = layers.parameters | {"x": x, "labels": labels}
    return {key: np.ascontiguousarray(tensor.detach().numpy()) for key, tensor in tensors.items()}


def training(name: str, data: Arrays, compiled: bool) -> Callable[[], Any]:
    x, labels = channels_last(torch.from_numpy(data["x"])), torch.from_numpy(data["labels"]).flatten()
    layers, forward = TorchLayers(data), NETWORKS[name].forward

    def loss_of(x: Tensor, labels: Tensor) -> Any:
        return functional.cross_entropy(forward(layers, x).flatten(0, -2), labels)

    with torch.no_grad():
        loss_of(x, labels)
    optimizer = torch.optim.AdamW(layers.parameters.values(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    objective = torch.compile(loss_of) if compiled else loss_of

    def step() -> Any:
        optimizer.zero_grad()
        loss = objective(x, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def inference(name: str, data: Arrays, compiled: bool) -> Callable[[], Any]:
    torch.set_grad_enabled(False)
    name = name.partition("-")[0]
    model: Any = zoo.module(name)
    model = model.to(memory_format=torch.channels_last)
    if compiled:
        model = torch.compile(model, options={"freezing": True})
    arguments = [channels_last(torch.from_numpy(data[entry.name])) for entry in zoo.MODELS[name].inputs]
    return lambda: model(*arguments)


def convolution(name: str, data: Arrays) -> Callable[[], Any]:
    """In whichever layout is faster. Converting to it is left out of the time."""
    torch.set_grad_enabled(False)
    conv = CONVOLUTIONS[name]

    def call_on(x: Tensor, w: Tensor) -> Callable[[], Any]:
        return lambda: functional.conv2d(x, w, None, conv.stride, conv.padding, 1, conv.groups)

    x, w = torch.from_numpy(data["x"]), torch.from_numpy(conv_weights(conv))
    calls = call_on(x, w), call_on(channels_last(x), channels_last(w))
    return min(calls, key=lambda call: min(timeit.repeat(call, number=1, repeat=20)))


def prepare(workload: Workload, data: Arrays, side: str, threads: int) -> Callable[[], Any]:
    torch.set_num_threads(threads)
    if workload.kind == "conv":
        return convolution(workload.name, data)
    return (training if workload.kind == "training" else inference)(workload.name, data, side == "torch-compile")
