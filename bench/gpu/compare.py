"""Times cotan on an NVIDIA GPU beside PyTorch's three modes, and prints the GPU table of docs/performance.md.

python bench/gpu/compare.py --build build                             everything
python bench/gpu/compare.py --build build gpt2 --sides cotan --profile
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

TORCH = [sys.executable, str(Path(__file__).with_name("gpu_torch.py"))]
WORKLOADS = ["mlp", "gpt-mini", "gpt2", "resnet50", "dit", "resnet50-inference", "minilm-inference"]
SIDES = ["cotan", "eager", "compiled", "captured"]
TOLERANCE = 0.05  # of the results' scale, in bf16: this only guards against timing different computations


def used_mebibytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


class Side:
    """A process that starts with empty caches, and sleeps between its rounds."""

    def __init__(self, side: str, workload: str, scratch: Path, options: argparse.Namespace) -> None:
        data, steps = scratch / f"{workload}.safetensors", str(options.steps)
        self.saved = scratch / f"{workload}-{side}.npz"
        command = [*TORCH, workload, data, side, self.saved, steps]
        if side == "cotan":
            program = options.build / "bin/cotan_bench_gpu"
            command = [program, workload, "--input", data, "--output", self.saved, "--steps", steps]
        caches = dict.fromkeys(["COTAN_CACHE", "TORCHINDUCTOR_CACHE_DIR"], str(scratch / f"{workload}-{side}"))
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | caches
        )
        self.first_seconds: float | None = None

    def answer(self) -> float:
        assert self.process.stdout
        return float(self.process.stdout.readline() or sys.exit(f"{self.process.args!r} failed"))

    def wait(self) -> float:
        self.first_seconds = self.first_seconds or self.answer()
        return self.first_seconds

    def ask(self, line: object) -> float:
        print(line, file=self.process.stdin, flush=True)
        return self.answer()

    def stop(self) -> int:
        """Gives the MiB of the card that it held."""
        before = used_mebibytes()
        self.process.communicate()
        return before - used_mebibytes()


def table_row(workload: str, sides: dict[str, Side], options: argparse.Namespace) -> str:
    results = [np.load(side.saved)["results"] for side in sides.values()]
    difference = max(np.abs(each - results[0]).max() for each in results) / np.abs(results[0]).max()
    if not difference <= TOLERANCE:
        print(f"{workload}: the sides' results differ by {difference:.1e} of their scale", file=sys.stderr)
    rounds = [[side.ask(options.seconds) for side in sides.values()] for _ in range(options.rounds)]
    if options.profile:
        sides["cotan"].ask("profile")
    ours, *theirs = best = np.min(rounds, axis=0) * 1e3
    cells = [
        workload if difference <= TOLERANCE else f"{workload} (WRONG)",
        *(f"{time:.3g}" for time in best),
        f"{min(theirs, default=ours) / ours:.2f}",
        " / ".join(f"{side.wait():.1f}" for side in sides.values()),
        " / ".join(str(side.stop()) for side in sides.values()),
        f"{difference:.0e}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--build", type=Path, required=True, help="cotan's build folder")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side in each round")
    parser.add_argument("--steps", type=int, default=3, help="the losses that must agree")
    parser.add_argument("--profile", action="store_true", help="list cotan's steps with their times")
    parser.add_argument(
        "--together", action="store_true", help="start all of PyTorch's sides at once, which slows each"
    )
    options = parser.parse_args()

    heads = [
        "Workload",
        *(f"{side}, ms" for side in options.sides),
        "Ratio",
        "First result, s",
        "Card, MiB",
        "Difference",
    ]
    rows = [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
    print(*rows, sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        scratch = Path(folder)
        for writer in [subprocess.Popen([*TORCH, name, f"{scratch}/{name}.safetensors"]) for name in options.workloads]:
            writer.wait()
        started: dict[str, dict[str, Side]] = {workload: {} for workload in options.workloads}
        for name in options.sides:
            for workload, sides in started.items():
                sides[name] = Side(name, workload, scratch, options)
                stack.enter_context(sides[name].process)
                if name == "cotan" or not options.together:
                    sides[name].wait()
        for sides in started.values():
            for side in sides.values():
                side.wait()
        for workload, sides in started.items():
            rows.append(table_row(workload, sides, options))
            print(rows[-1], flush=True)
    sys.exit(any("WRONG" in row for row in rows))


if __name__ == "__main__":
    main()
