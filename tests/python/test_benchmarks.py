"""The benchmarks' harness still runs. Nothing here looks at a speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "bench" / "run.py"


def test_a_workload_is_timed_beside_a_peer(command, tmp_path):
    words = [sys.executable, RUN, "--build", command.parents[1], "conv/grouped-2", "--quick", "--sides", "cotan"]
    table = subprocess.check_output([*words, "onnxruntime"], env=os.environ | {"COTAN_CACHE": str(tmp_path)}, text=True)
    assert "| cotan | ONNX Runtime | Ratio |" in table and "| grouped-2 |" in table


def test_a_training_step_is_timed(command):
    words = [command.with_name("cotan_bench_training"), "mlp", "--seconds", "0.01", "--json"]
    forward = 2 * 128 * (784 * 256 + 256 * 10)
    assert json.loads(subprocess.check_output(words))["flops"] == 3 * forward - 2 * 128 * 784 * 256


def test_many_cores_are_simulated(command, monkeypatch):
    monkeypatch.syspath_prepend(RUN.parent)
    import simulation

    # The second thread finishes its run at 2, and takes the first one's other task.
    overheads = simulation.THEFT_SECONDS + simulation.HAND_OFF_SECONDS
    assert simulation.Loop(2, [3, 4, 1, 1]).seconds() == pytest.approx(6 + overheads, abs=1e-9)

    words = [command.with_name("cotan_bench_cores"), "train", "mlp", "adamw", "2", "1", "16"]
    runs = simulation.steady_runs(subprocess.check_output(words, text=True))
    assert not any(step.loops for step in runs[1])
    assert max(loop.threads for step in runs[16] if "matmul" in step.name for loop in step.loops) == 16
    assert "| matmul" in simulation.losses(runs, 16)
