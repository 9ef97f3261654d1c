"""Times cotan beside its peers, and prints the tables of docs/performance.md.

python bench/run.py --build build                                everything
python bench/run.py --build build training inference/minilm      one table, and one workload
python bench/run.py --build build conv --sides cotan --quick     one side, for one short round
python bench/run.py --build build language/smol360-q4_0-short    one row of the language models
"""

import argparse
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import chart
import int8
import language
import lora
import numpy as np
import report
import simulation
import spreadsheet
from system import cores, held_to
from workloads import TABLES, Workload

HERE = Path(__file__).resolve().parent
PEER_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "ORT_DISABLE_TELEMETRY": "1"}
PROGRAMS = ["peak", *report.PROGRAM_TABLES]  # cotan_bench_NAME measures these by itself
WORDED_TABLES = {
    "language": language.run,
    "lora": lora.run,
    "spreadsheet": spreadsheet.run,
    "cores": simulation.run,
}  # these choose their rows by words
ROUND_SECONDS = {"inference": 0.6, "int8": 0.6, "training": 0.8, "conv": 0.1, "serving": 0}
SETTLE_SECONDS = 0.1  # a side's threads spin for a while after its round
PATIENCE_SECONDS = 300  # OpenVINO has been seen to deadlock under eight callers
TOLERANCE = 1e-3  # of the result's scale: this only guards against timing different computations


class Cotan:
    """Runs cotan's own programs, afresh for each round."""

    def __init__(self, workload: Workload, options: argparse.Namespace, threads: int, scratch: Path) -> None:
        flags: list[str | Path] = [
            "--input",
            workload.inputs,
            "--device",
            options.device,
            "--threads",
            str(threads),
            "--json",
        ]
        programs, saved = options.build / "bin", scratch / "cotan.npz"
        if workload.kind == "training":
            self.command = [programs / "cotan_bench_training", workload.name, *flags]
            first = [*self.command, "--seconds", "0.001"]
        else:
            self.command = [programs / "cotan", "bench", workload.model, *flags]
            first = [programs / "cotan", "run", workload.model, *flags]
        subprocess.run([*first, "--output", saved], check=True, stdout=subprocess.DEVNULL)
        (self.result,) = np.load(saved).values()

    def time(self, seconds: float) -> Any:
        return json.loads(subprocess.check_output([*self.command, "--seconds", str(seconds)]))


class Peer:
    """Talks to a peer.py, which sleeps between its rounds."""

    def __init__(self, process: "subprocess.Popen[str]", saved: Path) -> None:
        self.process = process
        self.answer()
        self.result = np.load(saved)

    def answer(self) -> Any:
        assert self.process.stdout
        if not select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0]:
            self.process.kill()
            sys.exit(f"{self.process.args!r} hangs")
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"{self.process.args!r} failed")
        return json.loads(line)

    def time(self, seconds: float) -> Any:
        print(seconds, file=self.process.stdin, flush=True)
        return self.answer()


def module_folders(options: argparse.Namespace) -> list[str]:
    """Where zoo.py and cotan's package are."""
    return [str(HERE.parent / "tools"), str(options.build.resolve() / "python")]


def environment(options: argparse.Namespace) -> dict[str, str]:
    return os.environ | PEER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(module_folders(options))}


@contextmanager
def start(side: str, workload: Workload, options: argparse.Namespace, threads: int) -> Iterator[Cotan | Peer]:
    with tempfile.TemporaryDirectory() as scratch:
        if side == "cotan" and workload.kind not in ("serving", "int8"):
            yield Cotan(workload, options, threads, Path(scratch))
            return
        saved = Path(scratch, "result.npy")
        words = [HERE / "peer.py", side, workload.table, workload.name, threads, saved]
        with subprocess.Popen(
            [sys.executable, *map(str, words)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment(options),
        ) as process:
            yield Peer(process, saved)


def check_agreement(workload: Workload, sides: dict[str, Cotan | Peer]) -> None:
    (first, expected), *others = ((name, side.result) for name, side in sides.items())
    for name, result in others:
        error = np.abs(result - expected).max() / np.abs(expected).max()
        if not error <= TOLERANCE:
            sys.exit(f"{workload}: {name} and {first} differ by {error:.1e} of the result's scale")


def check_accuracy(workload: Workload, sides: dict[str, Cotan | Peer]) -> dict[str, float]:
    """Quantized results do not agree, so each is compared with the float model's."""
    errors = {name: int8.error(side.result, np.load(workload.float_result)) for name, side in sides.items()}
    if not errors.get("cotan", 0) <= errors.get("onnxruntime", np.inf) * int8.ERROR_MARGIN:
        sys.exit(f"{workload}: cotan is further from the float model than ONNX Runtime is: {errors}")
    return errors


def measure(workload: Workload, options: argparse.Namespace) -> report.Row:
    """Each side's round with the best median."""
    table = TABLES[workload.table]
    threads = table.threads or options.threads
    names = [name for name in ["cotan", *table.peers] if not options.sides or name in options.sides]
    if not names:
        return {}
    seconds = ROUND_SECONDS[workload.kind] * table.round_share * (0.5 if options.quick else 1)
    rounds: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    with held_to(threads), ExitStack() as stack:
        sides = {name: stack.enter_context(start(name, workload, options, threads)) for name in names}
        errors = check_accuracy(workload, sides) if workload.kind == "int8" else {}
        if not errors:
            check_agreement(workload, sides)
        for _ in range(1 if options.quick else options.rounds):
            for name, side in sides.items():
                time.sleep(SETTLE_SECONDS if names != ["cotan"] else 0)
                rounds[name].append(side.time(seconds) | ({"error": errors[name]} if errors else {}))
    return {name: min(results, key=lambda result: result["median_ms"]) for name, results in rounds.items()}


def chosen_workloads(words: list[str]) -> list[Workload]:
    chosen = []
    for word in words:
        table, _, name = word.partition("/")
        if table not in TABLES:
            sys.exit(f"{word} is unknown; the tables are {', '.join([*TABLES, *PROGRAMS, *WORDED_TABLES])}")
        names = TABLES[table].names
        if (
            name and name not in names and TABLES[table].kind not in ("inference", "int8")
        ):  # these take all of tools/zoo.py
            sys.exit(f"{word} is unknown; that table has {', '.join(names)}")
        chosen += [Workload(table, name) for name in ([name] if name else names)]
    return chosen


def measure_all(options: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    worded = [word for word in options.workloads if word.partition("/")[0] in WORDED_TABLES]
    workloads = chosen_workloads([word for word in options.workloads if word not in PROGRAMS + worded])
    for workload in workloads:
        workload.write_files()
    for name in PROGRAMS:
        if name in options.workloads:
            program = options.build / "bin" / f"cotan_bench_{name}"
            with held_to(options.threads):
                output = subprocess.check_output([program, str(options.threads)], text=True)
            yield name, output.strip()
    for workload in workloads:
        if row := measure(workload, options):
            times = (f"{name} {side['median_ms']:.4g} ms" for name, side in row.items())
            print(workload, *times, sep="  ", file=sys.stderr)
            yield str(workload), row
    for name, run in WORDED_TABLES.items():
        if choices := [word.partition("/")[2] for word in worded if word.partition("/")[0] == name]:
            with held_to(options.threads):
                text = run(choices, options, environment(options))
            yield name, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=[*TABLES, *PROGRAMS, *WORDED_TABLES], metavar="TABLE[/NAME]")
    parser.add_argument("--build", type=Path, required=True, help="cotan's build folder")
    parser.add_argument("--sides", nargs="+", choices=["cotan", *report.PEER_NAMES])
    parser.add_argument("--quick", action="store_true", help="one short round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(cores()))
    parser.add_argument("--device", default="cpu", help="for cotan's side")
    parser.add_argument("--results", type=Path, help="a JSON file to add the results to; the tables show all of it")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in; by default BUILD/bench.svg")
    options = parser.parse_args()
    sys.path += module_folders(options)

    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for name, result in measure_all(options):
        results[name] = result
        if options.results:
            options.results.write_text(json.dumps(results, indent=1))
    print(report.tables(results))
    if ratios := report.time_ratios(results):
        (options.chart or options.build / "bench.svg").write_text(chart.svg(ratios))


if __name__ == "__main__":
    main()
