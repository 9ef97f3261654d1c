"""An import does each sum on shapes once. Sums that only look alike stay apart."""

import cotan
import numpy as np
import onnx
import pytest
from onnx_models import assert_close, make_model, normal, run_in_onnx_runtime

FEEDS = {"x": normal(2, 3, 5), "z": normal(2, 3, 7)}
START = """sx = Shape(x) sz = Shape(z) one = Constant<value_ints = [1]>() two = Constant<value_ints = [2]>()
           three = Constant<value_ints = [3]>()"""
LOOKALIKES = {
    "other shapes": "a = Gather(sx, two) b = Gather(sz, two)",
    "other operands": "a = Gather(sx, one) b = Gather(sx, two)",
    "another order": "a = Sub(sx, sz) b = Sub(sz, sx)",
    "another op": "a = Add(sx, sz) b = Mul(sx, sz)",
    "another attribute": "a = Shape<start = 1>(x) b = Shape<end = 1>(x)",
    "another attribute's value": "a = Shape<start = 1>(x) b = Shape<start = 2>(x)",
    "another rank": "a = Constant<value_int = 4>() b = Constant<value_ints = [4]>()",
    "another tensor's shape": "a = Constant<value = int64[1, 2] {4, 5}>() b = Constant<value = int64[2, 1] {4, 5}>()",
    "another tensor's values": "a = Constant<value = int64[2] {4, 5}>() b = Constant<value = int64[2] {4, 6}>()",
    "an input left out": 'a = Slice(sx, three, one, "", one) b = Slice(sx, one, three, "", one)',
    "data": "p = Cast<to = 7>(x) q = Neg(p) a = Add(p, one) b = Add(q, one)",
}


def load(model):
    return cotan.load_onnx(model.SerializeToString())


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_stay_apart(name):
    model = make_model(f"{START} {LOOKALIKES[name]}", FEEDS, "a, b")
    a, b = load(model).run(FEEDS)
    assert_close({"a": a.numpy(), "b": b.numpy()}, run_in_onnx_runtime(model, FEEDS))


def test_a_layer_adds_no_nodes_for_sums_that_were_done():
    def count_nodes(layers):
        body = " ".join(
            f"""s{i} = Shape(h{i}) c{i} = Constant<value_ints = [0, 1]>() g{i} = Gather(s{i}, c{i})
                r{i} = Reshape(h{i}, g{i}) h{i + 1} = Neg(r{i})"""
            for i in range(layers)
        )
        return len(load(make_model(body, "float[2, 3] h0", f"h{layers}")).graph().nodes())

    assert count_nodes(9) - count_nodes(1) == 8  # the negations


def test_shapes_that_agree_by_chance_are_saved_apart():
    """Saving builds the model at a batch of 2, among others, where both inputs have one shape."""
    model = load(make_model("sz = Shape(z) sx = Shape(x) y = Add(sx, sz)", "float[batch, 3] x, float[2, 3] z"))
    saved = onnx.load_from_string(cotan.to_onnx(model.with_outputs(["sx", "sz"])))
    got = run_in_onnx_runtime(saved, {"x": normal(9, 3), "z": normal(2, 3)})
    assert_close(got, {"sx": np.array([9, 3]), "sz": np.array([2, 3])})
