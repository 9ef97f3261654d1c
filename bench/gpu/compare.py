"""Times cotan on an NVIDIA GPU beside PyTorch and JAX, and prints the GPU tables of the docs.

python bench/gpu/compare.py --build build                             everything
python bench/gpu/compare.py --build build gpt2 --sides cotan --profile

cotan has two sides: "cotan" builds the network with the API, and "onnx" is `cotan bench` on PyTorch's export of it.
The networks that are PyTorch modules have neither the first of those nor JAX, and get tables of their own.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from gpu_networks import LAYERED, MODULES, PEAK_SIDE, WORKLOADS
from gpu_sides import Command, Server, Side, network_server, script

OURS = ["cotan", "onnx"]
PEERS = ["captured", "compiled", "eager", "jax"]
TOLERANCE = 0.05  # of the results' scale, in bf16
SHOWN_STEPS = [1, 10, 25, 50, 100, 200]
Sides = dict[str, Side]


def print_table(heads: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heads, *rows)]
    print(lines[0], "|---" + "|--:" * (len(heads) - 1) + "|", *lines[1:], "", sep="\n", flush=True)


def print_comparison(
    title: str, table: dict[str, Sides], figure: Callable[[Side], float], rivals: Sequence[str] = PEERS
) -> None:
    """A figure for each side, and the least of the rivals' over each of ours."""
    names = list(next(iter(table.values())))
    rivals = [name for name in names if name in rivals]
    ours = [name for name in names if name in OURS and rivals]
    rows, ratios = [], []
    for workload, sides in table.items():
        figures = {name: figure(side) for name, side in sides.items()}
        ratios.append([min(figures[rival] for rival in rivals) / figures[name] for name in ours])
        cells = [f"{value:.3g}" if value < 1000 else f"{value:.0f}" for value in figures.values()]
        rows.append([workload, *cells, *(f"{ratio:.2f}" for ratio in ratios[-1])])
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)]
    rows.append(["geometric mean", *[""] * len(names), *means])
    print_table([title, *names, *(f"Ratio, {name}" for name in ours)], rows)


def differences(sides: Sides) -> dict[str, float]:
    """From the first peer's results, over their scale."""
    expected = sides[next((name for name in sides if name in PEERS), next(iter(sides)))].results()
    return {name: np.abs(side.results() - expected).max() / np.abs(expected).max() for name, side in sides.items()}


def print_agreement(table: dict[str, Sides]) -> bool:
    found = {workload: differences(sides) for workload, sides in table.items()}
    rows = [[workload, *(f"{value:.1e}" for value in row.values())] for workload, row in found.items()]
    print_table(["Largest difference", *next(iter(table.values()))], rows)
    curves = [
        [f"{workload}, {name}", *(f"{side.results()[step - 1]:.4f}" for step in SHOWN_STEPS)]
        for workload, sides in table.items()
        for name, side in sides.items()
        if side.network.compared_steps >= SHOWN_STEPS[-1]
    ]
    if curves:
        print_table(["Loss at step", *SHOWN_STEPS], curves)
    return all(value <= TOLERANCE for row in found.values() for value in row.values())


def print_shares(table: dict[str, Sides], flops: dict[str, float], peak: float) -> None:
    rows = [
        [workload, f"{count / 1e9:.4g}", *(f"{count / side.seconds / peak:.1%}" for side in table[workload].values())]
        for workload, count in flops.items()
    ]
    print_table([f"Of {peak / 1e12:.0f} TFLOP/s", "GFLOP", *next(iter(table.values()))], rows)


def write_files(folder: Path, workloads: list[str]) -> None:
    missing = [name for name in workloads if not (folder / f"{name}-weights.safetensors").exists()]
    writers = [subprocess.Popen([*script("gpu_export.py"), name, folder / name]) for name in missing]
    if any([writer.wait() for writer in writers]):
        sys.exit("the models could not be exported")


def start_sides(
    folder: Path, workloads: list[str], names: list[str], options: argparse.Namespace, stack: ExitStack
) -> dict[str, Sides]:
    """Ours and the first peer always start alone, so that their first results can be compared."""
    table: dict[str, Sides] = {workload: {} for workload in workloads}
    starting: list[Server] = []
    peers = [name for name in PEERS if name in names]
    for name in [name for name in OURS if name in names] + peers:
        for workload, sides in table.items():
            if name == "onnx":
                sides[name] = Command(name, folder / workload, options.build, options.rounds * options.seconds)
                continue
            sides[name] = server = network_server(name, folder / workload, options.build)
            stack.enter_context(server.process)
            starting.append(server)
            if name in OURS or name == peers[0] or not options.together:
                starting.pop().wait()
    for server in starting:
        server.wait()
    return table


def measure(sides: Sides, options: argparse.Namespace) -> float:
    """Gives the FLOPs of a call, or 0 if no side counts them."""
    servers = {name: side for name, side in sides.items() if isinstance(side, Server)}
    for _ in range(options.rounds):
        for server in servers.values():
            server.time(options.seconds)
    flops = servers["cotan"].ask("flops") if "cotan" in servers else 0
    if options.profile and "cotan" in servers:
        servers["cotan"].ask("profile")
    for server in servers.values():
        server.stop()
    return flops


def measure_peak(folder: Path, options: argparse.Namespace) -> float:
    server = network_server("eager", folder / "peak", options.build)
    with server.process:
        server.wait()
        for _ in range(options.rounds):
            server.time(0)  # briefly, before the card slows down for its power limit
    return 2 * PEAK_SIDE**3 / server.seconds


def compare(folder: Path, workloads: list[str], names: list[str], options: argparse.Namespace) -> bool:
    """Prints the tables, and says whether the sides' results agree."""
    if not workloads or not names:
        return True
    with ExitStack() as stack:
        table = start_sides(folder, workloads, names, options, stack)
        agrees = print_agreement(table)
        flops = {workload: measure(sides, options) for workload, sides in table.items()}
    print_comparison("Time, ms", table, lambda side: side.seconds * 1e3)
    print_comparison("First result, s", table, lambda side: side.first_seconds, ["captured", "compiled"])
    print_comparison("Card, MiB", table, lambda side: side.mebibytes)
    if "cotan" in names:
        print_shares(table, flops, measure_peak(folder, options))
    return agrees


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--build", type=Path, required=True, help="cotan's build folder")
    parser.add_argument("--sides", nargs="+", choices=OURS + PEERS, default=OURS + PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side in each round")
    parser.add_argument("--profile", action="store_true", help="list cotan's steps with their times")
    parser.add_argument("--together", action="store_true", help="let all peers but the first start side by side")
    parser.add_argument("--folder", type=Path, help="where to keep the models and results for another run")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"], check=True)
    with ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        write_files(folder, [*options.workloads, "peak"])
        agrees = True
        for family, lacking in (LAYERED, []), (MODULES, ["cotan", "jax"]):
            workloads = [name for name in options.workloads if name in family]
            agrees &= compare(folder, workloads, [name for name in options.sides if name not in lacking], options)
    sys.exit(None if agrees else "the sides' results differ")


if __name__ == "__main__":
    main()
