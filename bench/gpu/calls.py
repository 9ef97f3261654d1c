"""Times calls from Python that give an NVIDIA GPU next to nothing to do, and prints that table of the docs.

python bench/gpu/calls.py --build build

The model is a layer of 16 x 16 with a relu, on PyTorch's tensors on the card.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpu_jobs import median_seconds
from gpu_tables import print_head, print_row
from gpu_torch import captured, training_step
from gpu_workloads import DEVICE

WIDTH = 16
Calls = dict[str, Callable[[], Any]]


def cotan_calls(x: torch.Tensor, weights: torch.Tensor) -> Calls:
    import cotan  # once the build is on the path

    first = weights.cpu().numpy()
    model = cotan.Func("layer", lambda g: cotan.relu(g.input("x", ["rows", WIDTH]) @ g.param("w", first)))
    session, feeds, out = cotan.Session(DEVICE), {"x": x}, [torch.empty_like(x)]
    compiled = session.compile(model.graph(feeds))
    trainer = cotan.Trainer(model, cotan.mse_loss("labels"), cotan.AdamW(), device=DEVICE)
    batch, on_host = {"x": x, "labels": x}, {"x": x.cpu().numpy()}
    return {
        "`Func.run_on`": lambda: model.run_on(session, feeds),
        "`CompiledGraph.run`, with `out`": lambda: compiled.run(feeds, out=out),
        "From NumPy to NumPy": lambda: np.asarray(model.run_on(session, on_host)[0]),
        "`Trainer.step`": lambda: trainer.step(batch),
    }


def torch_calls(x: torch.Tensor, weights: torch.Tensor) -> Calls:
    trained, on_host = weights.clone().requires_grad_(), x.cpu()
    step = training_step(lambda: torch.nn.functional.mse_loss((x @ trained).relu(), x), [trained], "eager")
    return {
        "PyTorch, eager": lambda: (x @ weights).relu(),
        "PyTorch, captured": captured(lambda: (x @ weights).relu(), lambda: None),
        "PyTorch, from the host to the host": lambda: (on_host.to(DEVICE) @ weights).relu().cpu(),
        "PyTorch, an eager step": step.call,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build", type=Path, required=True, help="cotan's build folder")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing")
    options = parser.parse_args()
    sys.path.insert(0, str(options.build / "python"))
    x, weights = torch.randn(2, WIDTH, WIDTH, device=DEVICE)
    streams = torch.cuda.default_stream(), torch.cuda.Stream()
    print_head(["Call", "µs", "On another stream"])
    for name, call in (cotan_calls(x, weights) | torch_calls(x, weights)).items():
        times = []
        for stream in streams:
            with torch.cuda.stream(stream):
                for _ in range(3):  # which compile, and record the CUDA graph
                    call()
                times.append(f"{median_seconds(call, options.seconds) * 1e6:.0f}")
        print_row([name, *times])


if __name__ == "__main__":
    main()
