"""Each folder here holds programs that follow one release's manual. Every later release must pass them unchanged."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_its_programs_pass(release, command, run_cpp, tmp_path):
    subprocess.run([sys.executable, release / "package.py"], cwd=tmp_path, check=True)
    environment = os.environ | {"PATH": f"{command.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", release / "command.sh"], cwd=tmp_path, env=environment, check=True)
    run_cpp(release / "library.cpp")
