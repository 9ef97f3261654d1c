"""The four ways of getting cotan, each used from outside the checkout.

Three of them build the library again. They keep the development build's flags, and a build folder one level below the
sources, so that ccache already has every object.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CONSUMER = Path(__file__).parent / "consumer"
CONSUMER_OUTPUT = "3 -4\ninvalid argument\n"
LIBRARY_LIMIT = 15_000_000
EVERY_SYSTEM_HAS = r"linux-vdso|ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|z)\.so"


@pytest.fixture
def run(tmp_path):
    """Runs a program in an empty folder, with nothing that leads to the development build, and gives its output."""
    environment = {name: value for name, value in os.environ.items() if name not in {"PYTHONPATH", "MAKEFLAGS"}}
    environment |= {"TMPDIR": str(tmp_path), "CXX": "c++", "CMAKE_GENERATOR": "Ninja"}
    environment |= {"CCACHE_BASEDIR": str(tmp_path), "CCACHE_NOHASHDIR": "1", "SKBUILD_BUILD_DIR": "build-wheel"}
    environment["CMAKE_CXX_COMPILER_LAUNCHER"] = shutil.which("ccache") or ""

    def run(*arguments, **variables):
        done = subprocess.run(
            arguments, cwd=tmp_path, env=environment | variables, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def repository(run, tmp_path):
    """The working tree, with its uncommitted changes, as a repository of its own."""
    folder = tmp_path / "cotan"
    products = [path.name for pattern in (".*", "build*") for path in ROOT.glob(pattern)]
    shutil.copytree(ROOT, folder, ignore=lambda at, _: products if Path(at) == ROOT else ["__pycache__"])
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init", "--initial-branch=main")
    run(*git, "add", ".")
    run(*git, "commit", "--message=Everything")
    return folder


@pytest.fixture
def environment(run, tmp_path):
    """The programs of a fresh virtual environment."""
    run(sys.executable, "-m", "venv", "environment")
    return tmp_path / "environment/bin"


def check_package_and_command(run, environment):
    script = """
import cotan, numpy
func = cotan.Func("squares", lambda g: cotan.sum(g.input("x", [2]) ** 2))
cotan.save_onnx(func, "squares.onnx")
cotan.save_tensors({"x": numpy.array([1.5, -2], "f4")}, "x.npz")
print(cotan.__path__[0])
"""
    package = Path(run(environment / "python", "-c", script).strip())
    assert package.is_relative_to(environment.parent)
    assert (package / "_core.pyi").exists() and (package / "py.typed").exists()
    run(environment / "cotan", "grad", "squares.onnx", "--input", "x.npz", "--wrt", "x", "--output", "out.npz")
    script = "import numpy; print(numpy.load('out.npz')['grad.x'].tolist())"
    assert run(environment / "python", "-c", script) == "[3.0, -4.0]\n"
    return package


def test_make_install_gives_the_command_and_a_cmake_package(run, command, tmp_path):
    run("make", "-C", ROOT, "install", f"BUILD={command.parents[1]}", f"PREFIX={tmp_path / 'first'}")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    assert "cpu" in run(prefix / "bin/cotan", "devices")

    run("cmake", "-S", CONSUMER, "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "build")
    assert run("build/consumer") == CONSUMER_OUTPUT

    run("strip", "-x" if sys.platform == "darwin" else "-s", "-o", "stripped", next(prefix.glob("lib*/libcotan.*")))
    assert (tmp_path / "stripped").stat().st_size < LIBRARY_LIMIT


@pytest.mark.rebuilds
@pytest.mark.skipif(sys.platform != "linux", reason="only a Linux wheel carries its libraries")
def test_a_wheel_carries_all_that_it_needs(run, environment, tmp_path):
    # Built in the checkout with this environment's nanobind, so that the extension comes from ccache too.
    try:
        run(sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", ROOT, CCACHE_BASEDIR=str(ROOT))
    finally:
        shutil.rmtree(ROOT / "build-wheel", ignore_errors=True)
    run(environment / "pip", "install", next(tmp_path.glob("cotan-*.whl")))
    package = check_package_and_command(run, environment)

    for binary in package / "bin/cotan", next(package.glob("_core.*.so")):
        libraries = run("ldd", binary).splitlines()
        assert [line for line in libraries if str(package) not in line and not re.search(EVERY_SYSTEM_HAS, line)] == []


@pytest.mark.rebuilds
def test_pip_installs_from_git_and_the_extras_bring_their_devices(run, repository, environment):
    run(environment / "pip", "install", f"cotan[gpu,mlx] @ git+file://localhost{repository}")
    shutil.rmtree(repository)
    check_package_and_command(run, environment)

    elsewhere = {"PATH": "", "VIRTUAL_ENV": ""}  # so that no other environment can bring the libraries
    for device in "gpu", "mlx":
        script = f"""
import cotan, numpy
func = cotan.Func("squares", lambda g: cotan.sum(g.input("x", [2]) ** 2))
print(func.run_on("{device}", {{"x": numpy.array([1.5, -2], "f4")}})[0].item())
"""
        assert run(environment / "python", "-c", script, **elsewhere) == "6.25\n"
        run(environment / "cotan", "run", "squares.onnx", "--input", "x.npz", "--device", device, **elsewhere)


@pytest.mark.rebuilds
def test_fetch_content_builds_it_inside_another_project(run, repository):
    build = repository / "build"
    same_as_development = [
        f"-DFETCHCONTENT_SOURCE_DIR_COTAN={repository}",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG",
    ]
    run("cmake", "-S", CONSUMER, "-B", build, f"-DCOTAN_REPOSITORY={repository.as_uri()}", *same_as_development)
    run("cmake", "--build", build, "--parallel", str(os.cpu_count()))
    assert run(build / "consumer") == CONSUMER_OUTPUT
