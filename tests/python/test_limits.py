"""Past a limit of docs/limits.md, or the machine's memory, a model is refused with a message that names it."""

import zipfile

import onnx
import pytest
from onnx_models import Runner, make_model, normal

X = {"x": normal(2, 3)}


@pytest.fixture
def runner(cotan, tmp_path):
    return Runner(cotan, tmp_path)


def field(number, payload):
    """A protobuf field, with its length in five bytes."""
    return (
        bytes([number << 3 | 2, *(len(payload) >> shift & 127 | 128 * (shift < 28) for shift in range(0, 35, 7))])
        + payload
    )


def nested(depth):
    return (
        field(1, field(5, field(6, nested(depth - 1)))) if depth else b""
    )  # a node, its attribute, and the graph in that


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (lambda: nested(100), "nest deeper than the limit, 32"),
        (lambda: b"\x0a\x00" * 1_000_001, "limit, 1000000 nodes"),
        (lambda: field(1, b"\x2a\x00" * 5_000_001), "limit, 5000000 nodes, attributes"),
    ],
)
def test_a_file_with_too_many_parts(runner, tmp_path, graph, words):
    (tmp_path / "large.onnx").write_bytes(onnx.ModelProto(ir_version=10).SerializeToString() + field(7, graph()))
    assert words in runner.error(tmp_path / "large.onnx")


def function(name, body):
    return f'<domain: "local", opset_import: ["": 21, "local": 1]> {name} (a) => (b) {{ {body} }}'


def test_a_recursive_function(runner):
    model = make_model("y = local.Again(x)", X, functions=function("Again", "b = local.Again(a)"))
    assert "nest deeper than the limit, 64" in runner.error(model, X)


def test_functions_that_double_at_each_level(runner):
    levels = [function(f"F{i}", f"h = local.F{i + 1}(a) b = local.F{i + 1}(h)") for i in range(40)]
    model = make_model("y = local.F0(x)", X, functions="".join([*levels, function("F40", "b = Neg(a)")]))
    assert "expand to more than the limit, 1000000 nodes" in runner.error(model, X)


def loop(count, body):
    return f"Loop({count}, go, h) <body = step (i, again, h) => (again, next) {{ next = {body} }}>"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = " + loop('""', "Transpose(h)"), "limit, 32768 iterations, for a loop that must be unrolled"),
        ("y = " + loop("many", loop("many", "Transpose(h)")), "unroll to more than the limit, 200000 nodes"),
        ("y = Reshape(x, nine)", "the rank is above the limit of 8"),
        ("big = Range(zero, huge, one) n = ReduceMin(big) y = Expand(x, n)", "limit, 268435456 operations"),
        ('y = Pad <mode = "edge"> (x, pads)', "limit, 67108864"),
        ("y = HannWindow(huge)", "limit, 67108864"),
        ("long = Range(zero, huge, one) parts = SplitToSequence(long) y = SequenceAt(parts, one)", "limit, 100000"),
        ("shape = Unsqueeze(huge, axis) y = ConstantOfShape(shape)", "out of memory"),
    ],
)
def test_a_small_model_that_asks_for_too_much(runner, body, words):
    stored = {"go": True, "many": 30001, "nine": [1] * 8 + [6], "zero": 0, "one": 1, "huge": 2**42, "axis": [0]}
    stored["pads"] = [0, 0, 0, 2**33]
    assert words in runner.error(make_model("h = Identity(x) " + body, X, stored=stored), X)


def test_an_archive_that_claims_more_than_it_can_hold(runner, cotan, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(100))
        archive.filelist[0].file_size = 2**40
    done = cotan("run", runner.save(make_model("y = Neg(x)", X)), "--input", tmp_path / "bomb.npz", status=1)
    assert "more than it can hold" in done.stderr
