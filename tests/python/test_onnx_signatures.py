"""What an importer does not know is refused, held against the schemas of the onnx package and of ONNX Runtime."""

import cotan
import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper
from onnx_models import assert_close, make_model, normal, run_in_cotan, run_in_onnx_runtime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

# What the schemas have and cotan refuses. An attribute is refused unless it has its default.
REFUSED_ATTRIBUTES = {
    ("", "Constant"): {"sparse_value"},
    ("com.microsoft", "Attention"): {"do_rotary", "past_present_share_buffer"},
    ("com.microsoft", "CausalConvWithState"): {
        *("channels_last", "input_channel_offset", "input_channels", "ndim"),
        *("state_channels_last", "state_length", "state_update_capacity", "state_window"),
    },
    ("com.microsoft", "LinearAttention"): {"state_window"},
    ("com.microsoft", "MRotaryEmbedding"): {"is_packed_batching", "scale"},
    ("com.microsoft", "MatMulNBits"): {"weight_prepacked"},
    ("com.microsoft", "QAttention"): {"do_rotary", "past_present_share_buffer"},
    ("com.microsoft", "QLinearAveragePool"): {"channels_last"},
    ("com.microsoft", "QLinearGlobalAveragePool"): {"channels_last"},
    ("com.microsoft", "RotaryEmbedding"): {"is_packed_batching", "scale"},
    ("com.microsoft", "Tokenizer"): {"mark", "separators"},
}
FIRST_REFUSED_INPUTS = {
    ("com.microsoft", "Attention"): 6,
    ("com.microsoft", "GatedAdd"): 3,
    ("com.microsoft", "MultiHeadAttention"): 8,
}


def refusal(schema, inputs=(), attribute=None):
    """What opening a model of one such node says. Nothing is built, so its inputs need not exist."""
    node = helper.make_node(schema.name, inputs, ["y"], domain=schema.domain)
    node.attribute.extend([attribute] if attribute else [])
    graph = helper.make_graph([node], "one", [], [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(schema.domain, schema.since_version)])
    try:
        cotan.load_onnx(model.SerializeToString())
    except cotan.Error as error:
        return str(error)
    return ""


@pytest.fixture(scope="module")
def schemas():
    """Every version of every op that cotan has, from opset 7 on."""
    standard = [
        schema
        for schema in onnx.defs.get_all_schemas_with_history()
        if schema.domain or schema.since_version >= 7 or is_current_in_opset_7(schema)
    ]
    own = [schema for schema in get_all_operator_schema() if schema.domain == "com.microsoft"]
    found = [schema for schema in standard + own if "op types" not in refusal(schema)]
    assert {schema.domain for schema in found} == {
        "",
        "ai.onnx.ml",
        "ai.onnx.preview",
        "ai.onnx.preview.training",
        "com.microsoft",
    }
    return found


def is_current_in_opset_7(schema):
    return onnx.defs.get_schema(schema.name, 7).since_version == schema.since_version


def default_of(name, declared):
    default = AttributeProto.FromString(declared._default_value)
    return helper.make_attribute(name, helper.get_attribute_value(default)) if default.name else None


def test_an_attribute_of_no_schema_is_refused_even_if_it_is_zero(schemas):
    for schema in schemas:
        assert 'the attribute "novel"' in refusal(schema, attribute=helper.make_attribute("novel", 0)), schema.name


def test_each_attribute_is_known_or_listed_as_refused(schemas):
    refused = {}
    for schema in schemas:
        for name, declared in schema.attributes.items():
            if f'"{name}"' in refusal(schema, attribute=helper.make_attribute(name, 7)):
                refused.setdefault((schema.domain, schema.name), set()).add(name)
            if default := default_of(name, declared):
                assert f'"{name}"' not in refusal(schema, attribute=default), schema.name
    assert refused == REFUSED_ATTRIBUTES


def test_inputs_are_known_as_far_as_the_schema_goes(schemas):
    counts = {}
    for schema in schemas:
        if schema.max_input < 100:
            key = (schema.domain, schema.name)
            counts[key] = (schema, max(schema.max_input, counts.get(key, (None, 0))[1]))
    for key, (schema, count) in counts.items():
        count = FIRST_REFUSED_INPUTS.get(key, count)
        assert "input" not in refusal(schema, ["x"] * count + [""]), key
        assert f"input {count} of" in refusal(schema, ["x"] * (count + 1)), key


X = {"x": normal(1, 2, 4)}
STORED = {"w": normal(1, 3, 4), "r": normal(1, 3, 3), "kernel": normal(3, 2, 2)}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = ReduceSum<keepdims = 2>(x)", "keepdims 2"),
        ('y = Gelu<approximate = "sigmoid">(x)', '"sigmoid"'),
        ('y = RNN<activations = ["Mish"]>(x, w, r)', '"Mish"'),
        ("y = RNN<hidden_size = 5>(x, w, r)", "weights"),
        ("y = Conv<strides = [2.0]>(x, kernel)", "list of integers"),
        ("y = Conv<kernel_shape = [3]>(x, kernel)", "kernel_shape"),
        ("y, z = Split<axis = 2, num_outputs = 4>(x)", "num_outputs"),
        ("y = Elu<alpha = 1.0, alpha = 2.0>(x)", 'a second attribute "alpha"'),
        ("y, z = Relu(x)", "output 1"),
        ("y = If(x) <then_branch = a () => (b) { b = Relu<leak = 0.1>(x) }, else_branch = c () => (x) {}>", '"leak"'),
    ],
)
def test_what_is_not_understood_is_refused(body, words):
    with pytest.raises(cotan.Error, match=words):
        run_in_cotan(make_model(body, X, stored=STORED), X)


@pytest.mark.parametrize(
    ("body", "plain"),
    [
        ('y = RNN<activations = ["tanh"]>(x, w, r)', "y = RNN<hidden_size = 3>(x, w, r)"),
        ("y = Cast<to = 11, saturate = 0>(x)", "y = Cast<to = 11>(x)"),
        ('y = Relu<__origin = "a tool">(x)', "y = Relu(x)"),
        ('y = Relu(x, "")', "y = Relu(x)"),
    ],
)
def test_what_changes_nothing_is_taken(body, plain):
    want = run_in_onnx_runtime(make_model(plain, X, stored=STORED), X)
    assert_close(run_in_cotan(make_model(body, X, stored=STORED), X), want)


@pytest.mark.parametrize(("domain", "version"), [("", 30), ("ai.onnx.ml", 6)])
def test_a_newer_opset_is_refused(domain, version):
    model = make_model("a = Relu(x) y = ai.onnx.ml.Binarizer(a)", X)
    next(opset for opset in model.opset_import if opset.domain == domain).version = version
    with pytest.raises(cotan.Error, match=f"opset {version}"):
        run_in_cotan(model, X)


def test_an_output_is_what_its_nodes_give_whatever_was_declared():
    got = run_in_cotan(make_model("y = Neg(x)", X, "float16[7] y"), X)["y"]
    np.testing.assert_array_equal(got, -X["x"], strict=True)


@pytest.mark.parametrize("default", [np.float32([2]), np.int64([2])])
def test_an_input_that_has_a_stored_value_may_be_fed(default):
    model = make_model("c = Cast<to = 1>(k) y = Mul(x, c)", X | {"k": default}, stored={"k": default})
    func = cotan.load_onnx(model.SerializeToString())
    for feeds, factor in [({}, 2), ({"k": default + 1}, 3), ({"k": default + 2}, 4), ({}, 2)]:
        np.testing.assert_array_equal(np.asarray(func.run_on("cpu", X | feeds)[0]), X["x"] * factor)
    model.ir_version = 3
    with pytest.raises(cotan.Error, match='"k"'):
        run_in_cotan(model, X | {"k": default + 1})


def test_feeding_one_of_two_tied_weights_leaves_the_other():
    weights = {"a": normal(4, 4), "b": normal(4, 4)}
    model = make_model("h = MatMul(x, a) y = MatMul(h, b)", X | weights, stored=weights)
    for name in weights:
        feeds = X | {name: normal(4, 4, seed=1)}
        assert_close(run_in_cotan(model, feeds), run_in_onnx_runtime(model, feeds))


def test_a_refusal_lists_each_obstacle_that_does_not_follow_from_another():
    body = """a = ReduceSum<keepdims = 2>(x) b = Gelu<approximate = "sigmoid">(x) c = ReduceMax<keepdims = 3>(a)
              y = Sum(a, b, c)"""
    with pytest.raises(cotan.Error, match=r'keepdims 2.*; and Gelu.*"sigmoid" is not supported$') as refusal:
        run_in_cotan(make_model(body, X), X)
    assert refusal.value.kind == cotan.ErrorKind.Unsupported


def test_a_layout_for_one_processor_is_refused_as_that():
    model = make_model("y = com.microsoft.nchwc.ReorderInput(x)", X)
    with pytest.raises(cotan.Error, match='level "extended"'):
        run_in_cotan(model, X)


def test_a_model_is_cut_before_an_op_that_cotan_lacks(tmp_path):
    stored = {"w": normal(4, 3), "after": normal(3, 3)}
    model = make_model("h = MatMul(x, w) r = Relu(h) y = local.Novel(r, after)", X, stored=stored).SerializeToString()
    with pytest.raises(cotan.Error, match=r"local\.Novel.*`outputs`"):
        cotan.load_onnx(model)
    with pytest.raises(cotan.Error, match="Novel"):
        cotan.load_onnx(model, outputs=["y"])
    with pytest.raises(cotan.Error, match='no tensor "s"'):
        cotan.load_onnx(model, outputs=["s"])
    (tmp_path / "model.onnx").write_bytes(model)
    cut = cotan.load_model(tmp_path / "model.onnx", outputs=["r", "h"])
    assert [param.name for param in cut.params()] == ["w"]
    expected = {"r": np.maximum(X["x"] @ stored["w"], 0), "h": X["x"] @ stored["w"]}
    assert_close(dict(zip(cut.outputs(), map(np.asarray, cut.run(X)), strict=True)), expected)
    assert_close(run_in_onnx_runtime(onnx.load_from_string(cotan.to_onnx(cut)), X), expected)


def test_the_command_saves_and_times_a_cut_model(cotan, tmp_path):
    whole, part = tmp_path / "whole.onnx", tmp_path / "part.onnx"
    onnx.save(make_model("a = Relu(x) y = local.Unknown(a)", "float[n, 4] x", "float[n, 4] y"), whole)
    cotan("convert", whole, part, "--cut", "a")
    x = normal(3, 4)
    np.testing.assert_array_equal(run_in_onnx_runtime(onnx.load(part), {"x": x})["a"], np.maximum(x, 0))
    assert "median" in cotan("bench", whole, "--cut", "a", "--device", "cpu", "--seconds", "0.01").stdout
    assert "--cut writes a graph" in cotan("convert", whole, tmp_path / "w.npz", "--cut", "a", status=2).stderr
