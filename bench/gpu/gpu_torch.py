"""PyTorch's side of the GPU benchmarks, in a process for each workload and mode. compare.py starts it.

It saves its first results and answers with the seconds that the very first took. Then for each line of input, a number
of seconds, it times the workload for that long and answers with the median.
"""

import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

CALLS_PER_TIMING = 20
WARM_UP_CALLS = 3  # before a capture
Tensors = dict[str, Tensor]


class Layers:
    """Makes each parameter that it lacks at its first use, with the names and shapes of layers.h."""

    def __init__(self, parameters: Tensors) -> None:
        self.parameters = parameters
        self.statistics: dict[str, tuple[Tensor, Tensor]] = {}

    def weight(self, name: str, *shape: int, fill: float | None = None) -> Tensor:
        if name not in self.parameters:
            value = torch.randn(shape) / math.sqrt(math.prod(shape[1:])) if fill is None else torch.full(shape, fill)
            self.parameters[name] = value
        return self.parameters[name]

    def affine(self, name: str, size: int) -> tuple[Tensor, Tensor]:
        return self.weight(f"{name}.weight", size, fill=1.0), self.weight(f"{name}.bias", size, fill=0.0)

    def linear(self, x: Tensor, name: str, width: int) -> Tensor:
        weight = self.weight(f"{name}.weight", width, x.shape[-1])
        return functional.linear(x, weight, self.weight(f"{name}.bias", width, fill=0.0))

    def norm(self, x: Tensor, name: str) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *self.affine(name, x.shape[-1]))

    def conv(self, x: Tensor, name: str, channels: int, side: int, stride: int, is_folded: bool) -> Tensor:
        weight = self.weight(f"{name}.weight", channels, x.shape[1], side, side)
        bias = self.weight(f"{name}.bias", channels, fill=0.0) if is_folded else None
        x = functional.conv2d(x, weight, bias, stride, side // 2)
        if is_folded:
            return x
        if name not in self.statistics:
            self.statistics[name] = torch.zeros(channels, device=x.device), torch.ones(channels, device=x.device)
        return functional.batch_norm(x, *self.statistics[name], *self.affine(f"{name}.norm", channels), training=True)

    def self_attention(self, x: Tensor, block: str, heads: int, is_causal: bool) -> Tensor:
        qkv = self.linear(x, f"{block}.qkv", 3 * x.shape[2])
        q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in qkv.chunk(3, 2))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        return self.linear(mixed.transpose(1, 2).flatten(2), f"{block}.out", x.shape[2])

    def feed_forward(self, x: Tensor, block: str) -> Tensor:
        return self.linear(functional.gelu(self.linear(x, f"{block}.up", 4 * x.shape[2])), f"{block}.down", x.shape[2])


def transformer(
    depth: int, width: int, heads: int, vocabulary: int, predicts: bool, layers: Layers, x: Tensor
) -> Tensor:
    tokens = layers.weight("tokens", vocabulary, width)
    x = functional.embedding(x, tokens) + layers.weight("positions", x.shape[1], width)
    for index in range(depth):
        block = f"block{index}"
        x = x + layers.self_attention(layers.norm(x, f"{block}.norm0"), block, heads, predicts)
        x = x + layers.feed_forward(layers.norm(x, f"{block}.norm1"), block)
    x = layers.norm(x, "norm")
    return functional.linear(x, tokens) if predicts else x


def mlp(layers: Layers, x: Tensor) -> Tensor:
    return layers.linear(functional.relu(layers.linear(x, "hidden", 256)), "head", 10)


def dit(layers: Layers, patches: Tensor, condition: Tensor) -> Tensor:
    width = 384
    condition = functional.silu(condition).unsqueeze(1)

    def adapted(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return functional.layer_norm(x, (width,)) * (1 + scale) + shift

    x = layers.linear(patches, "patches", width) + layers.weight("positions", patches.shape[1], width)
    for index in range(12):
        block = f"block{index}"
        by = layers.linear(condition, f"{block}.modulation", 6 * width).chunk(6, 2)
        x = x + by[2] * layers.self_attention(adapted(x, by[0], by[1]), block, 6, False)
        x = x + by[5] * layers.feed_forward(adapted(x, by[3], by[4]), block)
    by = layers.linear(condition, "modulation", 2 * width).chunk(2, 2)
    return layers.linear(adapted(x, by[0], by[1]), "head", patches.shape[2])


def resnet50(is_folded: bool, layers: Layers, x: Tensor) -> Tensor:
    def conv(x: Tensor, name: str, channels: int, side: int, stride: int = 1) -> Tensor:
        return layers.conv(x, name, channels, side, stride, is_folded)

    x = functional.max_pool2d(conv(x, "stem", 64, 7, 2).relu_(), 3, 2, 1)
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(count):
            block, stride = f"block{width}.{index}", 2 if index == 0 and width > 64 else 1
            shortcut = conv(x, f"{block}.shortcut", 4 * width, 1, stride) if index == 0 else x
            x = conv(conv(x, f"{block}.conv0", width, 1).relu_(), f"{block}.conv1", width, 3, stride).relu_()
            x = (conv(x, f"{block}.conv2", 4 * width, 1) + shortcut).relu_()
    return layers.linear(functional.adaptive_avg_pool2d(x, 1).flatten(1), "head", 1000)


@dataclass(frozen=True)
class Network:
    forward: Callable[..., Tensor]
    batch: Callable[[], Tensors]  # it trains if this has labels


def token_batch(vocabulary: int, *shape: int) -> Tensors:
    return {"x": torch.randint(vocabulary, shape), "labels": torch.randint(vocabulary, shape)}


NETWORKS = {
    "mlp": Network(mlp, lambda: {"x": torch.randn(128, 784), "labels": torch.randint(10, (128,))}),
    "gpt-mini": Network(partial(transformer, 4, 256, 4, 256, True), partial(token_batch, 256, 8, 128)),
    "gpt2": Network(partial(transformer, 12, 768, 12, 50304, True), partial(token_batch, 50304, 8, 1024)),
    "resnet50": Network(
        partial(resnet50, False), lambda: {"x": torch.randn(64, 3, 224, 224), "labels": torch.randint(1000, (64,))}
    ),
    "dit": Network(
        dit,
        lambda: {"x": torch.randn(64, 256, 16), "condition": torch.randn(64, 384), "labels": torch.randn(64, 256, 16)},
    ),
    "resnet50-inference": Network(partial(resnet50, True), lambda: {"x": torch.randn(1, 3, 224, 224)}),
    "minilm-inference": Network(
        partial(transformer, 6, 384, 12, 30522, False), lambda: {"x": torch.randint(30522, (1, 128))}
    ),
}


def write_data(network: Network, path: str) -> None:
    """A seeded batch and first weights, which every side starts from."""
    torch.manual_seed(0)
    batch, layers = network.batch(), Layers({})
    network.forward(layers, *(tensor[:1, :] for name, tensor in batch.items() if name != "labels"))
    save_file(layers.parameters | batch, path)


def on_card(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.to("cuda", dtype if tensor.is_floating_point() else None)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def prepare(network: Network, data: Tensors, mode: str) -> Callable[[], Tensor]:
    """Training is under autocast, with fused AdamW. Inference is wholly in bf16."""
    trains = "labels" in data
    data = {name: on_card(tensor, torch.float32 if trains else torch.bfloat16) for name, tensor in data.items()}
    labels = data.pop("labels", None)
    inputs = [data.pop(name) for name in ("x", "condition") if name in data]
    layers = Layers({name: torch.nn.Parameter(tensor, trains) for name, tensor in data.items()})

    def objective() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=trains, cache_enabled=False):
            y = network.forward(layers, *inputs)
            if labels is None:
                return y
            if labels.is_floating_point():
                return functional.mse_loss(y, labels)
            return functional.cross_entropy(y.flatten(0, -2), labels.flatten())

    with torch.no_grad():
        objective()  # makes the running statistics
    statistics_in_place = [tensor for pair in layers.statistics.values() for tensor in pair]
    for tensor in [*layers.parameters.values(), *statistics_in_place, *inputs]:
        torch._dynamo.mark_static_address(tensor)
    forward = (
        objective
        if mode == "eager"
        else torch.compile(objective, mode="reduce-overhead" if mode == "compiled" else None)
    )
    if not trains:
        torch.set_grad_enabled(False)
        return captured(forward, lambda: None) if mode == "captured" else forward

    optimizer = torch.optim.AdamW(layers.parameters.values(), 1e-4, fused=True, capturable=mode == "captured")
    first_weights = [tensor.detach().cpu() for tensor in layers.parameters.values()] if mode == "captured" else []

    def step() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def undo_warm_up() -> None:
        for tensor, first in zip(layers.parameters.values(), first_weights, strict=True):
            tensor.data.copy_(first)
            for state in optimizer.state[tensor].values():
                state.zero_()

    return captured(step, undo_warm_up) if mode == "captured" else step


def captured(call: Callable[[], Tensor], after_warm_up: Callable[[], None]) -> Callable[[], Tensor]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_CALLS):
            call()
    torch.cuda.synchronize()
    after_warm_up()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def median_seconds(call: Callable[[], Tensor], seconds: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 3:
        start = time.perf_counter()
        for _ in range(CALLS_PER_TIMING - 1):
            call()
        call().cpu()
        times.append((time.perf_counter() - start) / CALLS_PER_TIMING)
    return statistics.median(times)


def serve(network: Network, data_path: str, mode: str, output: str, steps: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    torch.backends.cudnn.benchmark = True
    data = load_file(data_path)
    torch.zeros((), device="cuda")
    start = time.perf_counter()
    call = prepare(network, data, mode)
    results = call().float().flatten().tolist()
    first_seconds = time.perf_counter() - start
    while "labels" in data and len(results) < int(steps):
        results.append(call().item())
    np.savez(output, results=results)
    print(first_seconds, file=answers, flush=True)
    for line in sys.stdin:
        print(median_seconds(call, float(line)), file=answers, flush=True)


if __name__ == "__main__":
    (serve if len(sys.argv) > 3 else write_data)(NETWORKS[sys.argv[1]], *sys.argv[2:])
