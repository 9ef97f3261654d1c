"""Runs the built command, which the COTAN environment variable names."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def command():
    """The path of the command. Other built programs are beside it."""
    return Path(os.environ.get("COTAN", Path(__file__).parents[1] / "build/bin/cotan"))


@pytest.fixture(scope="session")
def cotan(command):
    """cotan("run", model, ...) gives the finished process, after checking its exit status."""

    def run(*arguments, status=0, **options):
        done = subprocess.run([command, *map(str, arguments)], capture_output=True, text=True, check=False, **options)
        assert status is None or done.returncode == status, f"exit status {done.returncode}: {done.stderr}"
        return done

    return run
