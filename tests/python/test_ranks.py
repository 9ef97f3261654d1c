"""Real Open MPI ranks on loopback, through the command and the Python package."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import cotan
import numpy as np
import onnx
import pytest
import safetensors.numpy

MPIRUN = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
LOOPBACK = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
LAUNCH = [MPIRUN, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *LOOPBACK.split()]
TRAIN = "train model.onnx --data data.npz --target y --device cpu --threads 1"
PATIENCE = 120  # seconds, after which a job counts as hung

RANDOM = np.random.default_rng(0)
SHAPES = {"w1": (6, 300), "b1": (300,), "w2": (300, 300), "w3": (300, 3)}  # two buckets
WEIGHTS = {name: RANDOM.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in SHAPES.items()}
X = RANDOM.standard_normal((37, 6), np.float32)  # in batches of 9, the last has one row
Y = np.where(np.arange(37) % 9 < 3, -100, X[:, :3].argmax(1))  # without shuffling, one rank of three has no labels
Y[36] = 1


def write_model(path="model.onnx", activation="Tanh", **changed):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        mlp (float[N, 6] x) => (float[N, 3] logits) {{
            h1 = Gemm(x, w1, b1)
            a1 = {activation}(h1)
            h2 = MatMul(a1, w2)
            a2 = Tanh(h2)
            logits = MatMul(a2, w3)
        }}""")
    weights = WEIGHTS | changed
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(v), name) for name, v in weights.items())
    onnx.save(model, path)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    assert MPIRUN, "these tests need Open MPI, which `tools/setup test` installs"
    monkeypatch.chdir(tmp_path)
    write_model()
    np.savez("data.npz", x=X, y=Y)


def finished(words, fails):
    done = subprocess.run(words, capture_output=True, text=True, check=False, timeout=PATIENCE)
    assert (done.returncode != 0) == fails, f"exit status {done.returncode}: {done.stderr}"
    return done


@pytest.fixture
def train(command):
    """Takes the flags of each rank. One rank is a plain process."""

    def run(*flags_of_ranks, fails=False):
        programs = [[command, *f"{TRAIN} {flags}".split()] for flags in flags_of_ranks]
        if len(programs) == 1:
            return finished(programs[0], fails)
        return finished(LAUNCH + [word for program in programs for word in (":", "-n", "1", *program)][1:], fails)

    return run


def run_script(text, fails=False):
    start = """
        import cotan, numpy as np
        rank, data = cotan.this_rank(), dict(np.load("data.npz"))
        def make(**options):
            model, loss = cotan.load_onnx("model.onnx"), cotan.cross_entropy_loss("y")
            return cotan.Trainer(model, loss, cotan.SGD(0.05), threads=1, **options)
    """
    Path("script.py").write_text(textwrap.dedent(start) + textwrap.dedent(text))
    return finished([*LAUNCH, "-n", "2", sys.executable, "script.py"], fails)


def losses_in(path):
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line["loss"] for line in lines]


def assert_same_weights(path, expected_path):
    actual, expected = safetensors.numpy.load_file(path), safetensors.numpy.load_file(expected_path)
    assert actual.keys() == WEIGHTS.keys()
    for name, value in expected.items():
        assert np.abs(value - WEIGHTS[name]).max() > 1e-3, "it must have moved"
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=1e-5)


def messages(done):
    return [line for line in done.stderr.splitlines() if line.startswith("cotan: ")]


@pytest.mark.parametrize(("ranks", "flags"), [(2, "--shares 1,3"), (3, "--no-shuffle")])
@pytest.mark.parametrize("optimizer", ["sgd --lr 0.05", "adamw --lr 0.001"])
def test_ranks_follow_one_worker_for_twenty_steps(train, ranks, flags, optimizer):
    common = f"--optimizer {optimizer} --batch 9 --epochs 4 --eval data.npz --json"
    alone = train(f"{common} {flags.replace('--shares 1,3', '')} --log one.jsonl --output one.safetensors")
    job = train(*[f"{common} {flags} --log job.jsonl --output job.safetensors"] * ranks)
    assert len(losses_in("job.jsonl")) == 20
    np.testing.assert_allclose(losses_in("job.jsonl"), losses_in("one.jsonl"), rtol=0, atol=1e-4)
    if optimizer.startswith("sgd"):
        assert_same_weights("job.safetensors", "one.safetensors")

    summary, expected = json.loads(job.stdout), json.loads(alone.stdout)  # so only one rank printed it
    assert job.stderr.count("epoch 4:") == 1
    assert [worker["share"] for worker in summary["workers"]] == ([0.25, 0.75] if ranks == 2 else [1 / 3] * 3)
    assert summary["epochs"][-1]["eval_loss"] == pytest.approx(expected["epochs"][-1]["eval_loss"], abs=1e-4)
    assert summary["epochs"][-1]["eval_accuracy"] == expected["epochs"][-1]["eval_accuracy"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_job_that_loses_a_rank_ends_and_resumes_with_another_number(train, command, stop):
    flags = "--optimizer sgd --lr 0.01 --batch 9 --checkpoint run --log job.jsonl"
    endless = f"echo $$ >pid$OMPI_COMM_WORLD_RANK; exec {command} {TRAIN} {flags} --epochs 1000000 --checkpoint-every 0"
    with subprocess.Popen(
        [*LAUNCH, "-n", "2", "sh", "-c", endless], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            while job.poll() is None and not Path("run/checkpoint.safetensors").exists():
                time.sleep(0.002)
            os.kill(int(Path("pid1").read_text()), stop)
            errors = job.communicate(timeout=PATIENCE)[1]
        finally:
            job.terminate()
    assert job.returncode != 0
    assert "rank 1" in errors if stop == signal.SIGKILL else errors.count("interrupted after step") == 1

    with safetensors.safe_open("run/checkpoint.safetensors", "numpy") as checkpoint:
        epochs = json.loads(checkpoint.metadata()["position"])["run"]["epoch"] + 2
    assert "resuming" in train(*[f"{flags} --epochs {epochs} --output job.safetensors"] * 3).stdout
    train(f"--optimizer sgd --lr 0.01 --batch 9 --epochs {epochs} --log one.jsonl --output one.safetensors")
    np.testing.assert_allclose(losses_in("job.jsonl"), losses_in("one.jsonl"), rtol=0, atol=1e-4)
    assert_same_weights("job.safetensors", "one.safetensors")


def test_the_command_reports_a_disagreement_once(train):
    done = train("--lr 0.1", "--lr 0.1", "--lr 0.2 --output never.onnx", fails=True)
    assert messages(done) == [
        "cotan: the ranks disagree: the learning rate differs: rank 0 has 0.1, and rank 2 has 0.2"
    ]


def test_a_rank_that_fails_alone_ends_the_job(train):
    done = train("--log missing/log.jsonl", "", fails=True)
    assert len(messages(done)) == 1
    assert "rank 0: missing/log.jsonl: cannot write the log" in messages(done)[0]


def test_every_rank_is_told_of_a_disagreement_or_a_failure_and_can_go_on():
    write_model("relu.onnx", "Relu")
    write_model("shifted.onnx", b1=WEIGHTS["b1"] + 1)
    run_script("""
        def refused(words, call):
            try:
                call()
            except cotan.JobError as error:
                assert words in str(error), error
            else:
                raise AssertionError(words)
        def start_with(path):
            model = cotan.load_onnx(path if rank else "model.onnx")
            cotan.Trainer(model, cotan.cross_entropy_loss("y"), cotan.SGD(), device="cpu").step(data)

        refused("the seed differs: rank 0 has 0, and rank 1 has 1", lambda: make(seed=rank))
        refused("list of shares differs", lambda: make(shares=[1, 1 + rank]).step(data))
        refused('parameter "b1" differs', lambda: start_with("shifted.onnx"))
        refused("graph of the model and loss differs", lambda: start_with("relu.onnx"))
        trainer = make(device="cpu")
        other = data | {"x": data["x"] + rank}
        refused('the data "x" differs', lambda: trainer.fit(other))
        refused("batch size differs", lambda: trainer.fit(data, batch=4 + rank))
        refused("number of epochs differs", lambda: trainer.fit(data, epochs=1 + rank))
        trainer.step(data)
        refused('''the batch's "x" differs''', lambda: trainer.step(other))
        call = [trainer.step, trainer.evaluate][rank]
        refused("rank 0 is taking a step, and rank 1 is evaluating", lambda: call(data))
        refused("rank 0: absent", lambda: trainer.load_checkpoint("absent"))

        before = trainer.save_checkpoint()
        bad = data | {"y": np.append(data["y"][:-1], 7)}
        refused("rank 1: ", lambda: trainer.step(bad))
        refused('row 36 of "y"', lambda: trainer.evaluate(bad, batch=37))
        assert trainer.save_checkpoint() == before
        assert not trainer.step(data).skipped()
    """)


def test_a_program_has_several_devices_on_each_rank_and_one_rank_may_save_alone():
    run_script("""
        together = make(devices=["cpu", "reference"] if rank else ["cpu"])
        alone = make(device="cpu", across_ranks=False)
        for trainer in together, alone:
            trainer.fit(data, batch=9)
        assert cotan.rank_count() == 2 and len(alone.workers()) == 1
        workers = together.workers()
        assert [(w.rank, str(w.device)) for w in workers] == [(0, "cpu"), (1, "cpu"), (1, "reference")], workers
        if rank == 0:
            together.save_checkpoint("only-here")
        together.load_checkpoint("only-here" if rank == 0 else "not-read")
        for name, value in alone.weights().items():
            np.testing.assert_allclose(together.weights()[name], value, rtol=0, atol=1e-5)
    """)


def test_ranks_share_a_sources_batches_and_the_first_ones_ratings():
    run_script("""
        batches = [{name: column[at : at + 9] for name, column in data.items()} for at in range(0, 37, 9)]
        def batches_of(epoch, fails=False):
            for number, batch in enumerate(batches):
                if fails and rank == 1 and number == 3:
                    raise LookupError("no such row")
                yield batch
        def failure_of(call):
            try:
                call()
            except Exception as error:
                return str(error)

        first, alone = make(device="cpu"), make(device="cpu", across_ranks=False)
        assert "no such row" in failure_of(lambda: first.fit(lambda epoch: batches_of(epoch, True), checkpoint="run"))
        resumed, steps = make(device="cpu"), []
        rate = lambda progress: [[2, 1, 3], [0, 5, 5]][rank][progress.epoch - 1]
        resumed.fit(batches_of, epochs=3, checkpoint="run", rate_epoch=rate, on_step=steps.append)
        assert (steps[0].step, resumed.ratings()) == (3, [2, 1, 3])
        alone.fit(batches, epochs=2)
        for name, value in alone.weights().items():
            np.testing.assert_allclose(resumed.weights()[name], value, rtol=0, atol=1e-5)
        np.testing.assert_allclose(resumed.evaluate(batches), alone.evaluate(batches), atol=1e-5)

        assert "ranks 0 and 1 differ in batch 1 of epoch 1" in failure_of(lambda: make().fit(iter(batches[rank:])))
        assert "differ in the batches to evaluate" in failure_of(lambda: first.evaluate(batches[rank:]))
    """)


def test_a_program_that_leaves_early_does_not_hang_the_others():
    done = run_script("trainer = make(device='cpu')\nfor _ in range(3 - rank): trainer.step(data)", fails=True)
    assert "rank 1 has ended before the others" in done.stderr


def test_ranks_that_mpi_cannot_reach_do_not_train_alone(command):
    as_if_launched = os.environ | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    options = LOOPBACK.split()
    as_if_launched |= {f"OMPI_MCA_{name}": value for name, value in zip(options[1::3], options[2::3], strict=True)}
    done = subprocess.run([command, *TRAIN.split()], env=as_if_launched, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "2 ranks were started, but" in done.stderr


def test_several_devices_in_one_process_need_no_launcher(command, train):
    flags = "--optimizer sgd --lr 0.05 --batch 9"
    train(f"{flags} --output one.safetensors")
    words = f"{TRAIN} {flags} --shares 3,1 --output two.safetensors".replace("cpu", "cpu,reference").split()
    assert "shares: cpu 75.0%, reference 25.0%" in finished([command, *words], False).stdout
    assert_same_weights("two.safetensors", "one.safetensors")

    model = cotan.load_onnx("model.onnx")
    (joined,) = model.run_sharded(["cpu", cotan.Session("reference")], {"x": X}, shares=[3, 1], inputs="x")
    np.testing.assert_allclose(joined, model.run_on("cpu", {"x": X})[0], atol=1e-5)
