"""The Python package offers what the headers do, with stubs and documentation that are true."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import cotan
import pytest

ROOT = Path(__file__).parents[2]


def test_the_stubs_match_the_extension(tmp_path):
    fresh = tmp_path / "_core.pyi"
    subprocess.run([sys.executable, "-m", "nanobind.stubgen", "-q", "-m", "cotan._core", "-o", fresh], check=True)
    assert (ROOT / "python/cotan/_core.pyi").read_text() == fresh.read_text(), "build the target cotan_stubs"
    assert "::" not in fresh.read_text(), "a C++ type has no Python name"


@pytest.mark.parametrize("header", sorted(path.name for path in (ROOT / "include/cotan").iterdir()))
def test_every_free_function_is_there(header):
    declared = re.findall(r"^[\w:<>]+ (\w+)\(", (ROOT / "include/cotan" / header).read_text(), re.MULTILINE)
    spelled_otherwise = {"to_string", "parse_device", "parse_policy"}
    assert [name for name in declared if name not in spelled_otherwise and not hasattr(cotan, name)] == []


def test_every_function_and_class_has_a_docstring():
    def prose(thing):
        signatures = getattr(thing, "__nb_signature__", None)
        return all(doc for _, doc, *_ in signatures) if signatures else inspect.getdoc(thing)

    things = {name: thing for name, thing in vars(cotan).items() if callable(thing) and not name.startswith("_")}
    for owner in list(filter(inspect.isclass, things.values())):
        methods = {name: thing for name, thing in vars(owner).items() if hasattr(thing, "__nb_signature__")}
        things |= {f"{owner.__name__}.{name}": thing for name, thing in methods.items() if not name.startswith("_")}
    assert len(things) > 200
    assert [name for name, thing in things.items() if not prose(thing)] == []


def test_importing_needs_no_other_package():
    script = "import sys, cotan; assert not {'numpy', 'onnx', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
