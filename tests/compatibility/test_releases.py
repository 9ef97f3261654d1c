"""Each folder here holds programs that were written for one release. Every later one must pass them unchanged.

`python test_releases.py` prints today's Python names, for the next such folder.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def arguments_of(function):
    arguments = ast.arguments(**vars(function.args))
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(arguments)


def names_in(body, scope):
    for node in body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield scope + node.name
            yield from names_in(node.body, f"{scope}{node.name}.")
        elif isinstance(node, ast.FunctionDef) and (not node.name.startswith("_") or node.name.endswith("__")):
            yield f"{scope}{node.name}({arguments_of(node)})"
        elif isinstance(node, ast.Assign | ast.AnnAssign) and scope.count(".") > 1:
            yield scope + ast.unparse(getattr(node, "target", None) or node.targets[0])


def python_names():
    """Each function with its arguments and defaults, each class, each field and each enumerator."""
    files = {"_core.pyi": "cotan.", "records.py": "cotan.", "__init__.py": "cotan."}
    files |= {f"{name}.py": f"cotan.{name}." for name in ("onnx_backend", "torch")}
    for file, scope in files.items():
        yield from names_in(ast.parse((ROOT / "python/cotan" / file).read_text()).body, scope)


def still_serves(today, released):
    """Arguments may be added at the end, if they have defaults."""
    if not released.endswith(")") or not today.startswith(released[:-1] + ", "):
        return today == released
    return all("=" in added or added == "*" for added in today[len(released) + 1 : -1].split(", "))


def test_the_python_names_and_arguments_are_all_there(release):
    today, released = list(python_names()), (release / "python_names.txt").read_text().splitlines()
    assert len(released) > 300
    assert [name for name in released if not any(still_serves(each, name) for each in today)] == []


def test_the_python_and_shell_programs_pass(release, command, tmp_path):
    subprocess.run([sys.executable, release / "package.py"], cwd=tmp_path, check=True)
    environment = os.environ | {"PATH": f"{command.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", release / "command.sh"], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("program", ["library.cpp", "names.cpp"])
def test_the_cpp_program_passes(release, run_cpp, program):
    run_cpp(release / program)


def test_every_op_gives_what_it_gave(release, run_cpp):
    found, expected = run_cpp(release / "ops.cpp").splitlines(), (release / "ops.txt").read_text().splitlines()
    for line, wanted in zip(found, expected, strict=True):
        assert line.split()[:-1] == wanted.split()[:-1]
        assert float(line.split()[-1]) == pytest.approx(float(wanted.split()[-1]), rel=1e-4, abs=1e-4), wanted


if __name__ == "__main__":
    print(*dict.fromkeys(python_names()), sep="\n")
