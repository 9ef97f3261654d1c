"""PyTorch's side of the GPU benchmarks: eager, compiled, or compiled and captured as one CUDA graph."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from gpu_modules import make_module
from gpu_networks import LEARNING_RATE, WEIGHT_DECAY, Array, Arrays, Network
from torch import Tensor
from torch.nn import functional

WARM_UP_CALLS = 3  # before a capture
VECTOR_SPREAD = 0.02  # as in a trained model no two vectors are equal, which an exporter would merge


class TorchLayers:
    """Makes each parameter that it lacks at its first use, with the names and shapes of layers.h."""

    def __init__(self, parameters: dict[str, Tensor], is_training: bool = True) -> None:
        self.parameters = parameters
        self.statistics: dict[str, tuple[Tensor, Tensor]] = {}
        self.is_training = is_training

    def weight(self, name: str, *shape: int) -> Tensor:
        if name not in self.parameters:
            self.parameters[name] = torch.randn(shape) / math.sqrt(math.prod(shape[1:]))
        return self.parameters[name]

    def vector(self, name: str, size: int, near: float) -> Tensor:
        if name not in self.parameters:
            self.parameters[name] = near + VECTOR_SPREAD * torch.randn(size)
        return self.parameters[name]

    def affine(self, name: str, size: int) -> tuple[Tensor, Tensor]:
        return self.vector(f"{name}.weight", size, 1), self.vector(f"{name}.bias", size, 0)

    def project(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, weight)

    def linear(self, x: Tensor, name: str, width: int) -> Tensor:
        weight = self.weight(f"{name}.weight", width, x.shape[-1])
        return functional.linear(x, weight, self.vector(f"{name}.bias", width, 0))

    def conv(self, x: Tensor, name: str, channels: int, side: int, stride: int, has_bias: bool) -> Tensor:
        weight = self.weight(f"{name}.weight", channels, x.shape[1], side, side)
        bias = self.vector(f"{name}.bias", channels, 0) if has_bias else None
        return functional.conv2d(x, weight, bias, stride, side // 2)

    def batch_norm(self, x: Tensor, name: str) -> Tensor:
        if name not in self.statistics:
            mean, variance = VECTOR_SPREAD * torch.randn(2, x.shape[1], device=x.device)
            self.statistics[name] = mean.clone(), 1 + variance
        return functional.batch_norm(x, *self.statistics[name], *self.affine(name, x.shape[1]), self.is_training)

    def layer_norm(self, x: Tensor, name: str | None = None) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *(self.affine(name, x.shape[-1]) if name else ()))

    def embed(self, table: Tensor, ids: Tensor) -> Tensor:
        return functional.embedding(ids, table)

    def attention(self, qkv: Tensor, heads: int, is_causal: bool) -> Tensor:
        q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in qkv.chunk(3, 2))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal).transpose(1, 2).flatten(2)

    def split(self, x: Tensor, count: int) -> Sequence[Tensor]:
        return x.chunk(count, -1)

    def max_pool(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 3, 2, 1)

    def mean_pool(self, x: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(x, 1).flatten(1)

    def relu(self, x: Tensor) -> Tensor:
        return x.relu_()

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)


def open_card() -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch.zeros((), device="cuda")


def fetch(result: Tensor) -> Array:
    return result.cpu().float().numpy()


def on_card(array: Array, network: Network) -> Tensor:
    tensor, is_mixed = torch.from_numpy(array), network.precision != "f32"
    tensor = tensor.to(
        "cuda", torch.bfloat16 if tensor.is_floating_point() and is_mixed and not network.labels else None
    )
    # In f32, cuDNN's fast kernels are for channels first.
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 and is_mixed else tensor


def load(
    network: Network, weights: Arrays, inputs: list[Tensor]
) -> tuple[Callable[..., Tensor], list[Tensor], list[Tensor]]:
    """The forward pass, its parameters and its running statistics."""
    trains = network.labels is not None
    tensors = {name: on_card(array, network) for name, array in weights.items()}
    if isinstance(network.forward, str):
        module = make_module(network.forward).train(trains)
        module.load_state_dict(tensors, assign=True)
        return module, list(module.parameters()), list(module.buffers())
    layers = TorchLayers({name: torch.nn.Parameter(tensor, trains) for name, tensor in tensors.items()})
    forward = partial(network.forward, layers)
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, enabled=trains):
        forward(*inputs)  # makes the running statistics
    return forward, list(layers.parameters.values()), [tensor for pair in layers.statistics.values() for tensor in pair]


def prepare(network: Network, weights: Arrays, batch: Arrays, mode: str) -> Callable[[], Tensor]:
    """Training is under autocast, with fused AdamW. Inference is wholly in bf16, or in true f32."""
    trains = network.labels is not None
    inputs = [on_card(batch[name], network) for name in network.inputs]
    labels = on_card(batch["labels"], network) if trains else None
    model, parameters, statistics = load(network, weights, inputs)

    def objective() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=trains, cache_enabled=False):
            y = model(*inputs)
            if labels is None:
                return y
            if labels.is_floating_point():
                return functional.mse_loss(y, labels)
            return functional.cross_entropy(y.flatten(0, -2), labels.flatten())

    for tensor in [*parameters, *statistics, *inputs]:
        torch._dynamo.mark_static_address(tensor)
    forward = in_mode(objective, mode)
    if labels is None:
        torch.set_grad_enabled(False)
        return captured(forward, lambda: None) if mode == "captured" else forward
    return training_step(forward, parameters, mode)


def in_mode(objective: Callable[[], Tensor], mode: str) -> Callable[[], Tensor]:
    if mode == "eager":
        return objective
    return torch.compile(objective, mode="reduce-overhead" if mode == "compiled" else None)


def training_step(forward: Callable[[], Tensor], parameters: Sequence[Tensor], mode: str) -> Callable[[], Tensor]:
    optimizer = torch.optim.AdamW(
        parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True, capturable=mode == "captured"
    )
    first_weights = [tensor.detach().cpu() for tensor in parameters] if mode == "captured" else []

    def step() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def undo_warm_up() -> None:
        for tensor, first in zip(parameters, first_weights, strict=True):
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
