"""A run whose data changes, whose files fail or that is hung up on gives the right model, or keeps its work."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import cotan as package
import numpy as np
import onnx
import pytest
import safetensors.numpy

WIDTH = 128  # the model takes 67 kB, and its checkpoint three times that
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((64, WIDTH), np.float32)
DATA = {"x": X, "y": X[:, :3].argmax(1)}
WEIGHTS = {"w": np.eye(WIDTH, dtype=np.float32), "v": RANDOM.standard_normal((WIDTH, 3), np.float32) / 10}
LARGE = {name: np.concatenate(2100 * [value]) for name, value in DATA.items()}  # past the 64 MiB that are copied
TRAIN = "train model.onnx --target y --device cpu --threads 1"
LONG = "--data data.safetensors --batch 1 --epochs 40"  # its log overflows a pipe, so it cannot end unread


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        two (float[N, {WIDTH}] x) => (float[N, 3] z) {{ h = MatMul(x, w) z = MatMul(h, v) }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in WEIGHTS.items())
    onnx.save(model, "model.onnx")
    safetensors.numpy.save_file(DATA, "data.safetensors")


@pytest.fixture
def disturbed(command):
    """Runs the command, and calls `disturb` once it has taken a step. Gives the exit status and standard error."""

    def run(flags, disturb, **options):
        os.mkfifo("log")
        words = [command, *f"{TRAIN} {flags} --log log".split()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(words, text=True, **pipes, **options) as process, open("log") as log:
            log.readline()
            disturb(process, log)
            if not log.closed:
                log.read()
            errors = "" if process.stderr.closed else process.stderr.read()
            process.wait()
        os.remove("log")
        return process.returncode, errors

    return run


def make_trainer():
    model, loss = package.load_onnx("model.onnx"), package.cross_entropy_loss("y")
    return package.Trainer(model, loss, package.AdamW(1e-4), device="cpu", threads=1)


def calm_model(epochs=40, batch=1):
    trainer = make_trainer()
    trainer.fit(DATA, epochs=epochs, batch=batch)
    return package.to_onnx(trainer.model())


def rescued(errors):
    return Path(re.search(r"The tuned (?:model is|weights are) in (\S+)", errors)[1])


def rewrite(path):
    with open(path, "r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))


def shrink(path):
    os.truncate(path, 1000)


def limit_files_to(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("change", [rewrite, shrink])
def test_small_data_may_change_under_the_command(disturbed, change):
    flags = f"{LONG} --eval data.safetensors --output tuned.onnx"
    assert disturbed(flags, lambda *_: change("data.safetensors"))[0] == 0
    assert Path("tuned.onnx").read_bytes() == calm_model()


def test_large_data_that_changes_ends_the_command_with_its_training_kept(disturbed):
    package.save_tensors(LARGE, "large.npz")
    status, errors = disturbed("--data large.npz --batch 1 --output tuned.onnx", lambda *_: shrink("large.npz"))
    assert (status, "large.npz: it changed" in errors, os.path.exists("tuned.onnx")) == (1, True, False)
    assert rescued(errors).read_bytes() != Path("model.onnx").read_bytes()


def test_large_held_out_data_that_changes_does_not_cost_the_model(disturbed):
    package.save_tensors(LARGE, "large.npz")
    flags = "--data data.safetensors --batch 64 --epochs 500 --eval large.npz --output tuned.onnx"
    status, errors = disturbed(flags, lambda *_: rewrite("large.npz"))
    assert (status, "without --eval" in errors) == (1, True)
    assert Path("tuned.onnx").read_bytes() == calm_model(500, 64)


MAPPERS = {
    "cotan": lambda: package.load_npy("x.npy", map_files=True),
    "numpy": lambda: np.load("x.npy", mmap_mode="r"),
    "copy on write": lambda: np.load("x.npy", mmap_mode="c"),
}


@pytest.mark.parametrize("mapper", MAPPERS)
def test_small_mapped_data_may_change_under_fit_but_not_before_it(mapper):
    np.save("x.npy", X)
    trainer, data = make_trainer(), DATA | {"x": MAPPERS[mapper]()}
    trainer.fit(data, epochs=2, batch=8, on_step=lambda _: shrink("x.npy"))
    assert package.to_onnx(trainer.model()) == calm_model(2, 8)
    with pytest.raises(package.Error, match=r"x\.npy: it changed"):
        trainer.evaluate(data)


@pytest.mark.parametrize("change", [rewrite, shrink])
@pytest.mark.parametrize("mapper", MAPPERS)
def test_large_mapped_data_that_changes_ends_fit_with_a_checkpoint(mapper, change):
    np.save("x.npy", LARGE["x"])
    data = LARGE | {"x": MAPPERS[mapper]()}
    with pytest.raises(package.Error, match=r"x\.npy: it changed"):
        make_trainer().fit(data, checkpoint="run", on_step=lambda at: at.step == 2 and change("x.npy"))
    resumed = make_trainer()
    resumed.load_checkpoint("run/checkpoint.safetensors")
    assert resumed.steps == 2
    if mapper == "numpy":
        np.save("x.npy", LARGE["x"])
        assert np.array_equal(data["x"], LARGE["x"])


def test_a_file_that_is_being_rewritten_loads_whole_or_not_at_all():
    whole = package.to_safetensors({"x": LARGE["x"][:4000]})
    is_done = threading.Event()

    def keep_writing():
        while not is_done.is_set():
            Path("busy.safetensors").write_bytes(whole)
            time.sleep(0.0005)

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        for _ in range(300):
            try:
                assert np.array_equal(package.load_tensors("busy.safetensors").tensors["x"], LARGE["x"][:4000])
            except package.Error:
                time.sleep(0.0005)
    finally:
        is_done.set()
        writer.join()


@pytest.mark.parametrize("flag", ["--checkpoint run", "--output link.onnx", "--output tuned.onnx"])
def test_what_cannot_be_written_is_found_before_the_first_step(cotan, flag):
    os.mkdir("run")
    for link in "run/checkpoint.safetensors", "link.onnx":
        os.symlink("absent/file", link)
    limit = limit_files_to(10_000) if "tuned" in flag else None
    done = cotan(*f"{TRAIN} --data data.safetensors {flag}".split(), status=1, preexec_fn=limit)
    assert "cannot write" in done.stderr and "epoch 1" not in done.stdout


@pytest.mark.parametrize("output", ["--output tuned.onnx", ""])
def test_a_checkpoint_or_log_that_does_not_fit_does_not_cost_the_model(cotan, output):
    words = f"{TRAIN} {LONG} --checkpoint run --log log {output}".split()
    errors = cotan(*words, status=1, preexec_fn=limit_files_to(100_000)).stderr
    assert errors.count("no checkpoint was saved") == 1 and "without --log and its last checkpoint" in errors
    assert (Path("tuned.onnx") if output else rescued(errors)).read_bytes() == calm_model()


def test_fit_warns_of_a_checkpoint_that_fails_and_goes_on():
    def block_the_folder(_):
        shutil.rmtree("run")
        Path("run").touch()

    trainer = make_trainer()
    with pytest.warns(RuntimeWarning, match="no checkpoint was saved"):
        assert trainer.fit(DATA, epochs=2, checkpoint="run", on_step=lambda at: at.step == 1 and block_the_folder(at))
    assert package.to_onnx(trainer.model()) == calm_model(2, 32)


@pytest.mark.parametrize("pipe", ["stdout", "stderr", "log"])
def test_a_closed_pipe_does_not_cost_the_model(disturbed, pipe):
    flags = f"{LONG} --output tuned.onnx" + (" --json" if pipe == "stderr" else "")
    status, _ = disturbed(flags, lambda process, log: getattr(process, pipe, log).close())
    assert status == (0 if pipe == "stderr" else 1)
    assert Path("tuned.onnx").read_bytes() == calm_model()


def test_a_model_that_cannot_be_saved_goes_where_the_message_says(disturbed):
    os.mkdir("folder")
    Path("tuned.step-2560.onnx").write_text("taken")
    status, errors = disturbed(f"{LONG} --output folder/tuned.onnx", lambda *_: os.rmdir("folder"))
    assert (status, Path("tuned.step-2560.onnx").read_text()) == (1, "taken")
    assert rescued(errors).read_bytes() == calm_model()


def hang_up(process, _):
    for _ in range(2):
        process.send_signal(signal.SIGHUP)
        time.sleep(0.01)


def with_hangup(action):
    return {"preexec_fn": lambda: signal.signal(signal.SIGHUP, action)}


def test_a_hangup_saves_unless_it_is_ignored(disturbed):
    status, errors = disturbed(f"{LONG} --output tuned.onnx", hang_up, **with_hangup(signal.SIG_DFL))
    assert (status, rescued(errors).exists(), os.path.exists("tuned.onnx")) == (1, True, False)
    flags = f"{LONG} --output tuned.onnx --checkpoint run"
    status, errors = disturbed(flags.replace("40", "400"), hang_up, **with_hangup(signal.SIG_DFL))
    assert (status, "resumes from the checkpoint" in errors) == (1, True)
    assert disturbed(flags, hang_up, **with_hangup(signal.SIG_IGN))[0] == 0
    assert Path("tuned.onnx").read_bytes() == calm_model()


@pytest.mark.parametrize("sent", [signal.SIGHUP, signal.SIGTERM])
def test_a_signal_that_ends_a_program_waits_for_its_checkpoint(sent):
    program = f"""if True:
        import cotan, signal
        model, loss = cotan.load_onnx("model.onnx"), cotan.cross_entropy_loss("y")
        trainer = cotan.Trainer(model, loss, cotan.AdamW(1e-4), device="cpu")
        send = lambda at: at.step == 3 and signal.raise_signal({sent})
        trainer.fit(cotan.load_tensors("data.safetensors").tensors, batch=1, checkpoint="run", on_step=send)
    """
    assert (
        subprocess.run([sys.executable, "-c", program], check=False, **with_hangup(signal.SIG_DFL)).returncode == -sent
    )
    resumed = make_trainer()
    resumed.load_checkpoint("run/checkpoint.safetensors")
    assert resumed.steps == 3
