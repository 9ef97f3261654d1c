"""How the gpt-mini step scales from one rank to several, each with one thread and a batch of 8: cotan over Open MPI,
and PyTorch's DistributedDataParallel over Gloo. Both talk by TCP on loopback, and start from the same weights."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from networks import COMPARED_STEPS, LEARNING_RATE, NETWORKS, WEIGHT_DECAY
from workloads import Arrays

NETWORK = NETWORKS["gpt-mini"]
ROWS, LENGTH = NETWORK.input_shape
LOOPBACK = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
Step = Callable[[], float]


def gpt_mini(graph: Any, weights: Arrays) -> Any:
    """The network of training.cpp, with a dynamic batch."""
    import cotan

    def param(name: str) -> Any:
        return graph.param(name, weights[name])

    def linear(x: Any, name: str) -> Any:
        return x @ cotan.transpose(param(f"{name}.weight")) + param(f"{name}.bias")

    def norm(x: Any, name: str) -> Any:
        return cotan.layer_norm(x, param(f"{name}.weight"), param(f"{name}.bias"))

    x = cotan.gather(param("tokens"), graph.input("x", ["batch", LENGTH], "i64")) + param("positions")
    for block in (f"block{index}" for index in range(4)):
        qkv = cotan.reshape(linear(norm(x, f"{block}.norm0"), f"{block}.qkv"), [x.shape[0], LENGTH, 12, -1])
        q, k, v = cotan.split(qkv, [4, 4, 4], 2)
        x = x + linear(cotan.reshape(cotan.attention(q, k, v, "BSHD", causal=True), x.shape), f"{block}.out")
        x = x + linear(cotan.gelu(linear(norm(x, f"{block}.norm1"), f"{block}.up")), f"{block}.down")
    return norm(x, "norm") @ cotan.transpose(param("tokens"))


def cotan_step(weights: Arrays, batch: Arrays) -> Step:
    import cotan

    model = cotan.Func("gpt-mini", lambda graph: gpt_mini(graph, weights))
    optimizer = cotan.AdamW(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    trainer = cotan.Trainer(model, cotan.cross_entropy_loss("labels"), optimizer, device="cpu", threads=1)
    return lambda: trainer.step(batch).loss()


def torch_step(weights: Arrays, batch: Arrays, rank: int, ranks: int, folder: Path) -> Step:
    import torch
    from torch_side import TorchLayers

    torch.set_num_threads(1)
    x, labels = (torch.from_numpy(batch[name][rank * ROWS : (rank + 1) * ROWS]) for name in ("x", "labels"))
    layers = TorchLayers(weights)
    NETWORK.forward(layers, x)
    layers.parameters = {name: torch.nn.Parameter(value.detach()) for name, value in layers.parameters.items()}

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(layers.parameters.values())

        def forward(self, x: Any) -> Any:
            return NETWORK.forward(layers, x)

    model: Any = Model()
    if ranks > 1:
        store = folder / f"store-{os.getppid()}"
        torch.distributed.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=ranks)
        # At the default of 25 MiB nearly all of this model would be one bucket, which overlaps nothing.
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=2)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x).flatten(0, 1), labels.flatten())
        loss.backward()
        optimizer.step()
        mean = loss.detach() / ranks
        if ranks > 1:
            torch.distributed.all_reduce(mean)
        return mean.item()

    return step


def be_a_rank(side: str, folder: Path, steps: int) -> None:
    rank, ranks = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
    weights = dict(np.load(folder / "weights.npz"))
    tokens = np.random.default_rng(0).integers(NETWORK.classes, size=(2, ranks * ROWS, LENGTH))
    batch = {"x": tokens[0], "labels": tokens[1]}
    step = cotan_step(weights, batch) if side == "cotan" else torch_step(weights, batch, rank, ranks, folder)
    losses = [step() for _ in range(COMPARED_STEPS)]
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(json.dumps({"losses": losses, "seconds": statistics.median(times)}))


def launch(side: str, ranks: int, folder: str, options: argparse.Namespace) -> Any:
    mpirun = shutil.which("mpirun.openmpi") or "mpirun"
    words = [mpirun, "--allow-run-as-root", "--bind-to", "hwthread", "--use-hwthread-cpus", *LOOPBACK.split()]
    words += ["-n", str(ranks), sys.executable, __file__, "--steps", str(options.steps), "--rank-of", side, folder]
    environment = os.environ | {"PYTHONPATH": str(options.build.resolve() / "python"), "GLOO_SOCKET_IFNAME": "lo"}
    return json.loads(subprocess.run(words, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout)


def compare(options: argparse.Namespace) -> None:
    from torch_side import training_data

    sides, counts = ("cotan", "torch"), (1, options.ranks)
    seconds: dict[tuple[str, int], list[float]] = {(side, ranks): [] for side in sides for ranks in counts}
    with tempfile.TemporaryDirectory() as folder:
        weights: dict[str, Any] = training_data("gpt-mini")
        np.savez(f"{folder}/weights.npz", **weights)
        for ranks in counts * options.rounds:
            ours, theirs = (launch(side, ranks, folder, options) for side in sides)
            np.testing.assert_allclose(ours["losses"], theirs["losses"], atol=1e-3)
            seconds["cotan", ranks].append(ours["seconds"])
            seconds["torch", ranks].append(theirs["seconds"])
    print(
        f"| | 1 rank, ms | {options.ranks} ranks, ms | Samples/s | Throughput against 1 rank |\n|---|---|---|---|---|"
    )
    for side, title in zip(sides, ("cotan", "PyTorch DDP, Gloo"), strict=True):
        one, several = (statistics.median(seconds[side, ranks]) for ranks in counts)
        speed, gain = options.ranks * ROWS / several, options.ranks * one / several
        print(f"| {title} | {one * 1e3:.0f} | {several * 1e3:.0f} | {speed:.1f} | {gain:.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=15, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))
    if options.rank_of:
        be_a_rank(options.rank_of[0], Path(options.rank_of[1]), options.steps)
    else:
        compare(options)


if __name__ == "__main__":
    main()
