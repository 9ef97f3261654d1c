"""Real models are fine-tuned: held-out loss falls, and ONNX Runtime gets that loss from the saved file."""

import itertools
import json
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
import zoo

ANIMALS = ["cat", "dog", "horse", "owl", "fox", "goat", "whale", "frog"]
CITIES = ["Paris", "Lima", "Oslo", "Cairo", "Delhi", "Rome", "Seoul", "Quito"]
DEEDS = ["slept all day", "was hungry", "came back at last", "left", "made a noise", "hid", "was seen", "grew old"]
STORIES = list(itertools.product(range(8), DEEDS))  # each animal belongs to a city, which no model can know
SHUFFLED = [STORIES[i] for i in np.random.default_rng(0).permutation(len(STORIES))]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tokenize(repository, texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, **options)
    return dict(tokenizer(texts, padding=True, return_tensors="np"))


def split(data):
    """Saves three quarters for training and the rest as held out, and gives the rest."""
    cut = len(next(iter(data.values()))) * 3 // 4
    np.savez("train.npz", **{name: value[:cut] for name, value in data.items()})
    np.savez("held_out.npz", **{name: value[cut:] for name, value in data.items()})
    return {name: value[cut:] for name, value in data.items()}


def tune(cotan, model, flags):
    """Gives the held-out loss at the end, after checking that it fell."""
    words = f"--data train.npz --eval held_out.npz --output tuned.onnx --json {flags}".split()
    result = json.loads(cotan("train", model, *words).stdout)
    assert result["epochs"][-1]["eval_loss"] < 0.7 * result["before"]["eval_loss"]
    return result["epochs"][-1]["eval_loss"]


def run_tuned(data):
    onnx.checker.check_model("tuned.onnx")
    session = onnxruntime.InferenceSession("tuned.onnx")
    return session.run(None, {entry.name: data[entry.name] for entry in session.get_inputs()})[0]


def cross_entropy(logits, labels):
    return pytest.approx(torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels)).item(), abs=1e-3)


MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_minilm_with_a_head(cotan):
    data = tokenize(MINILM, [f"The {ANIMALS[i]} {deed}." for i, deed in SHUFFLED])
    held_out = split(data | {"label": np.array([i % 3 for i, _ in SHUFFLED])})
    loss = tune(
        cotan, zoo.onnx_file("minilm"), "--target label --new-head 3 --pool mean --batch 7 --epochs 3 --lr 2e-4"
    )
    longer = {name: np.pad(value, ((0, 0), (0, 3))) for name, value in held_out.items() if name != "label"}
    assert loss == cross_entropy(run_tuned(longer), held_out["label"])


def test_minilm_with_a_contrastive_loss(command):
    stories = [(i, deed) for deed in DEEDS for i in range(8)]
    sides = {
        "a": tokenize(MINILM, [f"The {ANIMALS[i]} {deed}." for i, deed in stories]),
        "b": tokenize(MINILM, [f"News from {CITIES[i]}" for i, _ in stories]),
    }
    split({f"{side}.{name}": value for side, data in sides.items() for name, value in data.items()})
    program = command.with_name("contrastive")
    output = subprocess.check_output([program, zoo.onnx_file("minilm"), "train.npz", "held_out.npz", "tuned.onnx"])
    before, after = map(float, output.split())
    assert after < 0.7 * before

    pooled = [(run_tuned(data) * data["attention_mask"][..., None]).sum(1)[48:] for data in sides.values()]
    a, b = (rows.reshape(2, 8, -1) / np.linalg.norm(rows, axis=1).reshape(2, 8, 1) for rows in pooled)
    assert after == cross_entropy(20 * (a @ b.transpose(0, 2, 1)).reshape(16, 8), np.arange(16) % 8)


@pytest.mark.parametrize("precision", ["f32", "mixed-bf16"])
def test_distilgpt2_with_lora(cotan, precision):
    texts = [f"The {ANIMALS[i]} of {CITIES[i]} {deed}." for i, deed in SHUFFLED[:32]]
    held_out = split(tokenize("distilbert/distilgpt2", texts, pad_token="<|endoftext|>", padding_side="left"))
    flags = f"--loss next-token --lora 8 --batch 6 --epochs 3 --lr 3e-3 --precision {precision}"
    loss = tune(cotan, zoo.onnx_file("distilgpt2"), flags)
    counted = held_out["attention_mask"][:, :-1] == 1
    expected = cross_entropy(run_tuned(held_out)[:, :-1][counted], held_out["input_ids"][:, 1:][counted])
    assert loss == (expected if precision == "f32" else pytest.approx(expected.expected, abs=0.1))


def test_resnet18_with_a_head(cotan):
    """The classes are stripes that run across, down and diagonally."""
    random = np.random.default_rng(0)
    labels = np.arange(32) % 3
    rows, columns = np.mgrid[:224, :224]
    stripes = np.stack([rows, columns, rows + columns])[labels, None] * random.uniform(0.1, 0.4, (32, 1, 1, 1))
    images = np.sin(stripes) + random.normal(0, 0.3, (32, 3, 224, 224))
    held_out = split({"pixel_values": images.astype(np.float32), "label": labels})
    loss = tune(cotan, zoo.onnx_file("resnet18"), "--target label --new-head 3 --batch 6 --epochs 3 --lr 1e-4")
    assert loss == cross_entropy(run_tuned(held_out), held_out["label"])
