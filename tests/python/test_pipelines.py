"""Models with their preprocessing: what is found beside them, the heads that they get, and what is saved."""

import json

import cotan
import numpy as np
import onnx
import pytest
import tiny_tokenizers
from onnx_decoders import Spelling, Writer
from onnx_models import make_model, normal, run_in_onnx_runtime
from safetensors.numpy import load_file
from tiny_encoders import ENCODERS
from tiny_models import LENGTH, write_folder

LABELS = ["late", 'said "no"', "größe", "=1+1"]
CLASSES = {"objective": "classes", "labels": LABELS, "targets": [cotan.NumberColumn("topic")]}
PRICES = [cotan.NumberColumn("price", 3e5, 1e5), cotan.NumberColumn("age", -40, 0.5)]
SENTENCES = {
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    "sentence_bert_config.json": {"max_seq_length": 7, "do_lower_case": True},
}
PICTURES = {"preprocessor_config.json": {"image_processor_type": "ViTImageProcessor", "size": 12, "image_mean": 0.25}}


def suited(pipeline, **settings):
    own = pipeline.preprocessing
    kept = {name: getattr(own, name) for name in ("tokenizer", "max_length", "lowers_case", "pictures")}
    return pipeline.suited_to(cotan.Preprocessing(**kept, **settings))


def output_of(pipeline, feeds):
    return np.asarray(pipeline.func().run_on("cpu", feeds)[0])


def opened(folder, name, **files):
    case = ENCODERS[name].but(files=files)
    return cotan.load_pipeline(write_folder(case, folder / "base", tokenizer=True)), case.feeds(name)


@pytest.mark.parametrize("output", ["tuned.onnx", "tuned"])
@pytest.mark.parametrize("name", ["bert", "bert-masked", "roberta", "distilbert", "distilbert-tokens", "vit", "dinov2"])
def test_a_new_classifier_is_saved_with_its_labels(tmp_path, name, output):
    base, feeds = opened(tmp_path, name, **(PICTURES if name in ("vit", "dinov2") else {}))
    model = suited(base, **CLASSES)
    expected = output_of(model, feeds)
    assert expected.shape[1] == len(LABELS)
    assert model.new_params()[-1].startswith("classifier.")

    (tmp_path / "elsewhere").mkdir()
    cotan.save_pipeline(model, tmp_path / "elsewhere" / output)
    saved = cotan.load_pipeline(tmp_path / "elsewhere" / output)
    assert (saved.preprocessing.labels, saved.preprocessing.targets) == (LABELS, CLASSES["targets"])
    assert saved.preprocessing.pictures == base.preprocessing.pictures
    assert saved.preprocessing.max_length == base.preprocessing.max_length
    np.testing.assert_allclose(output_of(saved, feeds), expected, atol=1e-5)
    assert suited(saved, **CLASSES).new_params() == []
    if output.endswith(".onnx"):
        file = onnx.load(tmp_path / "elsewhere" / output)
        feeds = {each.name: feeds.get(each.name, 0 * next(iter(feeds.values()))) for each in file.graph.input}
        np.testing.assert_allclose(run_in_onnx_runtime(file, feeds)["logits"], expected, atol=1e-5)


def test_a_classifier_keeps_the_pooler_that_sentence_transformers_never_reads(tmp_path):
    base, _ = opened(tmp_path, "bert", **SENTENCES)
    assert (base.preprocessing.max_length, base.preprocessing.lowers_case) == (7, True)
    model = suited(base, **CLASSES)
    assert model.new_params() == ["classifier.weight", "classifier.bias"]
    cotan.save_pipeline(model, tmp_path / "tuned")
    saved = load_file(tmp_path / "tuned/model.safetensors")
    np.testing.assert_array_equal(saved["bert.pooler.dense.weight"], ENCODERS["bert"].tensors()["pooler.dense.weight"])
    config = json.loads((tmp_path / "tuned/config.json").read_text())
    assert (config["architectures"], config["id2label"]["2"]) == (["BertForSequenceClassification"], "größe")
    assert not (tmp_path / "tuned/modules.json").exists()


def test_a_published_classifier_has_its_labels_and_its_length(tmp_path):
    preprocessing = opened(tmp_path, "xlm-roberta")[0].preprocessing
    assert preprocessing.labels == ["class 0", "class 1", "class 2"]
    assert preprocessing.max_length == LENGTH  # RoBERTa's positions begin past its padding's


def test_labels_that_another_tool_saved_over_a_folder_win(tmp_path):
    cotan.save_pipeline(suited(opened(tmp_path, "bert")[0], **CLASSES), tmp_path / "tuned")
    path = tmp_path / "tuned/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"id2label": dict(enumerate("abcd"))}))
    assert cotan.load_pipeline(tmp_path / "tuned").preprocessing.labels == list("abcd")


@pytest.mark.parametrize("output", ["tuned.onnx", "tuned"])
def test_saved_numbers_are_in_their_own_units(tmp_path, output):
    base, feeds = opened(tmp_path, "bert")
    model = suited(base, objective="numbers", targets=PRICES)
    standardised = output_of(model, feeds)
    for _ in range(2):  # and saving what was loaded converts nothing twice
        cotan.save_pipeline(model, tmp_path / output)
        plain = np.asarray(cotan.load_model(tmp_path / output).run_on("cpu", feeds)[0])
        np.testing.assert_allclose(plain, standardised * [1e5, 0.5] + [3e5, -40], rtol=1e-5)
        model = cotan.load_pipeline(tmp_path / output)
        np.testing.assert_allclose(output_of(model, feeds), standardised, atol=1e-4)
        output = "again-" + output


def test_a_model_of_numbers_is_saved_to_take_them_as_they_are(tmp_path):
    onnx.save(make_model("y = MatMul(x, w)", "float[n, 2] x", stored={"w": normal(2, 4)}), tmp_path / "base.onnx")
    model = cotan.load_pipeline(tmp_path / "base.onnx").suited_to(cotan.Preprocessing(number_columns=PRICES, **CLASSES))
    assert model.new_params() == []
    cotan.save_pipeline(model, tmp_path / "tuned.onnx")
    rows = np.float32([[4e5, -41], [3e5, -40], [1e5, -39.5]])
    scores = run_in_onnx_runtime(onnx.load(tmp_path / "tuned.onnx"), {"x": rows})["y"]
    np.testing.assert_allclose(scores, np.float32([[1, -2], [0, 0], [-2, 1]]) @ normal(2, 4), atol=1e-5)
    columns = cotan.load_pipeline(tmp_path / "tuned.onnx").preprocessing.number_columns
    assert columns == [cotan.NumberColumn("price"), cotan.NumberColumn("age")]


@pytest.mark.parametrize("output", ["tuned.onnx", "tuned"])
def test_pairs_pool_the_real_tokens(tmp_path, output):
    base, feeds = opened(tmp_path, "roberta")
    mask = feeds["attention_mask"][..., None]
    expected = (output_of(base, feeds) * mask).sum(1) / mask.sum(1)
    cotan.save_pipeline(suited(base, objective="pairs", text_columns=["a", "b"]), tmp_path / output)
    saved = cotan.load_pipeline(tmp_path / output)
    assert saved.preprocessing.objective == cotan.Objective.Pairs
    np.testing.assert_allclose(output_of(saved, feeds), expected, atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm_roberta"])
def test_one_file_carries_any_tokenizer(tmp_path, family):
    tokenizer = cotan.load_tokenizer(tiny_tokenizers.write_folder(tmp_path / "t", tiny_tokenizers.FAMILIES[family]()))
    func = cotan.Func("count", lambda g: cotan.cast(g.input("input_ids", ["batch", "length"], "i64"), "f32"))
    cotan.save_pipeline(cotan.Pipeline(func, cotan.Preprocessing(tokenizer=tokenizer)), tmp_path / "one.onnx")
    text = tiny_tokenizers.text_in_many_scripts(500)
    assert cotan.load_pipeline(tmp_path / "one.onnx").preprocessing.tokenizer.encode(text) == tokenizer.encode(text)


def test_an_onnx_classifier_gets_another_head_and_loses_its_labels(tmp_path):
    base, feeds = opened(tmp_path, "bert")
    cotan.save_pipeline(suited(base, **CLASSES), tmp_path / "first.onnx")
    first = cotan.load_pipeline(tmp_path / "first.onnx")
    cotan.save_pipeline(suited(first, objective="classes", labels=["no", "yes"]), tmp_path / "second.onnx")
    second = cotan.load_pipeline(tmp_path / "second.onnx")
    assert (second.preprocessing.labels, output_of(second, feeds).shape[1]) == (["no", "yes"], 2)
    cotan.save_onnx(cotan.with_new_head(first.func(), 4), tmp_path / "by-hand.onnx")
    assert cotan.load_pipeline(tmp_path / "by-hand.onnx").preprocessing.labels == []


def test_decoders_are_told_from_other_models(tmp_path):
    assert cotan.load_pipeline(write_folder("llama", tmp_path / "llama", tokenizer=True)).is_decoder()
    for name, spelling in {"past": Spelling(), "bare": Spelling(has_past=False)}.items():
        onnx.save(Writer(spelling).model(), tmp_path / f"{name}.onnx")
        assert cotan.load_pipeline(tmp_path / f"{name}.onnx").is_decoder()
    masked, _ = opened(tmp_path, "roberta-masked")
    cotan.save_pipeline(masked, tmp_path / "masked.onnx")
    assert not masked.is_decoder()
    assert not cotan.load_pipeline(tmp_path / "masked.onnx").is_decoder()


def test_a_decoder_can_be_a_classifier(tmp_path):
    model = suited(cotan.load_pipeline(write_folder("llama", tmp_path / "llama", tokenizer=True)), **CLASSES)
    feeds = {"input_ids": np.array([[5, 6, 7, 0]]), "attention_mask": np.array([[1, 1, 1, 0]])}
    with pytest.raises(cotan.Error, match=r"cannot be saved as a folder; name an \.onnx file"):
        cotan.check_saving(model, tmp_path / "tuned")
    cotan.save_pipeline(model, tmp_path / "tuned.onnx")
    saved = cotan.load_pipeline(tmp_path / "tuned.onnx")
    assert not saved.is_decoder()
    np.testing.assert_allclose(output_of(saved, feeds), output_of(model, {"input_ids": [[5, 6, 7]]}), atol=1e-5)


@pytest.mark.parametrize(
    ("folder", "name"), [("birds", "birds"), ("models--owner--small-v2/snapshots/1110a243", "small-v2")]
)
def test_a_folder_gives_a_model_its_name(tmp_path, folder, name):
    for case in ("llama", ENCODERS["bert"]):
        path = write_folder(case, tmp_path / str(case == "llama") / folder)
        assert cotan.load_model(f"{path}/").name == name


def test_a_description_from_a_newer_cotan_is_refused(tmp_path):
    with pytest.raises(cotan.Error, match=r"cotan_inputs\.json.*a newer cotan wrote it"):
        opened(tmp_path, "bert", **{"cotan_inputs.json": {"version": 2}})
