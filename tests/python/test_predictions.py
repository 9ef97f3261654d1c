"""`predict` and `eval`, held against NumPy on a linear model, and against the models' own outputs."""

import csv
import json

import cotan as ct
import numpy as np
import pytest
from PIL import Image
from tiny_encoders import ENCODERS
from tiny_models import LLAMA, write_folder

WEIGHTS = np.float32([[1, -1, 0.5], [0.25, 2, -1]])
LABELS = ["low", "=HYPERLINK(1)", "high"]
X = np.random.default_rng(0).normal(size=(11, 2)).round(2)
TRUTHS = np.arange(len(X)) % 3
LOGITS = X @ WEIGHTS
TEXTS = ["a much longer text", "no", "in between", "x"]
BERT = ENCODERS["bert-texts"].with_config(max_position_embeddings=32)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def linear(ending=lambda y: y, rows="batch"):
    return ct.Func("linear", lambda g: ending(g.input("x", [rows, 2]) @ g.param("w", WEIGHTS)))


def classifier(*how, **options):
    columns = [ct.NumberColumn("a"), ct.NumberColumn("b")]
    meaning = ct.Preprocessing(
        number_columns=columns, objective="classes", targets=[ct.NumberColumn("kind")], labels=LABELS
    )
    return ct.Pipeline(linear(*how, **options), meaning)


def write(path, rows, **options):
    with open(path, "w", newline="") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def read(path, **options):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file, **options))


def answers(done, key):
    return [each[key] for each in json.loads(done.stdout)["predictions"]]


@pytest.fixture
def table(tmp_path):
    return write(
        tmp_path / "t.csv", [["b", "kind", "a"], *([b, LABELS[t], a] for (a, b), t in zip(X, TRUTHS, strict=True))]
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "linear.onnx"
    ct.save_pipeline(classifier(), path)
    return path


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (lambda y: y, softmax),
        (ct.softmax, softmax),
        (ct.log_softmax, softmax),
        (lambda y: 100 * ct.exp(y) / ct.sum(ct.exp(y), [1], keep_dims=True), softmax),
        (ct.sigmoid, sigmoid),
    ],
)
def test_probabilities_are_made_once(table, ending, expected):
    model = classifier(ending)
    found = ct.predict(model, ct.load_examples(table, model, has_targets=False), batch=4)
    assert [each.label for each in found] == [LABELS[index] for index in LOGITS.argmax(1)]
    np.testing.assert_allclose([each.probability for each in found], expected(LOGITS).max(1), rtol=1e-5)


@pytest.mark.parametrize("rows", ["batch", 1, 4])
def test_figures_are_over_all_rows_at_any_batch_size(table, rows):
    model = classifier(ct.softmax, rows=rows)
    examples = ct.load_examples(table, model, is_for_evaluation=True)
    found, said = ct.evaluate(model, examples, batch=3), LOGITS.argmax(1)
    assert found.loss == pytest.approx(-np.log(softmax(LOGITS)[range(len(X)), TRUTHS]).mean(), rel=1e-5)
    assert found.accuracy == (said == TRUTHS).mean()
    assert found.classes == [
        (label, (c == TRUTHS).sum(), (TRUTHS[said == c] == c).mean(), (said[c == TRUTHS] == c).mean())
        for c, label in enumerate(LABELS)
    ]
    assert [each.label for each in ct.predict(model, examples)] == [LABELS[index] for index in said]


def test_numbers_come_in_their_own_units(cotan, tmp_path):
    targets = [ct.NumberColumn(name, 100, 10) for name in "pqr"]
    features = [ct.NumberColumn("a", 1, 2), ct.NumberColumn("b")]
    model = ct.Pipeline(linear(), ct.Preprocessing(number_columns=features, objective="numbers", targets=targets))
    expected = 100 + 10 * ((X - [1, 0]) / [2, 1]) @ WEIGHTS
    table = write(tmp_path / "t.csv", [list("abpqr"), *np.hstack([X, expected + np.array([1, -2, 0])]).round(6)])
    examples = ct.load_examples(table, model, is_for_evaluation=True)
    np.testing.assert_allclose([each.values for each in ct.predict(model, examples)], expected, rtol=1e-5)
    errors = [each[1:] for each in ct.evaluate(model, examples).targets]
    np.testing.assert_allclose(errors, [[1, 1], [2, 2], [0, 0]], atol=1e-4)

    ct.save_pipeline(model, tmp_path / "m.onnx")
    done = cotan("predict", tmp_path / "m.onnx", table, "--json", "--output", tmp_path / "out.csv")
    np.testing.assert_allclose(answers(done, "values"), expected, rtol=1e-5)
    assert read(tmp_path / "out.csv")[0][5:] == [f"prediction of {name}" for name in "pqr"]
    found = json.loads(cotan("eval", tmp_path / "m.onnx", "--data", table, "--json").stdout)
    assert found["loss"] == pytest.approx(np.mean([0.1**2, 0.2**2, 0]), rel=1e-4) and found["accuracy"] is None
    assert found["targets"][1]["root_mean_square_error"] == pytest.approx(2, rel=1e-4)


def test_examples_that_chose_their_own_units_are_refused(table):
    model = ct.Pipeline(linear())
    with pytest.raises(ct.Error, match="is_for_evaluation"):
        ct.evaluate(model, ct.load_examples(table, model, target="kind"))


def test_a_plain_onnx_file_is_measured_on_a_table_as_on_tensors(cotan, tmp_path):
    ct.save_onnx(linear(), tmp_path / "m.onnx")
    truths = TRUTHS % 2  # without the last class
    np.savez(tmp_path / "d.npz", x=np.float32(X), y=truths)
    write(tmp_path / "d.csv", [list("aby"), *([*x, t] for x, t in zip(X, truths, strict=True))])
    for data in "d.npz", "d.csv":
        found = json.loads(cotan("eval", "m.onnx", "--data", data, "--target", "y", "--json", cwd=tmp_path).stdout)
        assert found["loss"] == pytest.approx(-np.log(softmax(LOGITS)[range(len(X)), truths]).mean(), rel=1e-5)
        assert found["accuracy"] == pytest.approx((LOGITS.argmax(1) == truths).mean())


def outputs_for(folder, texts):
    model, tokenizer = ct.load_model(folder), ct.load_tokenizer(folder)
    return [np.asarray(model.run({"input_ids": np.int64([tokenizer.encode(text)])})[0])[0] for text in texts]


@pytest.mark.parametrize(("problem", "expected"), [("single", softmax), ("multi", sigmoid)])
def test_a_published_classifier_answers_texts_in_their_order(cotan, tmp_path, problem, expected):
    folder = write_folder(BERT.with_config(problem_type=f"{problem}_label_classification"), tmp_path / "m", True)
    probabilities = expected(np.stack(outputs_for(folder, TEXTS)))
    table = write(tmp_path / "t.csv", [["id", "body"], *enumerate(TEXTS)])
    for arguments in [[word for text in TEXTS for word in ("--text", text)], [table, "--text", "body", "--batch", 2]]:
        done = cotan("predict", folder, *arguments, "--json")
        assert answers(done, "label") == [f"class {index}" for index in probabilities.argmax(1)]
        np.testing.assert_allclose(answers(done, "probability"), probabilities.max(1), rtol=1e-4)
    if problem == "multi":
        np.testing.assert_allclose(answers(done, "values"), probabilities, rtol=1e-4)
    assert 'these columns are read: "body"' in cotan("predict", folder, table).stderr
    shown = cotan("predict", folder, "--text", "a\x1b[2J\nb").stdout
    assert shown.startswith("class ") and shown.endswith("a\\x1b[2J\\x0ab\n")


def test_an_encoder_without_a_head_gives_embeddings_and_is_measured_on_pairs(cotan, tmp_path):
    folder = write_folder(ENCODERS["bert"].with_config(max_position_embeddings=32), tmp_path / "m", True)
    expected = np.stack([states.mean(0) for states in outputs_for(folder, TEXTS)])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    found = np.float32([ct.predict(ct.load_pipeline(folder), text).values for text in TEXTS])
    np.testing.assert_allclose(found / np.linalg.norm(found, axis=1, keepdims=True), expected, atol=1e-5)

    table = write(tmp_path / "t.csv", [["p", "q"], TEXTS[:2], TEXTS[2:]])
    found = json.loads(cotan("eval", folder, "--data", table, "--text", "p,q", "--json").stdout)
    assert found["loss"] == pytest.approx(
        -np.log(softmax(20 * expected[::2] @ expected[1::2].T).diagonal()).mean(), abs=1e-4
    )
    labelled = write(tmp_path / "t.csv", [["text", "label"], ["a", 0], ["b", 1]])
    assert "train it on them first" in cotan("eval", folder, "--data", labelled, status=1).stderr


def test_a_decoder_is_measured_by_its_next_tokens(cotan, tmp_path):
    folder = write_folder(LLAMA, tmp_path / "m", True)
    tokenizer, losses, hits = ct.load_tokenizer(folder), [], []
    for text, logits in zip(TEXTS, outputs_for(folder, TEXTS), strict=True):
        following = [*tokenizer.encode(text)[1:], tokenizer.special("eos")]
        losses += list(-np.log(softmax(logits)[range(len(following)), following]))
        hits += list(logits.argmax(1) == following)
    (tmp_path / "t.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    found = json.loads(cotan("eval", folder, "--data", tmp_path / "t.jsonl", "--json").stdout)
    assert (found["loss"], found["accuracy"]) == pytest.approx((np.mean(losses), np.mean(hits)), rel=1e-4)
    assert "use generate" in cotan("predict", folder, "--text", "a", status=1).stderr


def test_pictures_are_answered_one_by_one_or_by_the_folder(cotan, tmp_path):
    settings = {"size": {"height": 12, "width": 12}, "image_mean": 3 * [0], "image_std": 3 * [1]}
    folder = write_folder(ENCODERS["vit"].but(files={"preprocessor_config.json": settings}), tmp_path / "m")
    pixels = np.random.default_rng(0).integers(0, 256, (3, 12, 12, 3), np.uint8)
    names = ["photos/class 0/a.png", "photos/class 1/b.png", "=c.png"]
    for name, picture in zip(names, pixels, strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(tmp_path / name)
    logits = np.asarray(ct.load_model(folder).run({"pixel_values": np.float32(pixels.transpose(0, 3, 1, 2) / 255)})[0])

    done = cotan("predict", "m", "photos", names[2], "--json", "--output", "out.csv", cwd=tmp_path)
    assert answers(done, "file") == names
    np.testing.assert_allclose(answers(done, "probability"), softmax(logits).max(1), rtol=1e-4)
    assert [row[0] for row in read(tmp_path / "out.csv")] == ["file", *names[:2], "'=c.png"]
    found = json.loads(cotan("eval", "m", "--data", "photos", "--json", cwd=tmp_path).stdout)
    assert found["loss"] == pytest.approx(-np.log(softmax(logits).diagonal()[:2]).mean(), rel=1e-4)


def test_no_written_cell_is_a_formula(cotan, model, tmp_path):
    notes = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "\uff1d1", "-1+1", "-2.5e3", "a=b", 'x;"y"\n=1']
    rows = [["a", "b", "=note", "Prediction"], *([a, b, note, ""] for (a, b), note in zip(X, notes, strict=True))]
    table = write(tmp_path / "t.csv", rows, quoting=csv.QUOTE_ALL)
    for name, separator in ("out.csv", ","), ("out.tsv", "\t"):
        cotan("predict", model, table, "--output", tmp_path / name)
        header, *written = read(tmp_path / name, delimiter=separator)
        assert header == ["a", "b", "'=note", "Prediction", "prediction (2)", "probability"]
        assert [row[2] for row in written] == ["'" + note for note in notes[:8]] + notes[8:]
        assert [row[4] for row in written] == [LABELS[index].replace("=", "'=") for index in LOGITS.argmax(1)]
        np.testing.assert_array_equal(np.float64([row[:2] for row in written]), X)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("t.csv", "a,b\n0,0\n", "a,b,prediction,probability\n0,0,low,0.3333333\n"),
        ("t.csv", "Title;;\r\na;b;é\r\n-0,0;0;\r\n", "\ufeffa;b;é;prediction;probability\r\n-0,0;0;;low;0,3333333\r\n"),
        ("t.csv", "sep=;\na;b\n0.0;0\n", "sep=;\na;b;prediction;probability\n0.0;0;low;0.3333333\n"),
        (
            "t.jsonl",
            '{"b":0, "a": 0, "c": ["=1"] }',
            '{"b":0, "a": 0, "c": ["=1"], "prediction": "low", "probability": 0.3333333}\n',
        ),
    ],
)
def test_a_table_comes_back_in_its_own_style_and_replaces_earlier_answers(
    cotan, model, tmp_path, name, given, expected
):
    (tmp_path / name).write_bytes(given.encode())
    for _ in range(2):
        cotan("predict", model, name, "--output", "out-" + name, cwd=tmp_path)
        assert (tmp_path / f"out-{name}").read_bytes().decode() == expected


def test_the_output_replaces_nothing_else_and_is_whole_or_not_at_all(cotan, model, table, tmp_path):
    (tmp_path / "link.csv").symlink_to(model)
    (tmp_path / "model.csv").write_bytes(model.read_bytes())
    (tmp_path / "data.csv").write_bytes(table.read_bytes())
    cotan("predict", model, table, "--output", tmp_path / "out.csv")
    (tmp_path / "bad.csv").write_text("a,b\n1,2\n3,many\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for source, output, status, message in [
        (table, table, 2, "would overwrite the data"),
        (table, "link.csv", 2, "would overwrite the model"),
        (table, "model.csv", 1, "another kind"),
        (table, "data.csv", 1, "another kind"),
        (table, "out.xlsx", 1, ".csv, .tsv or .jsonl"),
        (table, "absent/out.csv", 1, "cannot write"),
        ("bad.csv", "out.csv", 1, 'bad.csv, line 3: the column "b" has "many"'),
    ]:
        assert message in cotan("predict", model, source, "--output", output, status=status, cwd=tmp_path).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["a.csv", "b.csv"],
        ["sheet.xlsx"],
        ["--text", "two", "words"],
        ["--text", "a", "--output", "b.csv"],
        ["a.png", "--encoding", "utf-16"],
    ],
)
def test_wrong_usage_is_refused(cotan, model, arguments):
    assert cotan("predict", model, *arguments, status=2).stderr.startswith("cotan: ")
