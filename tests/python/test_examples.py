"""Tables and folders become examples with the objective that they call for, and batches in a few shapes."""

import collections
import csv
import functools
import random

import cotan
import numpy as np
import pytest
import tiny_tokenizers
from cotan import Error, NumberColumn, Objective, Pipeline, Preprocessing, load_examples
from onnx_models import make_model
from PIL import Image

WORDS = ["the", "lights", "wait", "said", "mean", "return", "sum", "on", "so"]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """family(name) gives cotan's tokenizer and the library's."""

    @functools.cache
    def make(name):
        theirs = tiny_tokenizers.FAMILIES[name]()
        folder = tiny_tokenizers.write_folder(tmp_path_factory.mktemp(name), theirs, pad_token=theirs.id_to_token(1))
        return cotan.load_tokenizer(folder), theirs

    return make


def model_taking(inputs, **preprocessing):
    first = inputs.split("]")[1].split(",")[0]
    model = make_model(f"y = Identity ({first})", inputs)
    return Pipeline(cotan.load_onnx(model.SerializeToString()), Preprocessing(**preprocessing))


@pytest.fixture
def encoder(family):
    def make(name="bert", axes="int64[b, s]", **preprocessing):
        inputs = f"{axes} input_ids, {axes} attention_mask, {axes} token_type_ids"
        return model_taking(inputs, tokenizer=family(name)[0], **preprocessing)

    return make


@pytest.fixture
def table(tmp_path):
    def write(**columns):
        path = tmp_path / "rows.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([columns, *zip(*columns.values(), strict=True)])
        return path

    return write


def sentences(count, seed=0, most=12):
    chance = random.Random(seed)
    lengths = [min(most, 2 + int(chance.expovariate(4 / most))) for _ in range(count)]
    return [" ".join(chance.choices(WORDS, k=length)) + f" {index}" for index, length in enumerate(lengths)]


def arrays(batch):
    return {name: np.asarray(tensor) for name, tensor in batch.items()}


def whole(examples):
    return arrays(examples.batch(range(len(examples))))


def rows_of(batch, name="input_ids"):
    return [row[mask == 1].tolist() for row, mask in zip(batch[name], batch["attention_mask"], strict=True)]


@pytest.mark.parametrize("name", ["bert", "roberta", "xlm_roberta"])
@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
@pytest.mark.parametrize("limit", [15, 16])
def test_texts_are_framed_and_cut_as_by_the_library(name, columns, limit, family, encoder, table):
    texts = {"a": sentences(60, 1, most=20), "b": sentences(60, 2, most=20)}
    examples = load_examples(table(**texts, label=["x", "y"] * 30), encoder(name), text=columns, max_length=limit)
    theirs = family(name)[1]
    inputs = [tuple(texts[c][row] for c in columns) for row in range(60)]
    too_long = [row for row, each in enumerate(inputs) if len(theirs.encode(*each)) > limit]
    theirs.enable_truncation(limit)
    expected = [theirs.encode(*each) for each in inputs]
    theirs.no_truncation()

    batch = whole(examples)
    assert rows_of(batch) == [each.ids for each in expected]
    assert rows_of(batch, "token_type_ids") == [each.type_ids for each in expected]
    assert set(batch["input_ids"][batch["attention_mask"] == 0]) <= {1}
    assert examples.remarks == [
        f"{len(too_long)} of 60 rows were cut to {limit} tokens, first {examples.place(too_long[0])}"
    ]
    assert examples.place(too_long[0]).endswith(f"rows.csv, line {too_long[0] + 2}")


def test_a_cell_cannot_spell_a_special_token(encoder, table):
    examples = load_examples(table(text=["so [SEP] on", "wait"], label=["x", "y"]), encoder())
    assert rows_of(whole(examples))[0].count(3) == 1


def test_an_exported_model_gets_its_own_length_and_types(encoder, table):
    examples = load_examples(table(text=sentences(9, most=40), label=[0, 1, 1] * 3), encoder(axes="int32[b, 20]"))
    assert examples.preprocessing.max_length == 20
    for batch in [*map(arrays, examples.batches(4)), arrays(examples.batch([0, 1, 2, 3]))]:
        assert {(each.shape, each.dtype.name) for each in batch.values()} == {((4, 20), "int32"), ((4,), "int64")}


@pytest.mark.parametrize(
    ("cells", "options", "labels"),
    [
        (["b", "a", "c", "a"], {}, ["a", "b", "c"]),
        (["pos", " Pos ", "pos", "neg", "NEG", "neg"], {}, ["neg", "pos"]),
        (["é", "e\u0301", "A", "A-"], {}, ["A", "A-", "é"]),
        ([0, 1.0, 1, 0], {}, ["0", "1"]),
        ([-1, 1, 1], {}, ["-1", "1"]),
        (["01", "02", "03", "1", "01", "02"], {}, ["01", "02", "03"]),
        (["1.1", "1.10", "1.2"], {"objective": "classes"}, ["1.1", "1.10", "1.2"]),
        ([str(2**60), str(2**60 + 1)], {"objective": "classes"}, [str(2**60), str(2**60 + 1)]),
        (["[1, 2]", "[1]"], {"objective": "classes"}, ["[1, 2]", "[1]"]),
        ([*range(1, 12)] * 2, {}, [str(code) for code in range(1, 12)]),
        ([10, 20, 30] * 2, {}, None),
        ([10, 20, 30, "none"], {"objective": "classes"}, ["10", "20", "30", "none"]),
        ([0, 1, 2, 3, 4], {}, None),
        ([0, 0.5, 1] * 2, {}, None),
        ([0, 1] * 2, {"objective": "numbers"}, None),
    ],
)
def test_a_target_is_classes_or_numbers(cells, options, labels, encoder, table):
    examples = load_examples(table(text=sentences(len(cells)), y=cells), encoder(), target="y", **options)
    found, given = examples.preprocessing, whole(examples)["labels"]
    assert (found.objective, found.labels) == (Objective.Classes if labels else Objective.Numbers, labels or [])
    if labels:
        assert sorted(set(given)) == list(range(len(labels)))
        assert all(labels[label] == str(cell) for label, cell in zip(given, cells, strict=True) if str(cell) in labels)
    else:
        np.testing.assert_allclose(given[:, 0], (cells - np.mean(cells)) / np.std(cells), atol=1e-6)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"label": [1.5, 2.5, "3.S", 4.5]}, {}, r"line 4.*3\.S.*--loss cross-entropy"),
        ({"label": [1.5, "", 2.5, 4.5]}, {}, "line 3"),
        ({"label": ["a", "b", " ", "a"]}, {}, 'line 4: the label in "label" is empty'),
        ({"label": ["a", "", "b", ""]}, {}, "line 3: .* empty, as it is in 1 later row; fill it in"),
        ({"label": ["a", "b", "#N/A", "a"]}, {}, "line 4: .* a spreadsheet's error, #N/A"),
        ({"label": ['["a"]', '["a", "b"]'] * 2}, {}, "line 3: .* has a list, but a row can have only one label"),
        ({"label": ["a", "A", "a ", "a"]}, {}, 'only the label "a"'),
        ({"label": list("abab"), "text": ["so", "on", "", "so"]}, {}, 'line 4: "text" is empty'),
        ({"topic": list("abab")}, {}, 'target .--target.*"text", "topic"'),
        ({"other": sentences(4, 1), "score": [1, 2, 3, 4]}, {}, "name the column to predict"),
        ({"label": list("abab")}, {"text": "label"}, "can serve only once"),
        ({"label": list("abab")}, {"objective": "next_token"}, "is no decoder"),
        ({"label": list("abab")}, {"objective": "pairs", "text": "text"}, "pairs are two columns"),
        ({"text": [1, 2, 3, 4]}, {"objective": "pairs"}, "pairs are two columns"),
        ({"label": list("abab")}, {"features": "text"}, "takes texts"),
        ({"label": list("abab")}, {"max_length": 2}, "no room for text"),
        ({"text": sentences(30), "label": sentences(30, 1)}, {}, "holds no labels"),
    ],
)
def test_what_is_bad_or_unclear_is_named(columns, options, message, encoder, table):
    with pytest.raises(Error, match=message):
        load_examples(table(**{"text": sentences(4)} | columns), encoder(), **options)


def test_the_first_bad_row_is_named_whichever_thread_finds_one(encoder, table):
    texts = sentences(2000)
    texts[700::31] = [""] * len(texts[700::31])
    with pytest.raises(Error, match="line 702:"):
        load_examples(table(text=texts, label=[0, 1] * 1000), encoder())


def test_columns_follow_from_a_table_that_leaves_no_doubt(encoder, table):
    def chosen(**columns):
        found = load_examples(table(**columns), encoder()).preprocessing
        return found.objective, found.text_columns

    a, b, labels, keys = sentences(8), sentences(8, 1), ["x", "y"] * 4, [f"key-{row}" for row in range(8)]
    assert chosen(id=range(8), review=a, label=labels) == (Objective.Classes, ["review"])
    assert chosen(a=a, b=b, label=labels) == (Objective.Classes, ["a", "b"])
    assert chosen(a=a, b=b) == (Objective.Pairs, ["a", "b"])
    with pytest.raises(Error, match="name the column of texts"):
        chosen(id=keys, review=a, label=labels)


def test_a_model_keeps_its_labels_unless_it_is_trained_on_others(encoder, table):
    model = encoder(objective="classes", labels=["POS", "NEG", "NONE"], targets=[NumberColumn("mood")])

    def classes(cells, **options):
        examples = load_examples(table(text=sentences(len(cells)), mood=cells), model, **options)
        return examples.preprocessing.labels, whole(examples)["labels"].tolist()

    assert classes(["neg", "pos"]) == (["POS", "NEG", "NONE"], [1, 0])
    assert classes(["NONE"], is_for_evaluation=True) == (["POS", "NEG", "NONE"], [2])
    assert classes([2, 0], is_for_evaluation=True) == (["POS", "NEG", "NONE"], [2, 0])
    assert classes([1, 0]) == (["0", "1"], [1, 0])
    assert classes(["pos", "meh"]) == (["meh", "pos"], [1, 0])
    with pytest.raises(Error, match='line 3: the model has no label "meh"'):
        classes(["pos", "meh"], is_for_evaluation=True)


def test_respelled_and_lone_labels_are_told(encoder, table):
    cells = ["good", "bad"] * 20 + ["Good", "godo"]
    respelled, lone = load_examples(table(text=sentences(42), label=cells), encoder()).remarks
    assert respelled.startswith('The label "Good" (') and respelled.endswith('line 42) is taken as "good"')
    assert lone.startswith('The label "godo" has only one example') and "line 43" in lone


def test_only_whole_numbers_that_repeat_are_in_doubt(encoder, table):
    def remarks(cells):
        return load_examples(table(text=sentences(6), label=cells), encoder()).remarks

    assert "taken as amounts" in remarks([200, 404, 500] * 2)[0] and remarks([120, 95, 300, 81, 77, 410]) == []


def test_a_list_without_a_header_is_warned_of(encoder, table):
    (remark,) = load_examples(table(**{"so on": sentences(3)}), encoder(), has_targets=False).remarks
    assert remark.endswith('"so on". If that is a row and not a name, put a header above it')


def test_numbers_are_standardised_by_the_statistics_of_the_training_data(table):
    x = np.random.default_rng(0).normal([1e9, -3], [2, 50], (300, 2))
    path = table(name=sentences(300), a=x[:, 0].tolist(), b=x[:, 1].tolist(), same=[7] * 300, label=["x", "y"] * 150)
    examples = load_examples(path, model_taking("double[b, 3] x"))
    np.testing.assert_allclose(whole(examples)["x"], np.c_[(x - x.mean(0)) / x.std(0), [0] * 300], atol=1e-5)
    assert [len(arrays(batch)["x"]) for batch in examples.batches(128).start(shuffle=False)] == [128, 128, 44]
    with pytest.raises(Error, match="takes 2 numbers in a row, and not 3"):
        load_examples(path, model_taking("float[b, 2] x"))

    tuned = model_taking("float[b, 3] x", number_columns=examples.preprocessing.number_columns)
    expected = [[*whole(examples)["x"][0, :2], 2]]
    later = table(same=[9], b=[x[0, 1].item()], a=[x[0, 0].item()])
    np.testing.assert_allclose(whole(load_examples(later, tuned, has_targets=False))["x"], expected, atol=1e-5)
    raw = load_examples(later, model_taking("float[b, 1] x"), features="same", has_targets=False)
    assert whole(raw)["x"].tolist() == [[9]]


def test_batches_have_few_shapes_and_little_padding_and_are_shuffled_afresh(encoder, table):
    examples = load_examples(table(text=sentences(1500, most=120), label=[0, 1, 2] * 500), encoder())
    source, alone = examples.batches(16), whole(examples)
    tokens, shapes, companions = rows_of(alone), [], []
    for epoch in (1, 2):
        order, batches = examples.order(16, epoch), list(map(arrays, source.start(epoch)))
        assert len(batches) == source.count == 94 and sorted(sum(order, [])) == list(range(1500))
        for chosen, batch in zip(order, batches, strict=True):
            assert rows_of(batch)[: len(chosen)] == [tokens[example] for example in chosen]
            assert batch["labels"].tolist() == [example % 3 for example in chosen] + [-100] * (16 - len(chosen))
            assert batch["attention_mask"][:, 0].all()
        shapes.append(collections.Counter(batch["input_ids"].shape for batch in batches))
        companions.append({(a, b) for chosen in order for a in chosen for b in chosen if a < b})
        halves = [sum(batch["input_ids"].size for batch in half) for half in (batches[:47], batches[47:])]
        assert max(halves) < 1.2 * min(halves) and sum(halves) < 1.35 * alone["attention_mask"].sum()
    assert len(shapes[0] | shapes[1]) <= 10
    assert len(companions[0] & companions[1]) < 0.15 * len(companions[0])


def test_one_long_text_among_a_few_short_ones_lengthens_only_its_own_batch(encoder, table):
    texts = [*sentences(63, most=20), "so " * 250]
    examples = load_examples(table(text=texts, label=[0, 1] * 32), encoder())
    for epoch in (1, 2, 3):
        *short, long = sorted(batch["input_ids"].shape[1] for batch in examples.batches(16).start(epoch))
        assert max(short) < 40 and long >= 250
    assert {*map(frozenset, examples.order(16, 1))}.isdisjoint(map(frozenset, examples.order(16, 2)))


def test_several_long_texts_stay_in_one_batch(encoder, table):
    texts = [*sentences(120, most=20), *("so " * count for count in range(200, 208))]
    examples = load_examples(table(text=texts, label=[0, 1] * 64), encoder())
    for epoch in (1, 2, 3):
        *short, long = sorted(batch["input_ids"].shape[1] for batch in examples.batches(16).start(epoch))
        assert max(short) < 40 and long >= 207


def test_the_seed_settles_the_batches_and_the_identity_has_the_rest(encoder, table):
    path = table(text=["so on"] * 10, other=["wait"] * 10, label=[0, 1] * 5)
    examples = load_examples(path, encoder(), text="text")
    assert examples.order(4, seed=7) == [[6, 2], [0, 7, 8, 5], [4, 3, 9, 1]] != examples.order(4, seed=8)
    assert examples.order(4, seed=7, skip=1) == examples.order(4, seed=7)[1:]
    assert examples.order(4, shuffle=False) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    sources = [
        examples.batches(4),
        examples.batches(5),
        load_examples(path, encoder(), text="other").batches(4),
        load_examples(path, encoder("roberta"), text="text").batches(4),
        load_examples(path, encoder(), text="text", objective="numbers").batches(4),
        load_examples(path, encoder(objective="classes", labels=["1", "0"]), text="text").batches(4),
    ]
    assert len({str(source.identity) for source in sources}) == len(sources)
    assert load_examples(path, encoder(), text="text").batches(4).identity == sources[0].identity


def test_no_text_is_twice_in_a_batch_of_pairs(encoder, table):
    chance, answers = random.Random(0), sentences(40, 1)
    columns = {"a": sentences(200), "b": chance.choices(answers, k=200), "c": chance.choices(answers[20:], k=200)}
    columns["c"] = [c if c != b else "so" for b, c in zip(columns["b"], columns["c"], strict=True)]
    model = encoder()
    examples = load_examples(table(**columns), model, text=list(columns))
    source = examples.batches(6)
    for epoch in (1, 2):
        order = examples.order(6, epoch)
        assert len(order) == source.count < 50 and sorted(sum(order, [])) == list(range(200))
        for chosen, batch in zip(order, map(arrays, source.start(epoch)), strict=True):
            texts = [column[example] for example in chosen for column in columns.values()]
            assert len(set(texts)) == len(texts) and "labels" not in batch
            assert rows_of(batch) == [model.preprocessing.tokenizer.encode(text) for text in texts]
    assert len({*map(frozenset, examples.order(6, 1))} & {*map(frozenset, examples.order(6, 2))}) < 10


@pytest.mark.parametrize(("count", "sizes"), [(17, [8, 9]), (33, [8, 9, 16]), (32, [16, 16])])
def test_no_pair_is_left_alone_in_the_last_batch(count, sizes, encoder, table):
    texts = [f"{first} {second}" for first in WORDS for second in WORDS]
    examples = load_examples(table(a=texts[:count], b=texts[-count:]), encoder("roberta"))
    order = examples.order(16)
    assert sorted(map(len, order)) == sizes and sorted(sum(order, [])) == list(range(count))


def test_a_split_is_stratified_and_keeps_equal_texts_together(encoder, table):
    texts = sentences(130)
    texts += texts[:30]
    labels = ["common"] * 100 + ["rare"] * 29 + ["only"] + ["common"] * 30
    examples = load_examples(table(text=texts, label=labels), encoder())

    def rows(part):
        return [int(part.place(index).split()[-1]) - 2 for index in range(len(part))]

    for share, expected in {0.2: {"common": 26, "rare": 6}, 0.99: {"common": 129, "rare": 28}}.items():
        kept, held = map(rows, examples.split(share, seed=3))
        assert sorted(kept + held) == list(range(160))
        assert not {texts[row] for row in kept} & {texts[row] for row in held}
        counts = collections.Counter(labels[row] for row in held)
        assert counts.keys() == expected.keys() and all(abs(counts[name] - expected[name]) <= 1 for name in counts)
        assert {labels[row] for row in kept} == {"common", "rare", "only"}
    assert rows(examples.split(0.2, 3)[1]) == rows(examples.split(0.2, 3)[1]) != rows(examples.split(0.2, 4)[1])
    assert examples.split(0.2, 3)[0].batches().identity != examples.split(0.2, 4)[0].batches().identity
    nothing = load_examples(table(text=["so", "on"], label=["x", "y"]), encoder()).split(0.5)[1]
    assert (len(nothing), list(nothing.batches())) == (0, [])


def test_texts_to_answer_may_be_empty_and_have_no_labels(encoder):
    model = encoder("roberta", lowers_case=True)
    batch = whole(cotan.examples_of_texts(["", "The LIGHTS"], model))
    assert rows_of(batch) == [model.preprocessing.tokenizer.encode(text) for text in ("", "the lights")]
    assert "labels" not in batch


def test_a_folder_of_pictures_is_classes_and_is_augmented_under_the_seed(tmp_path):
    files = [tmp_path / name for name in ["owl/a.png", "owl/b.png", "hen/a.png", "hen/b.png", "cover.png"]]
    for seed, file in enumerate(files):
        file.parent.mkdir(exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (20, 24, 3), np.uint8)).save(file)
    settings = cotan.PictureSettings(8, 8)
    model = model_taking("float[b, 3, 8, 8] x", pictures=settings)
    examples = load_examples(tmp_path, model)
    assert (examples.preprocessing.labels, whole(examples)["labels"].tolist()) == (["hen", "owl"], [0, 0, 1, 1])
    assert examples.remarks == [f"Passed over 1 picture in {tmp_path} itself, and so in no class"]
    expected = [np.asarray(cotan.prepare_picture(cotan.load_picture(examples.place(i)), settings)) for i in range(4)]
    np.testing.assert_array_equal(whole(examples)["x"], expected)
    np.testing.assert_array_equal(whole(cotan.examples_of_pictures([files[2]], model))["x"], expected[:1])
    assert len(load_examples(tmp_path, model, has_targets=False)) == 5

    def augmented(epoch, **start):
        return [arrays(batch)["x"].tolist() for batch in examples.batches(2, augments=True).start(epoch, **start)]

    assert augmented(1)[1:] == augmented(1, skip=1)
    assert augmented(1, shuffle=False) != augmented(2, shuffle=False)
    with pytest.raises(Error, match=r"takes \[b,3,9,9\], but its settings make each picture \[3,8,8\]"):
        load_examples(tmp_path, model_taking("float[b, 3, 9, 9] x", pictures=settings))
