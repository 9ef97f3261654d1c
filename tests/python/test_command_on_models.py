"""The verbs that take a MODEL take a folder and a GGUF file as they take an ONNX file."""

import json

import numpy as np
import pytest
from tiny_encoders import ENCODERS
from tiny_models import LLAMA, VOCABULARY, plain_tokens, write_folder

CPU = ["--device", "cpu", "--threads", 1]
NORM = "model.norm.weight"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("tokens.npz", **plain_tokens("command"))
    return write_folder(LLAMA, tmp_path / "llama", tokenizer=True)


@pytest.fixture(params=["llama", "llama.gguf"])
def model(request, cotan):
    if request.param != "llama":
        cotan("convert", "llama", request.param, "--quantize", "q8_0")
    return request.param


def test_inspect_shows_the_inputs_outputs_and_parameters(cotan, model):
    report = json.loads(cotan("inspect", model, "--shape", "input_ids=2x5", "--json", *CPU).stdout)
    assert report["outputs"] == [{"name": "logits", "dtype": "f32", "shape": [2, 5, VOCABULARY]}]
    assert report["parameter_count"] == sum(tensor.size for tensor in LLAMA.tensors().values())
    assert report["supported"] and NORM in cotan("inspect", model).stdout


def test_run_grad_check_and_bench(cotan, model):
    for name, output in (("llama", "expected.npz"), (model, "got.npz")):
        cotan("grad", name, "--input", "tokens.npz", "--wrt", NORM, "--output", output, *CPU)
    cotan("run", model, "--input", "tokens.npz", "--output", "run.npz", *CPU)
    expected, got = np.load("expected.npz"), np.load("got.npz")
    assert len(expected) == 2
    for values, name in [*((got[name], name) for name in expected), (np.load("run.npz")["logits"], "logits")]:
        assert np.linalg.norm(values - expected[name]) <= 0.05 * np.linalg.norm(expected[name])
    assert "ok" in cotan("check", model, "--shape", "input_ids=1x4", *CPU).stdout
    assert json.loads(cotan("bench", model, "--seconds", 0.01, "--json", *CPU).stdout)["median_ms"] > 0


def test_train_tunes_a_decoder_and_saves_it_as_onnx(cotan, model):
    flags = ["--data", "tokens.npz", "--target", "input_ids", "--loss", "next-token", "--lora", 4, "--lr", 0.02]
    cotan("train", model, *flags, "--epochs", 40, "--output", "tuned.onnx", *CPU)
    tokens = plain_tokens("command")
    np.savez(
        "fed.npz", **tokens, attention_mask=np.ones((2, 12), np.int64), position_ids=np.tile(np.arange(12), (2, 1))
    )
    cotan("run", "tuned.onnx", "--input", "fed.npz", "--output", "tuned.npz", *CPU)
    assert np.mean(np.load("tuned.npz")["logits"].argmax(-1)[:, :-1] == tokens["input_ids"][:, 1:]) > 0.9


def test_no_output_replaces_a_file_of_the_models_folder(cotan, folder):
    before = (folder / "model.safetensors").read_bytes()
    train = ["train", "llama", "--data", "tokens.npz", "--target", "input_ids", "--loss", "next-token", *CPU]
    assert "would overwrite" in cotan(*train, "--output", "llama/model.safetensors", status=2).stderr
    assert "would overwrite" in cotan("bench", "llama", "--profile", "llama/config.json", status=2).stderr
    assert (folder / "model.safetensors").read_bytes() == before
    for _ in range(2):
        cotan(*train, "--output", "llama/tuned.safetensors")


def test_an_unknown_setting_is_refused_until_it_is_named(cotan, tmp_path):
    write_folder(ENCODERS["vit"].with_config(sparkle=3), tmp_path / "vit")
    error = cotan("inspect", "vit", status=1).stderr
    assert "sparkle" in error and "--ignore-setting" in error
    assert "pixel_values" in cotan("inspect", "vit", "--ignore-setting", "sparkle").stdout
