"""Strings, sequences, optionals and maps as a model's inputs and outputs, in Python and in the command."""

import json

import cotan as library
import numpy as np
import onnx
import pytest
from classical_models import assert_same, check, grid_rows, one_node, random_trees, strings
from onnx_models import Runner, make_model, normal, run_in_onnx_runtime

CLASSIFIER = make_model(
    """
    hot = ai.onnx.ml.OneHotEncoder<cats_strings=["red", "grün"]>(colour)
    features = Concat<axis=1>(x, hot)
    label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings=["no", "yes", "\x1b[2J"], post_transform="SOFTMAX",
        coefficients=[1.0, -1.0, 0.5, 0.0, -1.0, 2.0, 0.0, 1.0, 0.3, 0.3, 2.0, -1.0],
        intercepts=[0.0, 0.1, 0.2]>(features)
    answer = Identity(label)
    odds = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes", "\x1b[2J"]>(scores)
    """,
    "float[n, 2] x, string[n] colour",
    "string[n] answer, seq(map(string, float)) odds",
)
ROWS = {"x": normal(7, 2), "colour": strings("red", "grün", "", "red", "a colour with a very long name", "grün", "red")}
SEQUENCES = make_model(
    "longer = SequenceInsert(s, x) none = SequenceEmpty() count = SequenceLength(s) same = Identity(maybe)",
    "seq(float[n]) s, float[2] x, optional(seq(float[n])) maybe",
    "seq(float[?]) longer, seq(float[?]) none, int64 count, optional(seq(float[n])) same",
)


@pytest.fixture
def runner(cotan, tmp_path):
    return Runner(cotan, tmp_path)


def load(model):
    return library.load_onnx(model.SerializeToString())


def test_a_classifier_takes_strings_and_gives_labels_and_dicts():
    model = check(CLASSIFIER, ROWS)
    want = model.run_on("cpu", ROWS)
    for colour in (ROWS["colour"].astype(str), list(ROWS["colour"]), np.char.encode(ROWS["colour"].astype(str))):
        assert model.run_on("cpu", ROWS | {"colour": colour})["odds"] == want["odds"]
    assert list(model.with_prefix("p.").run_sharded(["cpu", "cpu"], ROWS)["answer"]) == list(want["answer"])
    assert_same(model.run_on("cpu", {name: rows[:0] for name, rows in ROWS.items()}), [strings(), []])


def test_new_numbers_of_rows_with_strings_compile_nothing_more():
    model, sizes = load(CLASSIFIER), []
    for count in (21, 22, 5, 37):
        model.run_on("cpu", {name: np.resize(rows, (count, *rows.shape[1:])) for name, rows in ROWS.items()})
        sizes.append(library.cache_bytes())
    assert len(set(sizes)) == 1


@pytest.mark.parametrize("outputs", [["label"], ["scores"], ["odds", "hot"]])
def test_a_cut_keeps_its_types_and_saves_them(outputs):
    cut = load(CLASSIFIER).with_outputs(outputs)
    saved = onnx.load_from_string(library.to_onnx(cut))
    onnx.checker.check_model(saved)
    assert_same(cut.run_on("cpu", ROWS), list(run_in_onnx_runtime(saved, ROWS).values()))


def test_a_whole_model_is_saved_as_it_came():
    constants = make_model('c = Constant<value=string[2]{"a", "b"}>() y = Concat<axis=0>(c, x)', "string[1] x")
    for model in (CLASSIFIER, SEQUENCES, constants):
        saved = onnx.load_from_string(library.to_onnx(load(model)))
        assert onnx.printer.to_text(saved.graph) == onnx.printer.to_text(model.graph)


def test_probabilities_have_gradients():
    weights = normal(7, 3)
    model = load(CLASSIFIER)
    answer, _, gradient = model.value_and_grad("x", output="odds").run_on("cpu", ROWS | {"d_output": weights})

    def loss(x):
        return (np.asarray(model.with_outputs("scores").run_on("cpu", ROWS | {"x": x})[0]) * weights).sum(1)

    step = np.array([1e-2, 0], np.float32)
    slopes = (loss(ROWS["x"] + step) - loss(ROWS["x"] - step)) / 2e-2
    np.testing.assert_allclose(np.asarray(gradient)[:, 0], slopes, atol=1e-3)
    assert set(answer) <= {"no", "yes", "\x1b[2J"}


@pytest.mark.parametrize("members", [[], [normal(3), normal(1)]])
@pytest.mark.parametrize("maybe", [None, [], [normal(4)]])
def test_sequences_are_lists_and_empty_optionals_none(members, maybe):
    feeds = {"s": members, "x": normal(2), "maybe": maybe}
    got = load(SEQUENCES).run_on("cpu", feeds)
    assert got.names == ("longer", "none", "count", "same")
    assert_same(got, [[*members, feeds["x"]], [], np.array(len(members)), maybe])
    assert_same(load(SEQUENCES).with_outputs(["same", "longer"]).run_on("cpu", feeds), [maybe, [*members, feeds["x"]]])


def test_a_compiled_graph_takes_and_gives_the_carriers():
    feeds = library.from_sequence("s", [normal(3)]) | {"x": normal(2)}
    results = library.Session("cpu").compile(load(SEQUENCES).graph(feeds)).run(feeds)
    got = [library.to_sequence(results, name) for name in ("longer", "none", "same")]
    assert_same(got, [[normal(3), normal(2)], [], None])


@pytest.mark.parametrize(("kind", "keys"), [("string", ["b", "a", "c"]), ("int64", [5, 2, 9])])
def test_a_dict_is_an_input(kind, keys):
    body = f"y = ai.onnx.ml.DictVectorizer<{kind}_vocabulary={json.dumps(keys)}>(m)"
    model = check(make_model(body, f"map({kind}, float) m"), {"m": {keys[2]: 1.5, keys[0]: -2.0}})
    assert np.asarray(model.run_on("cpu", {"m": [{keys[1]: 4}, {}]})[0]).tolist() == [[0, 4, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    "body",
    [
        "y = Transpose(a)",
        "y = Concat<axis=-2>(a, b)",
        "y = Gather<axis=-1>(a, places)",
        "y = ai.onnx.ml.ArrayFeatureExtractor(a, places)",
        "y = Flatten<axis=0>(a)",
        "y, z = Split<num_outputs=2>(a)",
        "same = Equal(a, b) y = Where(same, word, b)",
        "y = Shape(a)",
        "y = StringConcat(a, b)",
        'y, z = StringSplit<delimiter="a">(a)',
        r'y = RegexFullMatch<pattern="\\w+|1">(a)',
        "text = Cast<to=8>(places) y = Cast<to=1>(text)",
        'row = Flatten<axis=0>(a) y = StringNormalizer<stopwords=["OAK"], locale="C.UTF-8">(row)',
        """
        row = Reshape(a, all)
        tokens = com.microsoft.Tokenizer<mark=0, mincharnum=2, pad_value="#", tokenexp="[a-z]+">(row)
        y = TfIdfVectorizer<pool_strings=["oak", "an", "an", "oak", "an", "ash"], ngram_counts=[0, 2],
            ngram_indexes=[3, 1, 0, 2], min_gram_length=1, max_gram_length=2, max_skip_count=2, mode="TF">(tokens)
        """,
    ],
)
def test_ops_take_strings(body):
    feeds = {"a": strings(["oak", "élm", "1"], ["an oak, an old a ash", "", "ash"]), "b": strings(["oak", "x", "ash"])}
    model = make_model(body, feeds, stored={"places": [2, 0], "word": strings("same"), "all": [-1]})
    check(model, feeds)


@pytest.mark.parametrize(
    ("body", "inputs", "feeds", "message"),
    [
        ("y = Neg(x)", "string[1] x", {"x": ["a"]}, "is strings, not numbers"),
        ("y = Identity(x)", "string[1] x", {"x": ["a\0b"]}, "zero byte"),
        ("y = Cast<to=1>(x)", "string[1] x", {"x": ["1 m"]}, '"1 m" is not a number'),
        ("y = Identity(x)", "seq(float[1]) x", {}, '"x" is a sequence'),
        ("y = Identity(x)", "seq(string[1]) x", {}, "sequences and maps of strings"),
        ("y = Identity(x)", "seq(seq(float[1])) x", {}, "nested"),
        ("y = Identity(x)", 'seq(float[1]) x, float[1] "x.0"', {}, 'needed for a part of "x"'),
    ],
)
def test_what_cannot_cross_is_refused(body, inputs, feeds, message):
    with pytest.raises(library.Error, match=message):
        load(make_model(body, inputs)).run_on("cpu", feeds)


def test_numbers_are_not_taken_for_strings():
    with pytest.raises(TypeError, match="expected a string"):
        load(CLASSIFIER).run_on("cpu", ROWS | {"colour": np.arange(7)})


def test_one_long_string_cannot_pad_a_small_file_to_gigabytes():
    with pytest.raises(library.Error, match="past the limit"):
        load(make_model("y = Identity(s)", "", stored={"s": strings("x" * 50000, *[""] * 50000)}))


def test_the_command_reads_and_writes_numpys_strings(runner):
    words = np.array([["oak", "élm 🌳", ""], ["a", "b", "c"]])
    for stored in (words, np.asfortranarray(words), words.astype(">U7"), np.char.encode(words)):
        got = runner.run(make_model("y = Identity(x)", "string[2, 3] x"), {"x": stored})
        np.testing.assert_array_equal(got["y"], words, strict=True)
    assert "astype(str)" in runner.error(make_model("y = Identity(x)", "string[2, 3] x"), {"x": words.astype(object)})
    got = runner.run(SEQUENCES, {"s.0": normal(3), "x": normal(2)})
    assert set(got) == {"longer.0", "longer.1", "none.empty", "count", "same.none"}


def test_the_command_shows_types_and_labels_safely(runner, cotan, tmp_path):
    np.savez(tmp_path / "rows.npz", x=ROWS["x"], colour=ROWS["colour"].astype(str))
    flags = [runner.save(CLASSIFIER), "--input", tmp_path / "rows.npz"]
    shown = cotan("run", *flags, "--device", "cpu").stdout
    assert ("string[7]" in shown, '{"no": 0.' in shown, "[2J" in shown, "\x1b" in shown) == (True, True, True, False)
    answer, odds = json.loads(cotan("run", *flags, "--device", "cpu", "--json").stdout)["outputs"]
    assert answer["values"] == list(run_in_onnx_runtime(CLASSIFIER, ROWS)["answer"])
    assert (odds["kind"], odds["keys"], odds["shape"]) == ("maps", ["no", "yes", "\x1b[2J"], [7, 3])
    assert "string[n]" in cotan("inspect", flags[0]).stdout


def test_predict_gives_a_classifiers_own_labels_and_probabilities(runner, cotan, tmp_path):
    x, labels = grid_rows(9), {"classlabels_strings": ["ash", "elm", "oak"]}
    model = one_node("TreeEnsembleClassifier", x, "label y", **random_trees("class", 3, least=0), **labels)
    model.graph.node.append(onnx.helper.make_node("ZipMap", ["y"], ["odds"], domain="ai.onnx.ml", **labels))
    model.graph.output[1].name = "odds"
    np.savetxt(tmp_path / "rows.csv", x, "%g", ",", header="a,b,c,d,e", comments="")
    done = cotan("predict", runner.save(model), tmp_path / "rows.csv", "--device", "cpu", "--json")
    want = run_in_onnx_runtime(model, {"x": x})
    got = json.loads(done.stdout)["predictions"]
    assert [each["label"] for each in got] == list(want["label"])
    assert_same([each["probability"] for each in got], [max(odds.values()) for odds in want["odds"]])
