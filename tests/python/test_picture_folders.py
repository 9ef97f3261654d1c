"""A folder of pictures becomes classes, whatever else it holds."""

import os
from pathlib import Path

import cotan as package
import numpy as np
import pytest
from picture_files import encoded, noise

PICTURE = encoded(noise(9, 9), "JPEG")
MODEL = package.Pipeline(
    package.Func("mean", lambda g: package.mean(g.input("pixel_values", ["batch", 3, 4, 4]), [2, 3])),
    package.Preprocessing(pictures=package.PictureSettings(4, 4, scale=1)),
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, data in (files if isinstance(files, dict) else dict.fromkeys(files.split(), PICTURE)).items():
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", name).write_bytes(data)


def classes_of(examples):
    labels = np.asarray(examples.batch(range(len(examples)))["labels"])
    return {examples.place(i).removeprefix("photos/"): examples.preprocessing.labels[x] for i, x in enumerate(labels)}


def test_pictures_are_told_by_contents_and_the_rest_is_counted():
    write("cat/a.JPG cat/deep/er/b cat-2/c.png cat/._a.jpg .thumbnails/a.jpg __MACOSX/cat/a.jpg")
    write({"cat/Thumbs.db": b"x", "cat/d.jpg": encoded(noise(4, 4), "WEBP"), "owl/e.gif": encoded(noise(4, 4), "GIF")})
    os.mkfifo("photos/cat/pipe.jpg")
    examples = package.load_examples("photos", MODEL)
    assert classes_of(examples) == {"cat/a.JPG": "cat", "cat/deep/er/b": "cat", "cat-2/c.png": "cat-2"}
    assert "Passed over 7 files" in examples.remarks[0] and "Thumbs.db" in examples.remarks[0]
    assert "photos/owl has no pictures" in examples.remarks[1]


def test_links_are_followed_but_not_in_circles():
    write("cat/a.jpg ../elsewhere/b.jpg")
    links = {"dog": "../elsewhere", "cat/c.jpg": "../../elsewhere/b.jpg", "cat/self": ".", "cat/up": "../.."}
    for name, target in links.items():
        Path("photos", name).symlink_to(target)
    assert classes_of(package.load_examples("photos", MODEL)) == {
        "cat/a.jpg": "cat",
        "cat/c.jpg": "cat",
        "dog/b.jpg": "dog",
    }


def test_all_damaged_pictures_are_named_at_once():
    write({"cat/a.jpg": PICTURE, "cat/short": PICTURE[:-9], "dog/b.jpg": PICTURE, "dog/empty.png": b""})
    Path("photos/dog/gone.jpg").symlink_to("nowhere")
    with pytest.raises(package.Error, match=r"cat/short: .*cut short.*dog/empty\.png: .*empty.*dog/gone\.jpg"):
        package.load_examples("photos", MODEL)


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ("train/cat/a.jpg train/dog/a.jpg val/cat/a.jpg", "--data photos/train --eval photos/val"),
        ("Test/a.jpg Train/a.jpg", "--data photos/Train --eval photos/Test"),
        ("train/cat/a.jpg train/dog/a.jpg", "--data photos/train$"),
        ("seg_train/cat/a.jpg seg_test/cat/a.jpg seg_pred/a.jpg", "--data photos/seg_train --eval photos/seg_test"),
        ("train/cat/a.jpg train/dog/a.jpg test/a.jpg samples/a.jpg", "--data photos/train"),
    ],
)
def test_splits_are_not_taken_for_classes(files, advice):
    write(files)
    with pytest.raises(package.Error, match=advice):
        package.load_examples("photos", MODEL)


def test_a_train_can_be_a_class():
    write("bus/day/a.jpg train/day/a.jpg train/night/a.jpg test_tube/a.jpg")
    assert package.load_examples("photos", MODEL).preprocessing.labels == ["bus", "test_tube", "train"]
