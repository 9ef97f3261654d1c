"""The benchmarks' harness still runs. Nothing here looks at a speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

RUN = Path(__file__).parents[2] / "bench" / "run.py"


def test_a_workload_is_timed_beside_a_peer(command, tmp_path):
    words = [sys.executable, RUN, "--build", command.parents[1], "conv/grouped-2", "--quick", "--sides", "cotan"]
    table = subprocess.check_output([*words, "onnxruntime"], env=os.environ | {"COTAN_CACHE": str(tmp_path)}, text=True)
    assert "| cotan | ONNX Runtime | Ratio |" in table and "| grouped-2 |" in table


def test_a_training_step_is_timed(command):
    words = [command.with_name("cotan_bench_training"), "mlp", "--seconds", "0.01", "--json"]
    forward = 2 * 128 * (784 * 256 + 256 * 10)
    assert json.loads(subprocess.check_output(words))["flops"] == 3 * forward - 2 * 128 * 784 * 256
