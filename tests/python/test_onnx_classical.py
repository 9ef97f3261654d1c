"""The ops of ai.onnx.ml, against ONNX Runtime where that follows the standard."""

import cotan
import numpy as np
import pytest
from classical_models import FEATURES, MODES, assert_same, check, grid_rows, one_node, random_trees, strings
from onnx import numpy_helper
from onnx_models import make_model, normal, run_in_cotan

X = grid_rows(37, missing=0.1)


def regressor(x=X, targets=1, **attributes):
    trees = random_trees("target", targets, modes=MODES, per_leaf=2)
    return one_node("TreeEnsembleRegressor", x, **trees | {"n_targets": targets} | attributes)


def stump(x, mode="BRANCH_LEQ", threshold=0.0, **changes):
    """Gives 1 where the test holds, and else 0."""
    lists = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "modes": [mode, "LEAF", "LEAF"]}
    lists |= {"truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    lists["values_as_tensor"] = numpy_helper.from_array(np.array([threshold, 0, 0], np.float64))
    votes = {"target_treeids": [0], "target_nodeids": [1], "target_ids": [0], "target_weights": [1.0], "n_targets": 1}
    return one_node("TreeEnsembleRegressor", x, **{f"nodes_{name}": lists[name] for name in lists} | votes | changes)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 7])
def test_a_regressor_has_every_mode_and_aggregate(aggregate, targets):
    plain = check(regressor(X, targets, aggregate_function=aggregate), {"x": X})
    base = normal(targets)
    raised = run_in_cotan(regressor(X, targets, aggregate_function=aggregate, base_values=base.tolist()), {"x": X})
    assert_same(raised["y"], np.asarray(plain.run_on("cpu", {"x": X})[0]) + base)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_thresholds_are_compared_exactly(dtype, device):
    tiny = np.finfo(dtype).tiny
    x = np.array([-np.inf, -1e30, -tiny, -0.0, 0, tiny, np.nextafter(dtype(0.1), -1), 0.1, 1e30, np.inf, np.nan], dtype)
    tests = [np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal]
    for mode, test in zip(MODES, tests, strict=True):
        for threshold in (0.0, 0.1, 1e300, -1e300, np.inf, -np.inf, np.nan):
            tracks_true = int(threshold > 0)
            model = stump(x[:, None], mode, threshold, nodes_missing_value_tracks_true=[tracks_true, 0, 0])
            want = np.where(np.isnan(x), tracks_true, test(x.astype(np.float64), threshold))
            assert run_in_cotan(model, {"x": x[:, None]}, device)["y"].ravel().tolist() == want.tolist(), threshold


def test_a_rows_result_does_not_depend_on_the_batch_or_the_threads():
    x = grid_rows(4200, missing=0.1)
    trees = random_trees("target", 3, count=45, modes=MODES, per_leaf=1)
    model = check(one_node("TreeEnsembleRegressor", x, n_targets=3, **trees), {"x": x}, ["cpu"])
    whole = np.asarray(cotan.Session("cpu", threads=1).compile(model.graph({"x": x})).run({"x": x})[0])
    for rows in (0, 1, 3, 15, 63, 100, 1000, 4200):
        for func in (model, cotan.with_boundary(model, cotan.Boundary())):
            got = func.run_on(cotan.Session("cpu", threads=3), {"x": x[:rows]})[0]
            np.testing.assert_array_equal(got, whole[:rows])


def test_new_numbers_of_rows_compile_nothing_more():
    model = cotan.load_onnx(regressor().SerializeToString())
    model.run_on("cpu", {"x": grid_rows(1 + 4 + 16 + 64 + 256)})
    for rows in (1, 4, 16):
        model.run_on("cpu", {"x": grid_rows(rows)})
    before = cotan.cache_bytes()
    for rows in range(2, 500, 7):
        model.run_on("cpu", {"x": grid_rows(rows)})
    assert cotan.cache_bytes() == before


@pytest.mark.parametrize(
    "mixing", ["y = Softmax<axis=0>(a)", "y = ReduceMean(a)", "y = Transpose(a)", "y = Slice(a, zero, many)"]
)
def test_rows_that_meet_are_not_parted(mixing):
    stored = {"zero": [0], "many": [20]}
    model = make_model(f"a = ai.onnx.ml.Binarizer(x) {mixing}", "float[n, 5] x", stored=stored)
    check(model, {"x": normal(37, 5)}, ["cpu"])


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_a_classifier_has_every_transform(transform):
    trees = random_trees("class", 4, count=3, least=0.01, per_leaf=2 if transform == "SOFTMAX_ZERO" else None)
    labels = ["ash", "élm", "", "a name of more than sixteen bytes"]
    model = one_node("TreeEnsembleClassifier", X, "l y", classlabels_strings=labels, post_transform=transform, **trees)
    check(model, {"x": X}, tolerance=2e-4)


@pytest.mark.parametrize(("least", "transform"), [(0, "NONE"), (-1, "NONE"), (-1, "LOGISTIC")])
@pytest.mark.parametrize("base", [{}, {"base_values": [0.05]}])
def test_a_binary_classifier_has_one_score(least, transform, base):
    trees = random_trees("class", 1, least=least) | base
    model = one_node("TreeEnsembleClassifier", X, "l y", classlabels_int64s=[5, 7], post_transform=transform, **trees)
    check(model, {"x": X})
    assert set(run_in_cotan(model, {"x": X})["l"]) == {5, 7}


def test_a_binary_classifier_with_two_scores_gives_the_greater():
    model = one_node("TreeEnsembleClassifier", X, "l y", classlabels_int64s=[5, 7], **random_trees("class", 2))
    got = run_in_cotan(model, {"x": X})
    np.testing.assert_array_equal(got["l"], np.array([5, 7])[got["y"].argmax(1)])


def test_branches_may_share_a_subtree():
    """LightGBM spells a set of categories so. Here 2^40 paths lead to the leaf."""
    levels = 40
    trees = {"treeids": [0] * (levels + 1), "nodeids": range(levels + 1), "featureids": [0] * (levels + 1)}
    trees |= {"modes": ["BRANCH_EQ"] * levels + ["LEAF"], "truenodeids": range(1, levels + 2)}
    trees |= {"falsenodeids": range(1, levels + 2), "values_as_tensor": numpy_helper.from_array(np.ones(levels + 1))}
    model = stump(X, target_nodeids=[levels], **{f"nodes_{name}": trees[name] for name in trees})
    assert run_in_cotan(model, {"x": X})["y"].tolist() == [[1]] * len(X)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "a tree has a cycle"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_LT", "LEAF"]}, "a tree has a cycle"),
        ({"nodes_falsenodeids": [2**62, 0, 0]}, "has no node 4611686018427387904"),
        ({"nodes_nodeids": [0, 1, 1]}, "two nodes 1"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature -1 is outside"),
        ({"nodes_featureids": [5, 0, 0]}, "rows of 6 features"),
        ({"nodes_featureids": [0]}, "1 entries, where 3 are needed"),
        ({"nodes_modes": ["FORK", "LEAF", "LEAF"]}, 'unknown mode "FORK"'),
        ({"target_ids": [1]}, "target 1 is outside 0 to 0"),
        ({"n_targets": 2**40}, "targets, past the limit"),
        ({"base_values": [1.0, 2.0]}, "2 base values for 1"),
        ({"post_transform": "LOGISTIC"}, "runtimes disagree"),
    ],
)
def test_broken_trees_are_refused(changes, message):
    with pytest.raises(cotan.Error, match=message):
        run_in_cotan(stump(X, **changes), {"x": X})


def machine(classes, **attributes):
    vectors = 3 * classes
    contests = classes * (classes - 1) // 2
    return {
        "classlabels_ints": range(10, 10 + classes),
        "vectors_per_class": [2, 4] + [3] * (classes - 2),
        "support_vectors": normal(vectors * FEATURES).tolist(),
        "coefficients": normal(vectors * (classes - 1), seed=1).tolist(),
        "rho": normal(contests).tolist(),
        "kernel_params": [0.2, 0.5, 3.0],
    } | attributes


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines_have_every_kernel(kernel):
    x = normal(21, FEATURES)
    for classes in (2, 4):
        check(one_node("SVMClassifier", x, "l y", **machine(classes, kernel_type=kernel)), {"x": x}, tolerance=1e-4)
    shared = {name: machine(2)[name] for name in ("support_vectors", "coefficients", "rho", "kernel_params")}
    for one_class in (0, 1):
        model = one_node("SVMRegressor", x, n_supports=6, kernel_type=kernel, one_class=one_class, **shared)
        check(model, {"x": x}, tolerance=1e-4)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_support_vector_machine_gives_probabilities(classes):
    x, contests = normal(21, FEATURES), classes * (classes - 1) // 2
    sigmoids = {"prob_a": (normal(contests) - 2).tolist(), "prob_b": normal(contests, seed=1).tolist()}
    check(one_node("SVMClassifier", x, "l y", **machine(classes, kernel_type="RBF", **sigmoids)), {"x": x})


WORDS = strings(["oak", "", "ash"], ["a word of more than sixteen bytes", "élm", "oaks"])
NUMBERS = np.array([[3, -1, 2**40], [0, 7, 3]])
REALS = np.array([[0.5, np.nan, 0], [-0.0, np.inf, 2]], np.float32)
KNOWN = ["ash", "élm", "oak", "", "yew"]


@pytest.mark.parametrize(
    ("op", "version", "x", "attributes"),
    [
        ("LabelEncoder", 1, WORDS, {"classes_strings": KNOWN, "default_int64": 9}),
        ("LabelEncoder", 1, NUMBERS, {"classes_strings": KNOWN}),
        ("LabelEncoder", 2, WORDS, {"keys_strings": KNOWN, "values_floats": [1.0, 2.0, 3.0, 4.0, 5.0]}),
        ("LabelEncoder", 2, NUMBERS, {"keys_int64s": [7, 2**40, 3, -5, 1], "values_strings": KNOWN}),
        ("LabelEncoder", 4, REALS, {"keys_floats": [np.nan, 0.0, np.inf], "values_int64s": [1, 2, 3]}),
        ("LabelEncoder", 4, WORDS, {"keys_strings": KNOWN, "values_strings": KNOWN[::-1], "default_string": "x" * 40}),
        ("CategoryMapper", 1, WORDS, {"cats_strings": KNOWN, "cats_int64s": [5, 4, 3, 2, 1]}),
        ("CategoryMapper", 1, NUMBERS, {"cats_strings": KNOWN, "cats_int64s": [5, 4, 3, 2, 7]}),
        ("OneHotEncoder", 1, WORDS, {"cats_strings": KNOWN}),
        ("OneHotEncoder", 1, NUMBERS, {"cats_int64s": [0, 2**40, 7, 3, -1], "zeros": 0}),
        ("OneHotEncoder", 1, grid_rows(3), {"cats_int64s": [1, -2]}),
        ("Imputer", 1, REALS, {"imputed_value_floats": [4.0, 5.0, 6.0], "replaced_value_float": np.nan}),
        ("Imputer", 1, NUMBERS, {"imputed_value_int64s": [9], "replaced_value_int64": 3}),
        ("FeatureVectorizer", 1, NUMBERS, {"inputdimensions": [5]}),
        ("FeatureVectorizer", 1, REALS, {"inputdimensions": [2]}),
    ],
)
def test_encoders_agree_with_onnx_runtime(op, version, x, attributes):
    check(one_node(op, x, version=version, **attributes), {"x": x})


def test_of_equal_keys_the_last_counts():
    model = one_node("LabelEncoder", WORDS, version=4, keys_strings=["oak", "ash", "oak"], values_int64s=[1, 2, 3])
    assert_same(run_in_cotan(model, {"x": WORDS})["y"], np.array([[3, -1, 2], [-1, -1, -1]]))


def test_an_unknown_category_is_an_error_unless_it_gives_zeros():
    with pytest.raises(cotan.Error, match="unknown category"):
        run_in_cotan(one_node("OneHotEncoder", WORDS, cats_strings=KNOWN, zeros=0), {"x": WORDS})


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances_do_not_cancel_far_from_the_origin(metric):
    feeds = {"a": normal(7, 3) + 1e4, "b": normal(4, 3) + 1e4}
    squares = np.square(feeds["a"][:, None] - feeds["b"]).sum(-1)
    got = run_in_cotan(make_model(f'y = com.microsoft.CDist<metric="{metric}">(a, b)', feeds), feeds)["y"]
    assert_same(got, squares if metric == "sqeuclidean" else np.sqrt(squares))
