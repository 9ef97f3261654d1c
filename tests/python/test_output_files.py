"""No output replaces a file that the run reads, another output, or a file of another kind."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import cotan as package
import numpy as np
import onnx
import pytest
import safetensors.numpy

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((8, 4), np.float32)
DATA = {"x": X, "y": X[:, :3].argmax(1)}
W = RANDOM.standard_normal((4, 3), np.float32)
TRAIN = "train model.onnx --data data.npz --target y --device cpu"
RUN = "model.onnx --input x.npz --device cpu"


def write_model(path, data=None):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> linear (float[N, 4] x) => (float[N, 3] z) { z = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(model, path, save_as_external_data=bool(data), location=data, size_threshold=0)


def make_trainer():
    return package.Trainer(
        package.load_onnx("model.onnx"), package.cross_entropy_loss("y"), package.SGD(), device="cpu"
    )


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("model.onnx")
    np.savez("data.npz", **DATA)
    np.savez("x.npz", x=X)
    safetensors.numpy.save_file(DATA, "data.safetensors")


@pytest.fixture
def refused(cotan):
    def run(words, message):
        before = contents()
        done = cotan(*words.split(), status=None)
        assert done.returncode in {1, 2} and message in done.stderr, done.stderr
        assert (contents(), done.stdout) == (before, "")

    return run


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{TRAIN} --eval data.safetensors --output folder/../data.safetensors", "overwrite --eval"),
        (f"{TRAIN} --output soft.onnx", "overwrite --data"),
        (f"{TRAIN} --output hard.onnx", "overwrite --data"),
        (f"{TRAIN} --output new.onnx --log ./new.onnx", "overwrite --log"),
        (f"{TRAIN} --output new.onnx --log dangling", "overwrite --log"),
        (f"{TRAIN} --output run/checkpoint.safetensors --checkpoint run/", "overwrite the checkpoint"),
        (f"{TRAIN} --output new.onnx --checkpoint new.onnx", "overwrite the checkpoint"),
        (f"run {RUN} --output x.npz", "overwrite --input"),
        ("grad model.onnx --input x=x.npy --wrt x --output x-link.npz", "overwrite --input"),
        (f"bench {RUN} --output x.npz", "overwrite --input"),
        ("convert split.onnx weights.safetensors", "overwrite the model's external data"),
        ("convert model.onnx model.onnx --wrt w", "overwrite the model"),
        ("convert in.mlpackage/model.onnx in.mlpackage", "overwrite the model"),
        ("demo --text model.onnx --output model.onnx", "overwrite --text"),
    ],
)
def test_an_output_never_takes_the_place_of_another_file_of_the_run(refused, words, message):
    write_model("split.onnx", "weights.safetensors")
    np.save("x.npy", X)
    for name in "folder", "in.mlpackage":
        os.mkdir(name)
    shutil.copy("model.onnx", "in.mlpackage")
    for target, name in ("data.npz", "soft.onnx"), ("new.onnx", "dangling"), ("x.npy", "x-link.npz"):
        os.symlink(target, name)
    os.link("data.npz", "hard.onnx")
    refused(words, message)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{TRAIN} --output data.safetensors", 'would replace other tensors, such as "x"'),
        (f"{TRAIN} --output run/checkpoint.safetensors", "would replace a checkpoint"),
        (f"{TRAIN} --output notes.onnx", "would replace a file of another kind"),
        (f"{TRAIN} --checkpoint other", "not a cotan checkpoint"),
        (f"run {RUN} --output data.npz", "would replace other tensors"),
        (f"run {RUN} --output archive.npz", "would replace a zip archive"),
        (f"bench {RUN} --profile config.json", "not a trace"),
        ("convert model.onnx data.safetensors", "would replace other tensors"),
        ("convert model.onnx notes.onnx", "would replace a file of another kind"),
        ("demo --output notes.onnx", "would replace a file of another kind"),
    ],
)
def test_an_output_never_replaces_a_file_of_another_kind(refused, words, message):
    make_trainer().fit(DATA, checkpoint="run")
    os.mkdir("other")
    shutil.copy("data.safetensors", "other/checkpoint.safetensors")
    Path("notes.onnx").write_text("my only notes")
    Path("config.json").write_text('{"layers": 2}')
    with zipfile.ZipFile("archive.npz", "w") as archive:
        archive.writestr("notes.txt", "my only notes")
    if "--checkpoint" in words:  # which is read only once the trained weights have been listed
        words += " --json"
    refused(words, message)


def test_the_library_keeps_kinds_apart_too():
    trainer = make_trainer()
    trainer.fit(DATA, checkpoint="run")
    before = contents()
    for save in [
        lambda: trainer.save_checkpoint("data.safetensors"),
        lambda: trainer.save_checkpoint("model.onnx"),
        lambda: package.save_onnx(trainer.model(), "data.npz"),
        lambda: package.save_tensors(trainer.weights(), "run/checkpoint.safetensors"),
        lambda: package.save_npy(X, "model.onnx"),
        lambda: package.save_tensors_as(package.FileKind.Weights, trainer.weights(), "data.safetensors"),
        lambda: package.check_output("x.npz", package.FileKind.Results, names=["z"]),
    ]:
        with pytest.raises(package.Error, match="would replace"):
            save()
    assert contents() == before


def test_an_output_replaces_its_own_kind(cotan):
    safetensors.numpy.save_file({"w": W}, "tuned.safetensors")  # as another program would
    Path("tuned.onnx").touch()
    for words in 2 * [
        f"{TRAIN} --output tuned.safetensors",
        f"{TRAIN} --output tuned.safetensors --new-head 3",
        f"{TRAIN} --output tuned.onnx --checkpoint run --log log",
        f"grad {RUN} --wrt w --output out.npz",
        f"bench {RUN} --seconds 0.001 --output out.npz --profile trace.json",
    ]:
        cotan(*words.split())
    assert list(np.load("out.npz")) == ["z"]
    assert json.loads(Path("log").read_text())["step"] == 1


STEP = '{"step": 1, "epoch": 1, "loss": 0.5, "lr": 0.01}\n'


@pytest.mark.parametrize(
    "text",
    ['{"text": "a"}\n', '{"step": 1, "text": "a"}', STEP.replace("}", ', "accuracy": 1}'), STEP + "my notes", "\0\0"],
)
def test_the_log_replaces_only_a_log(refused, text):
    Path("log").write_text(text)
    refused(f"{TRAIN} --log log", "not a log")


def test_a_resumed_run_keeps_its_log_but_for_a_line_that_was_cut_short(cotan):
    words = f"{TRAIN} --batch 4 --checkpoint run --log log --epochs".split()
    cotan(*words, 1)
    first = Path("log").read_text()
    Path("log").write_text(first + STEP[:20])
    cotan(*words, 2)
    assert Path("log").read_text().startswith(first)
    assert [json.loads(line)["step"] for line in Path("log").read_text().splitlines()] == [1, 2, 3, 4]


def test_a_log_on_standard_output_leaves_what_that_has(command):
    Path("all.txt").write_text("earlier\n")
    with open("all.txt", "a") as output:
        subprocess.run([command, *f"{TRAIN} --log /dev/stdout".split()], stdout=output, check=True)
    assert Path("all.txt").read_text().startswith("earlier\n") and '{"step": 1' in Path("all.txt").read_text()


def test_a_model_saved_over_itself_takes_its_data_file_along(cotan):
    write_model("model.onnx", "model.onnx.data")
    assert package.external_data_of("model.onnx") == [Path("model.onnx.data").resolve()]
    cotan(*f"{TRAIN} --output model.onnx".split())
    assert not os.path.exists("model.onnx.data")
    assert 0 < np.abs(onnx.numpy_helper.to_array(onnx.load("model.onnx").graph.initializer[0]) - W).max() < 0.01


@pytest.mark.parametrize("reader", ["folder/model.onnx.backup", "above.onnx"])
def test_a_data_file_stays_while_another_model_reads_it(reader):
    os.mkdir("folder")
    write_model("folder/model.onnx", "weights")
    other = onnx.load("folder/model.onnx", load_external_data=False)
    other.graph.initializer[0].external_data[0].value = os.path.relpath("folder/weights", Path(reader).parent)
    Path(reader).write_bytes(other.SerializeToString())
    package.save_onnx(package.load_onnx("folder/model.onnx"), "folder/model.onnx")
    np.testing.assert_allclose(package.load_onnx(reader).run({"x": X})[0], X @ W, atol=1e-6)
    package.save_onnx(package.load_onnx(reader), reader)
    assert not os.path.exists("folder/weights")


@pytest.mark.parametrize("location", ["data.safetensors", "../outside"])
def test_a_replaced_model_takes_along_nothing_that_is_more_than_its_data(location):
    os.mkdir("folder")
    write_model("folder/model.onnx", "weights")
    shutil.copy("data.safetensors", "folder")
    shutil.copy("folder/weights", "outside")
    model = onnx.load("folder/model.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    Path("folder/model.onnx").write_bytes(model.SerializeToString())
    package.save_onnx(package.load_onnx("model.onnx"), "folder/model.onnx")
    assert Path("folder", location).exists()


def test_partial_files_go_once_their_writer_has():
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    killed, elsewhere, live, old = (
        Path(f".cotan-{process}-{n}.partial") for n, process in enumerate(2 * [ended.pid] + 2 * [os.getpid()], 10**6)
    )
    for path in killed, elsewhere, live, old:
        path.write_text("half")
    os.utime(old, (0, 0))
    with elsewhere.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        make_trainer().fit(DATA, checkpoint=".")
    assert set(Path().glob(".cotan-*")) == {elsewhere, live}


def test_an_npz_holds_more_entries_than_a_plain_zip_can_count():
    count = 65_540
    rows = np.arange(count, dtype=np.int32)[:, None]
    package.save_tensors({str(i): row for i, row in enumerate(rows)}, "ours.npz")
    with np.load("ours.npz") as ours:
        assert (len(ours), ours[str(count - 1)]) == (count, count - 1)
    whole = Path("ours.npz").read_bytes()
    assert whole[-98:-94] == b"PK\6\6" and int.from_bytes(whole[-66:-58], "little") == count
    with zipfile.ZipFile("theirs.npz", "w") as theirs:  # as NumPy does, which takes several times as long
        for i, row in enumerate(rows):
            theirs.writestr(f"{i}.npy", package.to_npy(row))
    for source in "ours.npz", "theirs.npz", whole[:-98] + whole[-22:]:  # the last has no Zip64 record
        tensors = package.load_tensors(source).tensors
        assert (len(tensors), tensors[str(count - 1)].item()) == (count, count - 1)
