"""Finds what was built: the command, which the COTAN environment variable names, and the package of the same build."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = Path(os.environ.get("COTAN", Path(__file__).parents[1] / "build/bin/cotan"))

# For `import cotan`, here and in the programs that tests start.
sys.path.insert(0, str(COMMAND.parents[1] / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="session")
def command():
    """The path of the command. Other built programs are beside it."""
    return COMMAND


@pytest.fixture(scope="session")
def cotan(command):
    """cotan("run", model, ...) gives the finished process, after checking its exit status."""

    def run(*arguments, status=0, **options):
        done = subprocess.run([command, *map(str, arguments)], capture_output=True, text=True, check=False, **options)
        assert status is None or done.returncode == status, f"exit status {done.returncode}: {done.stderr}"
        return done

    return run


@pytest.fixture
def run_cpp(tmp_path):
    """Builds a program against the headers and the shared library, runs it in `tmp_path`, and gives its output."""

    def run(source):
        library, include = COMMAND.parents[1] / "lib", Path(__file__).parents[1] / "include"
        flags = ["-std=c++20", f"-I{include}", f"-L{library}", f"-Wl,-rpath,{library}", "-lcotan"]
        subprocess.run(["c++", source, *flags], cwd=tmp_path, check=True)
        done = subprocess.run(["./a.out"], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=False)
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run
