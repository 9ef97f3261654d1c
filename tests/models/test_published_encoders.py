"""Published encoders, opened by their names on the hub, against Transformers."""

import cotan
import numpy as np
import pytest
import torch
import transformers

TEXTS = ["The parcel never came.", "Why is the sea salty? Rivers bring it salt, and only the water leaves."]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "google-bert/bert-base-uncased",
        "dslim/bert-base-NER",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "distilbert/distilbert-base-cased-distilled-squad",
        "google/vit-base-patch16-224",
        "facebook/dinov2-small",
    ],
)
def test_every_output_is_that_of_transformers(name):
    config = transformers.AutoConfig.from_pretrained(name)
    theirs = getattr(transformers, config.architectures[0]).from_pretrained(name)
    if theirs.main_input_name == "pixel_values":
        feeds = {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    else:
        feeds = dict(transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="np"))
    ours = cotan.load_model(f"hf:{name}")
    feeds = {spec.name: feeds[spec.name] for spec in ours.inputs() if spec.name in feeds}
    with torch.no_grad():
        outputs = theirs(**{key: torch.from_numpy(value) for key, value in feeds.items()})
    expected = {key: value.numpy() for key, value in outputs.items()}
    if name.startswith("sentence-transformers/"):
        total = (expected["last_hidden_state"] * feeds["attention_mask"][..., None]).sum(1)
        expected["sentence_embedding"] = total / np.linalg.norm(total, axis=1, keepdims=True)

    for key, value in zip(ours.outputs(), ours.run_on("cpu", feeds), strict=True):
        np.testing.assert_allclose(value, expected[key], atol=2e-4 * np.abs(expected[key]).max(), err_msg=key)


@pytest.mark.parametrize("objective", ["classes", "numbers"])
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased", "facebook/dinov2-small"]
)
def test_transformers_loads_a_folder_with_a_new_head_whole(tmp_path, name, objective):
    base = cotan.load_pipeline(f"hf:{name}")
    head = {"labels": ["b", "a", "c"]} if objective == "classes" else {"targets": [cotan.NumberColumn("stars", 3, 2)]}
    model = base.suited_to(cotan.Preprocessing(pictures=base.preprocessing.pictures, objective=objective, **head))
    cotan.save_pipeline(model, tmp_path / "tuned")

    if base.preprocessing.pictures:
        kind = transformers.AutoModelForImageClassification
        picture = np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
        feeds = transformers.AutoImageProcessor.from_pretrained(tmp_path / "tuned")(picture, return_tensors="pt")
    else:
        kind = transformers.AutoModelForSequenceClassification
        feeds = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")(TEXTS, padding=True, return_tensors="pt")
    feeds = {spec.name: feeds[spec.name] for spec in model.func().inputs()}
    theirs, report = kind.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not report["missing_keys"]
    assert list(theirs.config.id2label.values()) == head.get("labels", ["stars"])
    ours = np.asarray(model.func().run_on("cpu", feeds)["logits"])
    with torch.no_grad():
        np.testing.assert_allclose(theirs(**feeds).logits, ours if objective == "classes" else 2 * ours + 3, atol=1e-3)
