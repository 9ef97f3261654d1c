"""Makes models of ai.onnx.ml nodes, random trees among them, and compares any kind of output with ONNX Runtime's."""

import cotan
import numpy as np
from onnx import helper
from onnx_models import run_in_onnx_runtime

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
FEATURES = 5


def strings(*values):
    return np.array(values, object)


def one_node(op, x, outputs="y", version=3, **attributes):
    """A model of the input `x`, whose first axis is dynamic."""
    node = helper.make_node(op, ["x"], outputs.split(), domain="ai.onnx.ml", **attributes)
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    declared = helper.make_tensor_value_info("x", element, [None, *x.shape[1:]])
    graph = helper.make_graph([node], op, [declared], list(map(helper.make_empty_tensor_value_info, node.output)))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def grid_rows(count, dtype=np.float32, missing=0.0):
    """Halves from -2 to 2, so that many lie on a threshold."""
    random = np.random.default_rng(count)
    x = (random.integers(-4, 5, (count, FEATURES)) / 2).astype(dtype)
    return np.where(random.random(x.shape) < missing, np.nan, x).astype(dtype) if missing else x


def random_trees(voter, targets, count=11, depth=6, modes=MODES[:1], least=-1.0, per_leaf=None):
    """The attributes of the older ops. `voter` is "class" or "target"."""
    random = np.random.default_rng(targets)
    nodes, votes = [], []

    def grow(tree, first, levels):
        node = len(nodes) - first
        nodes.append([tree, node, 0, "LEAF", 0.0, 0, 0, 0])
        if levels == 0 or random.random() < 0.15:
            for target in random.permutation(targets)[:per_leaf]:
                votes.append([tree, node, int(target), random.uniform(least, 1) / count])
            return node
        below = [grow(tree, first, levels - 1), grow(tree, first, levels - 1)]
        test = [int(random.integers(FEATURES)), str(random.choice(modes)), random.integers(-3, 4) / 2]
        tracks_true = 1 if test[1] == "BRANCH_NEQ" else int(random.integers(2))  # ONNX Runtime ignores a 0 there
        nodes[first + node][2:] = [*test, *below, tracks_true]
        return node

    for tree in range(count):
        grow(tree, len(nodes), depth)
    names = "treeids nodeids featureids modes values truenodeids falsenodeids missing_value_tracks_true"
    lists = {f"nodes_{name}": list(each) for name, each in zip(names.split(), zip(*nodes, strict=True), strict=True)}
    names = "treeids nodeids ids weights"
    return lists | {
        f"{voter}_{name}": list(each) for name, each in zip(names.split(), zip(*votes, strict=True), strict=True)
    }


def assert_same(got, want, tolerance=1e-5):
    if isinstance(want, list | dict):
        assert (isinstance(got, type(want)), len(got)) == (True, len(want))
        for key in want if isinstance(want, dict) else range(len(want)):
            assert_same(got[key], want[key], tolerance)
    elif want is None or isinstance(want, float):
        assert got is want or abs(got - want) <= tolerance
    else:
        got = np.asarray(got)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(got, want)


def check(model, feeds, devices=("cpu", "reference"), tolerance=1e-5):
    """Gives the model."""
    func, want = cotan.load_onnx(model.SerializeToString()), run_in_onnx_runtime(model, feeds)
    for device in devices:
        got = func.run_on(cotan.Session(device, threads=1), feeds)
        assert got.names == tuple(want)
        assert_same(got, list(want.values()), tolerance)
    return func
