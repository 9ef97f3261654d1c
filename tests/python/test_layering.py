"""Includes point one way only, and the library shows nothing but its headers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORE = ["ir", "ops", "transforms", "compiler", "codegen"]
MAY_INCLUDE = {
    "platform": [],  # which every layer may include
    "ir": ["ir"],
    "ops": CORE[:2],
    "transforms": CORE[:3],
    "compiler": CORE,  # fusion makes the kernel IR, which is written in terms of the compiler's views
    "codegen": CORE,
    "backends": [*CORE, "formats/file.h"],
    "runtime": [*CORE, "backends", "runtime"],
    "train": [*CORE, "runtime", "train", "formats/file.h"],
    "fitting": [*CORE[:3], "runtime", "fitting"],
    "formats": [*CORE[:3], "formats", "text/pattern.h", "text/utf8.h"],
    "text": [
        "ir/fail.h",
        "ir/format.h",
        "formats/file.h",
        "formats/neighbours.h",
        "formats/gguf/format.h",
        "formats/onnx/carried_metadata.h",
        "text",
    ],
    "models": [*CORE, "runtime", "formats", "text", "models"],
    "data": ["ir/fail.h", "ir/format.h", "ir/seeds.h", "formats/file.h", "text", "data"],
    "tuning": [*CORE[:3], "runtime", "train", "formats", "text", "models", "data", "tuning"],
}


def includes(*folders):
    found = [
        (path.relative_to(ROOT), header)
        for folder in folders
        for path in (ROOT / folder).rglob("*")
        if path.suffix in {".h", ".cpp"}
        for header in re.findall(r'^#include ["<](.+?)[">]', path.read_text(), re.MULTILINE)
    ]
    assert found
    return found


def is_internal(header):
    path = (ROOT / "src" / header).resolve()
    return path.exists() and path.is_relative_to(ROOT.resolve() / "src")


def test_each_layer_includes_only_those_below_it():
    def is_allowed(path, header):
        own_backend = ["/".join(path.parts[1:3]) + "/"] if path.parts[1] == "backends" else []
        return header.startswith((*MAY_INCLUDE[path.parts[1]], *own_backend, "platform/"))

    assert [(p, h) for p, h in includes("src") if is_internal(h) and not is_allowed(p, h)] == []


def test_users_of_the_library_include_only_public_headers():
    """The simulation of many cores links the library's objects, with a pool of its own."""
    pool = Path("bench/cores/recording_pool.cpp")
    found = [(p, h) for p, h in includes("cli", "hub", "python", "examples", "bench") if is_internal(h)]
    assert found == [(pool, "backends/cpu/team_scope.h"), (pool, "backends/cpu/thread_pool.h")]


def test_public_headers_include_only_each_other_and_the_standard_library():
    assert [(p, h) for p, h in includes("include") if "." in h and not (ROOT / "include" / h).exists()] == []


@pytest.mark.skipif(sys.platform != "linux", reason="it reads ELF")
def test_the_library_exports_only_what_the_headers_declare(command):
    listing = subprocess.check_output(
        ["nm", "-DC", "--defined-only", command.parents[1] / "lib/libcotan.so"], text=True
    )
    declared = set(re.findall(r"\w+", "".join(path.read_text() for path in (ROOT / "include/cotan").iterdir())))
    symbols = [re.sub(r"^\S+ . ((typeinfo( name)?|vtable) for )?", "", line) for line in listing.splitlines()]
    assert len(symbols) > 300
    names = {symbol: re.match(r"cotan((::~?\w+)+)", symbol) for symbol in symbols}
    assert [symbol for symbol, name in names.items() if not name or set(re.findall(r"\w+", name[1])) - declared] == []


@pytest.mark.skipif(sys.platform != "linux", reason="it reads ELF")
def test_a_module_exports_only_its_entry_point(command):
    build = command.parents[1]
    for module in [next(build.glob("python/cotan/_core*.so")), *build.glob("lib/libcotan_*.so")]:
        assert len(subprocess.check_output(["nm", "-D", "--defined-only", module]).splitlines()) == 1, module
