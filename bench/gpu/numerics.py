"""Times linear algebra and Fourier transforms on an NVIDIA GPU beside PyTorch's, and prints that table of the docs.

python bench/gpu/numerics.py --build build

Each side computes the sum of a result's squares in f64, without and with its gradient, on tensors that are on the card.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from gpu_jobs import median_seconds
from gpu_tables import print_head, print_row
from gpu_workloads import DEVICE

Function = Callable[[Any, Any], Any]

MATRICES = [(4096, 4, 4), (64, 64, 64), (1, 1024, 1024)]
SIGNALS = [(1024, 4096), (64, 10_007)]
CASES: dict[str, tuple[Function, list[Any]]] = {
    "solve": (lambda m, a: m.solve(a, a[..., :1] + 1), MATRICES),
    "cholesky": (lambda m, a: m.cholesky(a), MATRICES),
    "qr": (lambda m, a: m.qr(a)[0] ** 2, MATRICES),
    "eigh": (lambda m, a: m.eigh(a)[0], MATRICES),
    "svd": (lambda m, a: m.svd(a, full_matrices=False)[1], MATRICES),
    "rfft": (lambda m, x: m.rfft(x), SIGNALS),
}
TORCH = SimpleNamespace(**vars(torch.linalg), rfft=lambda x: torch.view_as_real(torch.fft.rfft(x)))


def operand(shape: tuple[int, ...]) -> torch.Tensor:
    x = torch.randn(shape, dtype=torch.float64, device=DEVICE)
    return x if len(shape) == 2 else x @ x.mT / shape[-1] + torch.eye(shape[-1], device=DEVICE)


def calls_of(function: Function, x: torch.Tensor) -> list[Callable[[], Any]]:
    """cotan's value and PyTorch's, and then their gradients."""
    import cotan  # once the build is on the path

    func = cotan.Func("loss", lambda g: cotan.sum(function(cotan, g.input("x", list(x.shape), "f64")) ** 2))
    gradient, session, traced = func.value_and_grad(["x"]), cotan.Session(DEVICE), x.clone().requires_grad_()
    return [
        lambda: func.run_on(session, {"x": x})[0],
        lambda: function(TORCH, x).square().sum(),
        lambda: gradient.run_on(session, {"x": x})[1],
        lambda: torch.autograd.grad(function(TORCH, traced).square().sum(), traced)[0],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build", type=Path, required=True, help="cotan's build folder")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each timing")
    options = parser.parse_args()
    sys.path.insert(0, str(options.build / "python"))
    print_head(["Function", "Operand", "cotan, ms", "PyTorch", "With the gradient", "PyTorch"])
    for name, (function, shapes) in CASES.items():
        for shape in shapes:
            calls = calls_of(function, operand(shape))
            for _ in range(2):  # which compile, and record the CUDA graphs
                results = [torch.from_dlpack(call()) for call in calls]
            torch.testing.assert_close(results[0::2], results[1::2])
            times = [f"{median_seconds(call, options.seconds) * 1e3:.3g}" for call in calls]
            print_row([f"`{name}`", " × ".join(map(str, shape)), *times])


if __name__ == "__main__":
    main()
