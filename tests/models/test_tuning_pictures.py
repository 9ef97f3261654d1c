"""`train` on DINOv2, against Transformers with PEFT: the same inputs and losses, and as good a model with no flags."""

import gzip
import json
import threading
from pathlib import Path

import cotan as package
import numpy as np
import onnxruntime
import peft
import pytest
import torch
import transformers
from picture_files import PROCESSORS, noise
from PIL import Image
from test_tuning_text import IN_ORDER, download, usual_steps
from torchvision import transforms

DINO = "facebook/dinov2-small"
FASHION = Path("/usr/share/datasets/fashion-mnist")
CLASSES = {"bag": 8, "boot": 9, "dress": 3, "trousers": 1}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_pictures(folder, first, count):
    """So many of each class. Gives the files in order."""
    images = np.frombuffer(gzip.decompress((FASHION / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((FASHION / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    for name, label in CLASSES.items():
        Path(folder, name).mkdir(parents=True)
        for index, image in enumerate(images.reshape(-1, 28, 28)[labels == label][first : first + count]):
            Image.fromarray(image).save(Path(folder, name, f"{index:02}.{('jpg', 'png')[index % 2]}"))
    return sorted(Path(folder).glob("*/*"))


def encode(files, augment=lambda image: image):
    processor = transformers.AutoImageProcessor.from_pretrained(download(DINO), backend="pil")
    batch = processor([augment(Image.open(file).convert("RGB")) for file in files], return_tensors="pt")
    return {**batch, "labels": torch.tensor([list(CLASSES).index(file.parent.name) for file in files])}


@pytest.mark.parametrize("backend", ["pil", "torchvision"])
@pytest.mark.parametrize("name", PROCESSORS)
def test_pictures_are_prepared_as_in_transformers(name, backend):
    """By the published file, and by the one that cotan writes for it."""
    published = json.dumps(PROCESSORS[name][0])
    settings = package.PictureSettings.parse(published)
    Path("config.json").write_text('{"model_type": "vit"}')
    for text in (published, settings.json()):
        Path("preprocessor_config.json").write_text(text)
        processor = transformers.AutoImageProcessor.from_pretrained(".", backend=backend)
        for picture in (noise(301, 517), noise(150, 97)):
            theirs = processor(Image.fromarray(picture), return_tensors="np").pixel_values[0]
            levels = abs(np.asarray(package.prepare_picture(picture, settings)) - theirs) / settings.scale
            # The peers are two levels apart themselves: torchvision's weights have fewer bits, and Pillow goes down
            # the columns first where it squeezes a tall picture.
            is_exact = backend == "pil" and picture.shape[0] < picture.shape[1]
            assert (levels * np.reshape(settings.deviation, (3, 1, 1))).max() < (0.01 if is_exact else 2.01)


@pytest.mark.parametrize(("rank", "lr"), [(0, 2e-5), (8, 1e-3)])
def test_losses_follow_transformers(rank, lr):
    files, dino = write_pictures("photos", 0, 2), package.load_pipeline(download(DINO))
    options = IN_ORDER | {"augment": False, "decay": "linear", "lora_rank": rank}
    tuning = package.train(dino, "photos", lr=lr, **options)
    package.save_pipeline(tuning.untrained(), "start")
    model = transformers.AutoModelForImageClassification.from_pretrained("start")
    if rank:
        stop = threading.Event()
        start = package.train(dino, "photos", lr=0, stop=stop, on_step=lambda _: stop.set(), **options)
        package.save_adapter(start.adapter(), start.untrained(), "adapter")
        model = peft.PeftModel.from_pretrained(model, "adapter", is_trainable=True)

    order = package.load_examples("photos", dino).order(options["batch"], shuffle=False)
    theirs = usual_steps(model.eval(), 2 * [encode([files[row] for row in rows]) for rows in order], lr, 0)
    print("losses", tuning.report.losses, "against", theirs)
    assert theirs[2] < theirs[0] - 0.05
    np.testing.assert_allclose(tuning.report.losses, theirs, atol=1e-3)


def usual_accuracy(files, held_out):
    """By the settings of Transformers' example for image classification, with batches that suit so few pictures."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_pretrained(download(DINO), num_labels=len(CLASSES))
    augment = transforms.Compose([transforms.RandomResizedCrop(256), transforms.RandomHorizontalFlip()])
    order = [rows for _ in range(3) for rows in torch.randperm(len(files)).split(8)]
    usual_steps(
        model.train(), [encode([files[row] for row in rows], augment) for rows in order], 5e-5, len(order) // 10
    )
    with torch.no_grad():
        return (model.eval()(**held_out).logits.argmax(1) == held_out["labels"]).float().mean().item()


def test_no_flags_give_a_good_classifier_that_survives_int8(cotan):
    files, unseen = write_pictures("photos", 0, 6), write_pictures("unseen", 6, 8)
    trained = cotan("train", download(DINO), "--data", "photos/", "--output", "birds.onnx")
    print(trained.stderr, trained.stdout)
    print(cotan("convert", "birds.onnx", "birds-int8.onnx", "--quantize", "int8", "--data", "photos/").stdout)
    assert Path("birds-int8.onnx").stat().st_size < Path("birds.onnx").stat().st_size / 3
    held_out = encode(unseen)
    theirs = usual_accuracy(files, held_out)

    logits = {}
    for name, tolerance in (("birds.onnx", 1e-3), ("birds-int8.onnx", 0.1)):
        ours = json.loads(cotan("eval", name, "--data", "unseen", "--json").stdout)["accuracy"]
        print(name, "accuracy", ours, "against", theirs)
        assert ours >= max(theirs - 0.01, 0.9)
        some = held_out["pixel_values"][::4].numpy()
        logits[name] = torch.tensor(onnxruntime.InferenceSession(name).run(None, {"pixel_values": some})[0])
        probabilities, classes = logits[name].softmax(1).max(1)
        said = json.loads(cotan("predict", name, *unseen[::4], "--json").stdout)["predictions"]
        assert [each["label"] for each in said] == [list(CLASSES)[index] for index in classes]
        np.testing.assert_allclose([each["probability"] for each in said], probabilities, atol=tolerance)
    assert (logits["birds-int8.onnx"] - logits["birds.onnx"]).norm() < 0.08 * logits["birds.onnx"].norm()
