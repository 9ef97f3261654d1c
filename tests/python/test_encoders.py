"""Folders of encoders compute what Transformers does, pool as sentence-transformers does, train and save."""

import cotan
import numpy as np
import onnxruntime
import pytest
from tiny_encoders import ENCODERS, WIDTH, pictures
from tiny_models import BATCH, LENGTH, seeded, write_folder, write_safetensors
from transformers_digest import assert_as_recorded, run_in_cotan

BERT = ENCODERS["bert"]
FEEDS = BERT.feeds("bert")
MASK = FEEDS["attention_mask"][..., None]


@pytest.mark.parametrize("name", ENCODERS)
def test_outputs_and_gradients_are_those_of_transformers(name, tmp_path):
    assert_as_recorded(name, run_in_cotan(name, write_folder(ENCODERS[name], tmp_path)))


def outputs_of(model, feeds):
    names = list(model.graph(feeds).outputs())
    return dict(zip(names, map(np.asarray, model.run_on("cpu", feeds)), strict=True))


def with_modules(folder, pooling, *kinds, files=None):
    paths = ["", *(f"{index + 1}_{kind}" for index, kind in enumerate(["Pooling", *kinds]))]
    modules = [{"path": path, "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}"} for path in paths]
    files = {"modules.json": modules, "1_Pooling/config.json": {"word_embedding_dimension": WIDTH} | pooling} | (
        files or {}
    )
    return write_folder(BERT.but(files=files), folder)


PLACES = MASK * np.arange(1, LENGTH + 1)[:, None]
POOLS = {
    "cls_token": lambda x: x[:, 0],
    "max_tokens": lambda x: np.where(MASK, x, -np.inf).max(1),
    "mean_tokens": lambda x: (x * MASK).sum(1) / MASK.sum(1),
    "mean_sqrt_len_tokens": lambda x: (x * MASK).sum(1) / np.sqrt(MASK.sum(1)),
    "weightedmean_tokens": lambda x: (x * PLACES).sum(1) / PLACES.sum(1),
    "lasttoken": lambda x: x[range(BATCH), PLACES.argmax(1)[:, 0]],
}


@pytest.mark.parametrize("modes", [*([mode] for mode in POOLS), list(POOLS)])
def test_sentences_are_pooled_as_their_folder_says(tmp_path, modes):
    folder = with_modules(tmp_path, {f"pooling_mode_{mode}": mode in modes for mode in POOLS})
    outputs = outputs_of(cotan.load_model(folder), FEEDS)
    assert list(outputs) == ["sentence_embedding", "last_hidden_state"]
    expected = np.concatenate([POOLS[mode](outputs["last_hidden_state"]) for mode in modes], 1)
    np.testing.assert_allclose(outputs["sentence_embedding"], expected, atol=1e-5)


def test_a_dense_module_and_normalizing_follow_the_pooling(tmp_path):
    dense = {"in_features": WIDTH, "out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
    folder = with_modules(tmp_path, {"pooling_mode": "max"}, "Dense", "Normalize", files={"2_Dense/config.json": dense})
    weight, bias = (seeded("dense").standard_normal(shape).astype(np.float32) / 9 for shape in [(5, WIDTH), 5])
    write_safetensors(folder / "2_Dense/model.safetensors", {"linear.weight": weight, "linear.bias": bias})
    model = cotan.load_model(folder)
    outputs = outputs_of(model, FEEDS)
    expected = np.tanh(POOLS["max_tokens"](outputs["last_hidden_state"]) @ weight.T + bias)
    np.testing.assert_allclose(
        outputs["sentence_embedding"], expected / np.linalg.norm(expected, axis=1)[:, None], atol=1e-5
    )
    assert "2_Dense.linear.weight" in model.graph(FEEDS).params()


def test_modules_that_cotan_lacks_are_refused_by_name(tmp_path):
    for pooling, kinds, message in [
        ({}, ["LayerNorm"], "LayerNorm"),
        ({"pooling_mode": "median"}, [], "median"),
        ({"temper": 2}, [], "temper"),
    ]:
        with pytest.raises(cotan.Error, match=message):
            cotan.load_model(with_modules(tmp_path, pooling, *kinds))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"architectures": ["BertForMultipleChoice"]}, "BertForMultipleChoice"),
        ("bert", {"architectures": ["JinaBertModel"]}, "JinaBertModel"),
        ("bert", {"num_attention_heads": 5}, "does not divide"),
        ("bert", {"hidden_size": "wide"}, "hidden_size"),
        ("distilbert", {"n_layers": "some"}, "n_layers"),
        ("bert", {"num_hidden_layers": 1}, "no place for the tensor"),
        ("bert", {"num_hidden_layers": 2**30}, "layer.2"),
        ("bert-tokens", {"id2label": {"0": "one"}}, "classifier.weight"),
        ("roberta", {"pad_token_id": None}, "pad_token_id"),
        ("vit", {"architectures": ["ViTForMaskedLM"]}, "ForImageClassification"),
        ("vit", {"image_size": 16}, "position_embeddings"),
        ("dinov2", {"num_register_tokens": 4}, "num_register_tokens"),
    ],
)
def test_a_configuration_that_cannot_be_honoured_is_refused_at_load(tmp_path, name, settings, message):
    case = ENCODERS[name]
    with pytest.raises(cotan.Error, match=message):
        cotan.load_model(write_folder(case.but(files={"config.json": case.config | settings}), tmp_path))


def test_an_encoder_says_that_it_cannot_generate(tmp_path):
    with pytest.raises(cotan.Error, match="encoder"):
        cotan.load_language_model(write_folder(BERT, tmp_path))


def test_a_text_past_the_table_of_positions_is_an_error_with_both_sizes(tmp_path):
    model = cotan.load_model(write_folder(ENCODERS["roberta"], tmp_path))
    with pytest.raises(cotan.Error, match=f"{LENGTH + 1} positions.* only {LENGTH}"):
        model.run_on("cpu", {"input_ids": np.full((1, LENGTH + 1), 5)})


def test_inputs_that_are_left_out_mean_no_padding_and_one_text(tmp_path):
    model, tokens = cotan.load_model(write_folder(BERT, tmp_path)), FEEDS["input_ids"]
    spelled = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    np.testing.assert_allclose(
        *(model.run_on("cpu", feeds)[0] for feeds in ({"input_ids": tokens}, spelled)), atol=1e-6
    )


@pytest.mark.parametrize("name", ["bert-texts", "roberta-masked", "distilbert", "vit", "dinov2-resized"])
def test_a_saved_encoder_runs_in_onnx_runtime_at_other_sizes(tmp_path, name):
    model, feeds = cotan.load_model(write_folder(ENCODERS[name], tmp_path)), ENCODERS[name].feeds(name)
    session = onnxruntime.InferenceSession(cotan.to_onnx(model))
    smaller = {key: value[:1, 3:] if value.ndim == 2 else value[:1] for key, value in feeds.items()}
    for each in (feeds, pictures(3, 32, 9)(name) if "dinov2" in name else smaller):
        np.testing.assert_allclose(session.run(None, each)[0], model.run_on("cpu", each)[0], atol=1e-4)


@pytest.mark.parametrize("name", ["bert", "roberta-masked", "distilbert", "dinov2", "sentences"])
def test_an_encoder_learns_with_a_new_head(tmp_path, name):
    folder = with_modules(tmp_path, {}, "Normalize") if name == "sentences" else write_folder(ENCODERS[name], tmp_path)
    feeds = ENCODERS.get(name, BERT).feeds(name) | {"labels": np.arange(BATCH)}
    model = cotan.with_new_head(
        cotan.load_model(folder), BATCH, pooling=None if name in ("distilbert", "sentences") else "mean"
    )
    trainer = cotan.Trainer(model, cotan.cross_entropy_loss("labels"), cotan.AdamW(lr=1e-2), device="cpu", threads=1)
    for _ in range(60):
        trainer.step(feeds)
    assert trainer.evaluate(feeds).loss < 0.3


@pytest.mark.parametrize(
    ("name", "key"),
    [("bert-tokens", key) for key in ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout")]
    + [("dinov2-gated", "drop_path_rate")],
)
def test_each_dropout_of_the_configuration_acts_in_training_alone(tmp_path, name, key):
    def losses(rate):
        case = ENCODERS[name].with_config(**{"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, key: rate})
        feeds = case.feeds(name) | {"labels": np.zeros((BATCH, LENGTH) if "tokens" in name else BATCH, np.int64)}
        model = cotan.load_model(write_folder(case, tmp_path))
        trainer = cotan.Trainer(model, cotan.cross_entropy_loss("labels"), cotan.SGD(lr=1e-9), device="cpu", threads=1)
        return trainer.evaluate(feeds).loss, trainer.step(feeds).loss()

    (evaluated, trained), (evaluated_with, trained_with) = losses(0), losses(0.5)
    assert evaluated == pytest.approx(trained, 1e-5) == evaluated_with
    assert trained_with != pytest.approx(trained, 1e-3)
