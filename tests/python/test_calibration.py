"""Pictures, tables and conversations calibrate int8, and the small model still answers."""

import json
from pathlib import Path

import cotan as package
import numpy as np
import onnx
import pytest
from onnx_models import run_in_onnx_runtime
from picture_files import encoded, noise
from test_picture_folders import MODEL, write
from tiny_jobs import write_chats, write_decoder, write_picture_encoder, write_reviews, write_table, write_text_encoder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain(level):
    return encoded(np.full((4, 4, 3), level, np.uint8), "PNG")


@pytest.mark.parametrize("path", ["photos", "photos/"])
def test_calibration_draws_on_every_class(path):
    write({f"{level}/{i}.png": plain(level) for level, count in enumerate([200, 1, 70]) for i in range(count)})
    levels = np.asarray(package.load_calibration_data(path, MODEL)["pixel_values"])[:, 0, 0, 0]
    assert np.bincount(levels.astype(int)).tolist() == [64, 1, 63]


def test_from_pictures_to_a_small_classifier(cotan):
    model = write_picture_encoder(Path("dinov2"))
    settings = package.PictureSettings.parse((model / "preprocessor_config.json").read_text())
    colours = {"blue": (0, 0, 150), "green": (0, 150, 0), "red": (150, 0, 0)}
    for name, colour in colours.items():
        write(
            {f"{name}/{i}.jpg": encoded(noise(20 + i, 30, seed=i) // 3 + np.uint8(colour), "JPEG") for i in range(12)}
        )

    cotan("train", model, "--data", "photos/", "--output", "birds.onnx")
    report = cotan("convert", "birds.onnx", "birds-int8.onnx", "--quantize", "int8", "--data", "photos/", "--json")
    assert json.loads(report.stdout)["calibrated_rows"] == 36
    package.quantize_onnx("birds.onnx", "from-python.onnx", "int8", data="photos")
    assert Path("from-python.onnx").read_bytes() == Path("birds-int8.onnx").read_bytes()

    files = [f"photos/{name}/0.jpg" for name in colours]
    pixels = np.stack([package.prepare_picture(package.load_picture(file), settings) for file in files])
    for name in ("birds.onnx", "birds-int8.onnx"):
        assert json.loads(cotan("eval", name, "--data", "photos", "--json").stdout)["accuracy"] == 1
        predictions = json.loads(cotan("predict", name, *files, "--json").stdout)["predictions"]
        assert [each["label"] for each in predictions] == list(colours)
        (logits,) = run_in_onnx_runtime(onnx.load(name), {"pixel_values": pixels}).values()
        theirs = np.exp(logits.diagonal()) / np.exp(logits).sum(1)
        np.testing.assert_allclose([each["probability"] for each in predictions], theirs, atol=0.01)


def test_a_table_calibrates_with_or_without_its_targets(cotan):
    write_reviews(Path("reviews.csv"), count=30)
    columns = ["--text", "review", "--target", "topic"]
    cotan("train", write_text_encoder(Path("bert")), "--data", "reviews.csv", *columns, "--output", "topics.onnx")
    write_table(Path("new.csv"), ["review", "topic"], 200 * [["parcel", "common"]] + [["parcel " * 5, "rare"]])
    mask = package.load_calibration_data("new.csv", package.load_pipeline("topics.onnx"))["attention_mask"]
    assert sorted(np.asarray(mask).sum(1)) == 127 * [3] + [7]

    write_table(Path("bare.csv"), ["id", "body"], enumerate(["parcel", "parcel parcel"]))
    for model, data in [("topics.onnx", ["reviews.csv"]), ("bert", ["bare.csv", "--text", "body"])]:
        done = cotan("convert", model, f"{model}-int8.onnx", "--quantize", "int8", "--data", *data, "--json")
        assert json.loads(done.stdout)["method"] == "static"
    before, after = (
        json.loads(cotan("eval", name, "--data", "reviews.csv", "--json").stdout)["loss"]
        for name in ("topics.onnx", "topics.onnx-int8.onnx")
    )
    assert after == pytest.approx(before, abs=0.03)


def test_conversations_calibrate_a_decoder(cotan):
    write_chats(Path("chats.jsonl"))
    words = ["small.onnx", "--quantize", "int8", "--data", "chats.jsonl", "--json"]
    report = json.loads(cotan("convert", write_decoder(Path("llama")), *words).stdout)
    assert report["method"] == "static" and report["outputs"][0]["relative_error"] < 0.06


def test_a_bare_model_is_asked_for_its_settings(cotan):
    write("cat/a.jpg")
    weights = noise(48, 8, 1)[..., 0].astype(np.float32)
    bare = package.Func("bare", lambda g: package.flatten(g.input("x", ["batch", 3, 4, 4]), 1) @ g.param("w", weights))
    package.save_onnx(bare, "bare.onnx")
    words = ["convert", "bare.onnx", "small.onnx", "--quantize", "int8", "--data", "photos"]
    assert "preprocessor_config.json beside it" in cotan(*words, status=1).stderr
    Path("preprocessor_config.json").write_text('{"size": 4, "image_mean": 0.5, "image_std": 0.5}')
    assert "calibrated on 1 row" in cotan(*words).stdout
