"""`cotan devices` explains each way in which MLX or its module can be missing or wrong."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VERSION = re.search(r"^mlx\[cpu\]==([\d.]+)", (ROOT / "requirements/test.txt").read_text(), re.MULTILINE)[1]
ADVICE = f"pip install 'mlx[cpu]=={VERSION}'"


@pytest.fixture
def folder(command, tmp_path):
    """A copy of the library and the module, with the tests' wheels in reach."""
    built = command.parents[1] / "lib"
    if sys.platform != "linux" or not (built / "libcotan_mlx.so").exists():
        pytest.skip("needs Linux, and a build with the mlx device")
    for name in "libcotan.so.0", "libcotan_mlx.so":
        shutil.copy(built / name, tmp_path)
    (tmp_path / "site-packages").symlink_to(built / "site-packages")
    return tmp_path


def status(cotan, folder):
    listing = cotan("devices", env={"LD_LIBRARY_PATH": str(folder)}).stdout
    return next(line for line in listing.splitlines() if line.startswith("mlx"))


def compile_library(path, source):
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", path], input=source, text=True, check=True)


def test_the_extra_brings_the_version_that_is_tested():
    assert f'"mlx[cpu]=={VERSION}"' in (ROOT / "pyproject.toml").read_text()


def test_a_missing_library(cotan, folder):
    assert f"MLX {VERSION}" in status(cotan, folder) and ADVICE not in status(cotan, folder)
    (folder / "site-packages").unlink()
    assert f"MLX (libmlx.so) was not found; `{ADVICE}`" in status(cotan, folder)


@pytest.mark.parametrize(
    ("functions", "found"),
    [('const char* version() { return "9.1.2"; } void clear_streams() {}', "MLX 9.1.2"), ("", "an older MLX")],
)
def test_another_version(cotan, folder, functions, found):
    compile_library(folder / "libmlx.so", f"namespace mlx::core {{ {functions} }}")
    assert f"{folder}/libmlx.so is {found}, but cotan was built for MLX {VERSION}; `{ADVICE}`" in status(cotan, folder)


def test_a_missing_or_foreign_module(cotan, folder):
    (folder / "libcotan_mlx.so").unlink()
    assert "libcotan_mlx.so, which belongs beside cotan's library, was not found" in status(cotan, folder)
    compile_library(folder / "libcotan_mlx.so", 'extern "C" void* cotan_mlx_module(const char*) { return nullptr; }')
    assert "is from another build" in status(cotan, folder)
