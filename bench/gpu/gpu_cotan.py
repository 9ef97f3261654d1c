"""cotan's side of the GPU benchmarks: PyTorch's export, called from Python on PyTorch's tensors on the card."""

from collections.abc import Callable
from pathlib import Path

import cotan
import numpy as np
import torch
from gpu_jobs import Side
from gpu_workloads import COMPARED_STEPS, DEVICE, LEARNING_RATE, WEIGHT_DECAY, Workload


def profiler(profile: Callable[[], cotan.Plan], path: Path | None) -> Callable[[], None]:
    def write() -> None:
        if path:
            path.write_text("".join(f"{step.seconds * 1e6:.1f} us\t{describe(step)}\n" for step in profile().steps))

    return write


def describe(step: cotan.PlanStep) -> str:
    def listed(types: list[cotan.TensorType]) -> str:
        return " ".join(f"{each.dtype.name.lower()}{list(each.shape)}".replace(" ", "") for each in types)

    return f"{step.kernel}\t{listed(step.operands)} -> {listed(step.results)}"


def prepare(workload: Workload, path: Path, profiles: bool) -> Side:
    """Exports the model to `path`, and leaves the profile beside it."""
    module, inputs, labels = workload.seeded()
    # The exporter's optimiser would fold batch norms and tables of biases, and leave another model to train.
    folds = labels is None or not list(module.buffers())
    torch.onnx.export(module, tuple(inputs.values()), path, input_names=list(inputs), optimize=folds, verbose=False)
    model = cotan.load_onnx(path)
    feeds = {name: tensor.to(DEVICE) for name, tensor in inputs.items()}
    policy = "f32" if workload.is_f32 else "mixed-bf16"
    report = path.with_suffix(".profile") if profiles else None

    if labels is None:
        session = cotan.Session(DEVICE, policy=policy)
        return Side(
            call=lambda: model.run_on(session, feeds),
            fetch=lambda outputs: np.array(outputs[0]),
            after_timing=profiler(lambda: session.compile(model.graph(feeds)).profile(feeds), report),
        )
    feeds["labels"] = labels.to(DEVICE)
    trainer = cotan.Trainer(
        model,
        cotan.mse_loss("labels") if labels.is_floating_point() else cotan.cross_entropy_loss("labels"),
        cotan.AdamW(lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY),
        device=DEVICE,
        policy=policy,
        freeze=[name for name, mask in module.named_buffers() if mask.ndim > 1 and mask.is_floating_point()],
        update_statistics=True,
    )
    return Side(
        call=lambda: trainer.step(feeds),
        fetch=lambda result: result.loss(),
        compared_calls=COMPARED_STEPS,
        after_timing=profiler(lambda: trainer.profile(feeds), report),
    )
