"""Small ops that only ONNX Runtime has, or still has, against it."""

import cotan
import numpy as np
import pytest
from classical_models import strings
from onnx_models import assert_close, make_model, normal, run_in_cotan, run_in_onnx_runtime

IMAGE, TOKENS = {"x": normal(2, 3, 5, 6)}, {"x": normal(2, 5, 24)}
GATE = {"gate": normal(2, 5, 24, seed=1)}
POSITIONS = np.random.default_rng(0).integers(0, 9, (3, 2, 5))
TABLES = {"at": POSITIONS, "cos": normal(9, 6, seed=1), "sin": normal(9, 6, seed=2)}
ROTARY = "com.microsoft.MRotaryEmbedding<{}>(x, at, cos, sin)"

CASES = [
    ("Affine<alpha=2.0, beta=-1.0>(x)", IMAGE),
    ("Crop<border=[1, 2, 3, 1]>(x)", IMAGE),
    ("Crop<border=[1, 2, 0, 0], scale=[2, 3]>(x)", IMAGE),
    ("DynamicSlice(x, a, b, axes)", IMAGE | {"a": np.int64([1, -4]), "b": np.int64([9, -1]), "axes": np.int64([1, 3])}),
    ("ImageScaler<scale=0.5, bias=[1.0, 2.0, -3.0]>(x)", IMAGE),
    ("ParametricSoftplus<alpha=0.5, beta=3.0>(x)", IMAGE),
    ("Scale<scale=3.0>(x)", IMAGE),
    ("ScaledTanh<alpha=0.5, beta=3.0>(x)", IMAGE),
    ("com.microsoft.ExpandDims(x, axis)", IMAGE | {"axis": np.array(-2, np.int32)}),
    ("com.microsoft.GatedAdd(x, gate, z)", TOKENS | GATE | {"z": normal(2, 5, 1)}),
    ("com.microsoft.GatedRMSNorm(x, gain, gate)", TOKENS | GATE | {"gain": normal(8)}),
    ('com.microsoft.GatedRMSNorm<activation="sigmoid", epsilon=0.5>(x, g, gate)', TOKENS | GATE | {"g": normal(24)}),
    (ROTARY.format("mrope_section=[3, 2, 1], num_heads=2"), TOKENS | TABLES),
    (ROTARY.format("mrope_section=[3, 2, 1], mrope_layout=1, interleaved=1, num_heads=2"), TOKENS | TABLES),
    (ROTARY.format("mrope_section=[1, 1, 4], mrope_layout=1, num_heads=1, rotary_embedding_dim=12"), TOKENS | TABLES),
    (ROTARY.format("mrope_section=[0, 4, 2]"), {"x": normal(2, 3, 5, 12)} | TABLES),
    ("com.microsoft.MurmurHash3<seed=7>(x)", {"x": np.int32([[0, -1], [3, 1 << 30]])}),
    ("com.microsoft.MurmurHash3<positive=0>(x)", {"x": np.int64([0, -1, 3, 1 << 40])}),
    ("com.microsoft.MurmurHash3<positive=0>(x)", {"x": strings("", "a", "ab", "abc", "abcd", "grün und blau")}),
    ("com.microsoft.Range(a, b)", {"a": np.int32([2]), "b": np.int32([7])}),
    ("com.microsoft.ScaledSiLU<alpha=2.0>(x)", TOKENS),
    ("com.microsoft.ScaledSiLU(x, scale)", TOKENS | {"scale": np.array(3, np.float32)}),
    ("com.microsoft.TransposeMatMul<transB=1, alpha=0.5>(x, gate)", TOKENS | GATE),
]


@pytest.mark.parametrize(("node", "feeds"), CASES, ids=[node for node, _ in CASES])
def test_an_op_gives_the_same(node, feeds):
    model = make_model(f"y = {node}", feeds, opset=9)
    assert_close(run_in_cotan(model, feeds), run_in_onnx_runtime(model, feeds))


def test_the_gates_of_linear_attention():
    feeds = TOKENS | GATE | {"bias": normal(24), "scale": normal(24, seed=1)}
    model = make_model("decay, rate = com.microsoft.LinearAttentionGate(x, bias, scale, gate)", feeds, "decay, rate")
    assert_close(run_in_cotan(model, feeds), run_in_onnx_runtime(model, feeds))


@pytest.mark.parametrize("settings", ['map_form="DENSE"', 'cast_to="TO_INT64"', 'map_form="SPARSE", max_map=6'])
def test_a_map_is_cast_to_a_row(settings):
    kind = "int64" if "INT64" in settings else "float"
    model = make_model(f"y = ai.onnx.ml.CastMap<{settings}>(x)", "map(int64, float) x", f"{kind}[1, n] y")
    for feeds in {"x": {4: 1.5, 0: -2.7, 9: 3.0}}, {"x": {5: 8.0}}:
        assert_close(run_in_cotan(model, feeds), run_in_onnx_runtime(model, feeds))


@pytest.mark.parametrize(
    ("node", "declared", "cause"),
    [
        ('ai.onnx.ml.CastMap<cast_to="TO_STRING">(x)', "map(int64, float) x", "TO_STRING"),
        ('ai.onnx.ml.CastMap<map_form="SPARSE", max_map=99999999999>(x)', "map(int64, float) x", "max_map must be"),
        ("Crop<border=[1, 2, 9, 1]>(x)", "float[2, 3, 5, 6] x", "borders do not fit"),
    ],
)
def test_a_refusal_names_its_cause(node, declared, cause):
    with pytest.raises(cotan.Error, match=cause):
        run_in_cotan(make_model(f"y = {node}", declared), {"x": {0: 1.0}} if "map" in declared else IMAGE)


def test_a_refusal_names_a_tensor_to_cut_at():
    model = make_model("r = Relu(x) a = Add(x, r) y = Neg(a)", "float[2] x")
    model.graph.node[1].op_type = "Unheard"
    with pytest.raises(cotan.Error, match='opens what comes before them, such as "r"'):
        cotan.load_onnx(model.SerializeToString())
    (found,) = cotan.load_onnx(model.SerializeToString(), outputs=["r"]).run({"x": np.float32([-1, 2])})
    np.testing.assert_array_equal(found.to("cpu"), [0, 2])
