"""Machines with other cards and libraries, and what is given back to a card, on a mock of NVIDIA's libraries."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux")

MOCK = Path(__file__).with_name("mock_nvidia.c")
SOURCES = Path(__file__).parents[2] / "src/backends/cuda"
MIB, GIB = 1 << 20, 1 << 30
PREAMBLE = """
import ctypes, json, cotan
mock = ctypes.CDLL("libcuda.so.1")
def count(name): return ctypes.c_long.in_dll(mock, name).value
def answer(value): print(json.dumps(value))
"""


def card(architecture=90, processors=132, total=80, free=None, state="fine"):
    return f"{architecture} {processors} {total * GIB} {int((total if free is None else free) * GIB)} {state}"


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """The mock for each version of the toolkit, with every function that cotan asks for, and a library with none."""
    folder = tmp_path_factory.mktemp("mock")
    names = {name for file in SOURCES.rglob("*.*") for name in re.findall(r'\w\["(\w+)"\]', file.read_text())}
    (folder / "rest.c").write_text(
        "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names)
    )
    for toolkit in 12, 13:
        words = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-DTOOLKIT={toolkit}", MOCK, folder / "rest.c"]
        subprocess.run([*words, "-o", folder / str(toolkit)], check=True)
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", folder / "empty"], check=True)
    return folder


@pytest.fixture
def machine(builds, tmp_path):
    """Runs a program there, and gives its answer. A library that lacks a version has another under that name."""

    def run(
        program, *cards, driver=13000, nvrtc=(12, 13), cublas=(12, 13), cudnn=(91900, 13), static_bytes=0, empty=()
    ):
        files = {"libcuda.so.1": 13, "libcudnn.so.9": cudnn[1]}
        for major in 12, 13:
            files |= {f"libcublas.so.{major}": major}
            files |= {f"{stem}.so.{major - 1}": major for stem in ("libcufft", "libcusolver")}
        files |= dict.fromkeys(empty, "empty")
        for stem, versions in ("libnvrtc", nvrtc), ("libcublasLt", cublas):
            files |= {f"{stem}.so.{major}": major if major in versions else versions[0] for major in (12, 13)}
        for name, toolkit in files.items():
            shutil.copy(builds / str(toolkit), tmp_path / name)
        settings = {
            "LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}",
            "COTAN_CACHE": os.devnull,
            "MOCK_CARDS": " ".join(cards),
            "MOCK_DRIVER": str(driver),
            "MOCK_CUDNN": str(cudnn[0]),
            "MOCK_STATIC_BYTES": str(static_bytes),
        }
        words = [sys.executable, "-c", PREAMBLE + textwrap.dedent(program)]
        return json.loads(subprocess.check_output(words, env=os.environ | settings))

    return run


STATUS = """
try:
    cotan.Tensor.zeros([1]).to("cuda")
    answer(next(status.detail for status in cotan.devices() if status.device == "cuda"))
except cotan.Error as error:
    answer(str(error))
"""


@pytest.mark.parametrize(
    ("architecture", "libraries", "expected"),
    [
        (61, {}, "not available: Mock 0 is too old: cotan needs compute capability 7.0"),
        (90, {"driver": 11080}, "not available: NVIDIA's driver is too old"),
        (70, {"nvrtc": [13]}, "not available: Mock 0 is too old for NVRTC 13.0; `pip install nvidia-cuda-nvrtc-cu12`"),
        (70, {"cudnn": (91002, 12)}, "NVRTC 12.0, cuBLASLt 12.0, cuDNN 9.10"),
        (70, {"cublas": [13]}, "NVRTC 12.0; cuBLASLt is 13.0, which has dropped this card, so matmul will be slow"),
        (70, {}, "cuDNN is 9.19, and only 9.10.2 has this card"),
        (120, {}, "NVRTC 13.0, cuBLASLt 13.0, cuDNN 9.19"),
        (90, {"cudnn": (91001, 12)}, "cuDNN is 9.10, and 9.10.2 or later is needed"),
        (90, {"driver": 12080}, "cuBLASLt 12.0; cuDNN is for CUDA 13, which this driver cannot run"),
    ],
)
def test_a_card_gets_the_libraries_that_have_it_or_a_reason(machine, architecture, libraries, expected):
    assert expected in machine(STATUS, card(architecture), **libraries)


def test_a_v100_passes_over_the_nvrtc_that_another_package_has_loaded(machine):
    assert "NVRTC 12.0" in machine('ctypes.CDLL("libnvrtc.so.13")' + STATUS, card(70))


NUMERICS = r"""
import re
def steps(function):
    func = cotan.Func("f", lambda g: function(g.input("x", [8, 8])))
    try:
        plan = cotan.Session("cuda").compile(func.graph({"x": cotan.Tensor.zeros([8, 8])})).plan()
        return " ".join(step.kernel for step in plan.steps)
    except cotan.Error as error:
        return str(error)
def loaded(): return sorted(set(re.findall(r"libcu(?:fft|solver)[.\w]*", open("/proc/self/maps").read())))
cotan.devices(), steps(cotan.tanh)
answer([loaded(), steps(cotan.rfft), steps(cotan.inv), loaded()])
"""


@pytest.mark.parametrize(("driver", "number"), [(12080, 11), (13000, 12)])
def test_cufft_and_cusolver_are_loaded_when_a_graph_needs_them(machine, driver, number):
    before, transform, inverse, after = machine(NUMERICS, card(), driver=driver)
    assert (before, after) == ([], [f"libcufft.so.{number}", f"libcusolver.so.{number}"])
    assert "(cuFFT)" in transform and "(cuBLAS)" in inverse


@pytest.mark.parametrize(
    ("driver", "number", "advice"), [(12080, 11, "nvidia-cusolver-cu12"), (13000, 12, "'nvidia-cusolver==12.*'")]
)
def test_without_them_a_transform_is_decomposed_and_a_solver_says_what_to_install(machine, driver, number, advice):
    empty = [f"libcufft.so.{number}", f"libcusolver.so.{number}"]
    _, transform, inverse, _ = machine(NUMERICS, card(), driver=driver, empty=empty)
    assert "mat" in transform and "cuFFT" not in transform
    assert "needs cuSOLVER, which is too old" in inverse and f"`pip install {advice}`" in inverse


CHOICE = """
device = cotan.Session("auto").device
is_card = device.kind == cotan.DeviceKind.Cuda
answer([device.index if is_card else None, [index for index in range(8) if mock.holders(index)]])
assert cotan.is_available("auto")
"""
T4 = card(75, 40, 16)


@pytest.mark.parametrize(
    ("cards", "chosen"),
    [
        ([card(), card()], 0),
        ([card(61), T4], 1),
        ([T4, card()], 1),
        ([card(state="taken"), T4], 1),
        ([card(free=0.1), T4], 1),
        ([card(free=30), card(free=39), T4], 1),
        ([card(free=30), card(free=41), card()], 1),
        ([card(free=0.1), card(state="taken"), card(61)], None),
    ],
    ids=["first", "old", "larger", "taken", "full", "most room", "mostly free", "none"],
)
def test_auto_takes_a_card_that_works_and_has_room_and_leaves_no_other_open(machine, cards, chosen):
    assert machine(CHOICE, *cards) == [chosen, [] if chosen is None else [chosen]]


def test_auto_passes_over_a_card_that_takes_no_kernel(machine):
    assert machine(CHOICE, card(state="broken"), T4)[0] == 1


@pytest.mark.parametrize(("free", "chosen"), [(1, 1), (0.1, 0)])
def test_auto_prefers_the_card_that_another_library_uses(machine, free, chosen):
    opening = "mock.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 1)"
    assert machine(opening + CHOICE, card(), card(free=free))[0] == chosen


def test_a_kernel_that_does_not_fit_is_refused_with_its_step(machine):
    program = """
    try:
        cotan.Func("f", lambda g: cotan.tanh(g.input("x", [1]))).run_on("cuda", {"x": [1.0]})
    except cotan.Error as error:
        answer(str(error))
    """
    message = machine(program, T4, static_bytes=70000)
    assert re.search("for tanh needs .* 70000 bytes of shared memory, but Mock 0 can give it 1024 and 65536", message)


def test_kernels_stay_while_a_program_has_them_and_only_some_stay_longer(machine):
    program = """
    def scaled(factor):
        func = cotan.Func("scaled", lambda g: g.input("x", [1]) * (factor + 0.5))
        func.run_on("cuda", {"x": [1.0]})
        return func
    graph = cotan.Graph()
    graph.set_outputs([-graph.input("x", [1])])
    kept = cotan.Session("cuda").compile(graph)
    counts = [count("modules")]
    funcs = [scaled(factor) for factor in range(600)]
    counts.append(count("modules"))
    del funcs
    counts.append(count("modules"))
    func = scaled(-7)
    cotan.clear_cache()
    answer([*counts, count("modules"), count("modules_dropped_in_use")])
    """
    first, held, dropped, cleared, unsafe = machine(program, T4)
    assert held == first + 600
    assert first + 256 <= dropped <= first + 512
    assert (cleared, unsafe) == (first, 0)


def test_memory_goes_back_with_its_tensors_and_programs_but_not_between_runs(machine):
    program = """
    def held(): return count("taken_bytes") + count("pool_bytes") + count("pinned_bytes")
    def filled(mebibytes):
        return cotan.Func("filled", lambda g: cotan.broadcast_to(g.input("x", [None]), [mebibytes, 1 << 18]))
    feeds = {"x": cotan.Tensor.zeros([1 << 18])}
    cotan.Tensor.zeros([1]).to("cuda")
    cotan.clear_cache()
    found = {"start": held()}
    large = filled(400)
    for turn in range(12):
        if turn == 6:  # capturing a run gives back what only the start needed
            trims = count("trims")
        result = large.run_on("cuda", feeds)
    del result
    found |= {"running": held(), "trims": count("trims") - trims}
    del large
    found["after its program"] = held()
    small = filled(20)
    results = [small.run_on("cuda", feeds) for _ in range(50)]
    del results
    found["after its tensors"] = held()
    cotan.clear_cache()
    answer(found | {"cleared": held()})
    """
    found = machine(program, T4)
    assert found["running"] > 1200 * MIB and found["trims"] == 0
    assert found["after its program"] == found["cleared"] == found["start"] < MIB
    assert found["after its tensors"] < (256 + 2 * 21 + 21 + 8 + 1) * MIB  # spare, two runs, the arena and stagings
