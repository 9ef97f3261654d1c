"""PyTorch's side of the GPU benchmarks: eager, compiled, or compiled and captured as one CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from gpu_jobs import Side
from gpu_workloads import COMPARED_STEPS, DEVICE, LEARNING_RATE, WEIGHT_DECAY, Workload
from torch import Tensor
from torch.nn import functional

WARM_UP_CALLS = 3  # before a capture
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def fetch(result: Tensor) -> Any:
    return result.cpu().float().numpy()


def on_card(tensor: Tensor, workload: Workload) -> Tensor:
    if workload.is_f32 or not tensor.is_floating_point():
        return tensor.to(DEVICE)  # in f32, cuDNN's fast kernels are for channels first
    layout = CHANNELS_LAST.get(tensor.ndim, torch.preserve_format)
    return tensor.to(DEVICE, torch.float32 if workload.labels else torch.bfloat16, memory_format=layout)


def loss_of(y: Tensor, labels: Tensor) -> Tensor:
    if labels.is_floating_point():
        return functional.mse_loss(y, labels)
    if y.ndim > 3:  # a class for each pixel
        return functional.cross_entropy(y, labels)
    return functional.cross_entropy(y.flatten(0, -2), labels.flatten())


def prepare(workload: Workload, mode: str) -> Side:
    """In bf16, training is under autocast and inference is wholly in that type."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    model, named_inputs, host_labels = workload.seeded()
    trains = host_labels is not None
    model.train(trains)._apply(lambda tensor: on_card(tensor, workload))
    inputs = [on_card(tensor, workload) for tensor in named_inputs.values()]
    labels = None if host_labels is None else on_card(host_labels, workload)

    def objective() -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=trains and not workload.is_f32, cache_enabled=False):
            y = model(*inputs)
            return y if labels is None else loss_of(y, labels)

    forward = in_mode(objective, mode, freezes=not trains)
    if trains:
        return training_step(forward, list(model.parameters()), mode)
    torch.set_grad_enabled(False)
    return Side(captured(forward, lambda: None) if mode == "captured" else forward, fetch)


def in_mode(objective: Callable[[], Tensor], mode: str, freezes: bool = False) -> Callable[[], Tensor]:
    """Frozen weights are constants to the compiler, which folds batch norms into them."""
    if mode == "eager":
        return objective
    from torch._inductor import config

    config.freezing = freezes
    return torch.compile(objective, mode="reduce-overhead" if mode == "compiled" else None)


def training_step(forward: Callable[[], Tensor], parameters: Sequence[Tensor], mode: str) -> Side:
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
        optimizer.zero_grad()

    return Side(captured(step, undo_warm_up) if mode == "captured" else step, fetch, COMPARED_STEPS)


def captured(call: Callable[[], Tensor], after_warm_up: Callable[[], None]) -> Callable[[], Tensor]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_CALLS):
            call()
    torch.cuda.synchronize()
    after_warm_up()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = call()

    def replay(_owner: object = call) -> Tensor:  # which keeps alive the tensors that the graph reads
        graph.replay()
        return result

    return replay
