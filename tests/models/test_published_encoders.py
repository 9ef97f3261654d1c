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

    for key, value in zip(ours.graph(feeds).outputs(), ours.run_on("cpu", feeds), strict=True):
        np.testing.assert_allclose(value, expected[key], atol=2e-4 * np.abs(expected[key]).max(), err_msg=key)
