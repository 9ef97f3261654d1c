"""`fit` on the caller's own batches, the best epoch, the contrastive loss, and fitting a step into memory."""

import json
import math
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import cotan
import numpy as np
import pytest
import safetensors
import safetensors.numpy

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((22, 5), np.float32)
DATA = {"x": X, "y": X[:, :3].argmax(1)}
BATCHES = [{name: column[at : at + 4] for name, column in DATA.items()} for at in range(0, 22, 4)]


def network(g):
    x = g.input("x", ["batch", 5])
    hidden = cotan.batch_norm_layer(x @ g.param("w1", cotan.Tensor.normal([5, 8], 1)), "norm")
    return cotan.dropout_layer(cotan.tanh(hidden), 0.2, "drop") @ g.param("w2", cotan.Tensor.normal([8, 3], 2))


MODEL = cotan.Func("network", network)


def make(model=MODEL, **options):
    place = {} if "devices" in options else {"device": "cpu"}
    return cotan.Trainer(model, cotan.cross_entropy_loss("y"), cotan.AdamW(0.05), threads=1, **place, **options)


def weights_of(trainer):
    return {name: np.asarray(value).tolist() for name, value in trainer.weights().items()}


def trained(data, options=None, **arguments):
    trainer = make(**options or {})
    assert trainer.fit(data, **arguments)
    return trainer


def shuffling(start):
    return [BATCHES[i] for i in np.random.default_rng(start.seed).permutation(6)[start.skip :]]


def stopping_at(step):
    stop = threading.Event()
    return {"stop": stop, "on_step": lambda progress: progress.step == step and stop.set()}


class Loader:
    def __iter__(self):
        return iter(BATCHES)


def refilling(epoch):
    buffers = {"x": np.empty((4, 5), np.float32), "y": np.empty(4, np.int64)}
    for batch in BATCHES:
        for name, rows in batch.items():
            buffers[name][: len(rows)] = rows
        yield {name: buffers[name][: len(rows)] for name, rows in batch.items()}


SOURCES = {
    "list": BATCHES,
    "iterable": Loader(),
    "function that fills the same buffers": refilling,
    "wider numbers": [{"x": batch["x"].astype(np.float64), "y": batch["y"]} for batch in BATCHES],
    "source": cotan.BatchSource(lambda start: BATCHES[start.skip :], count=6),
}


@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 4}, {"devices": ["cpu", "cpu"], "local_statistics": True}], ids=str
)
@pytest.mark.parametrize("kind", SOURCES)
def test_batches_give_the_bits_that_arrays_do(kind, options):
    expected, seen = trained(DATA, options, epochs=2, batch=4, shuffle=False), []
    trainer = trained(SOURCES[kind], options, epochs=2, on_step=seen.append)
    assert weights_of(trainer) == weights_of(expected)
    assert sum(progress.samples for progress in seen) == 44
    assert seen[0].total_steps == (0 if kind.startswith(("iterable", "function")) else len(seen))
    assert trainer.evaluate(SOURCES[kind]) == expected.evaluate(DATA, batch=4)


def test_a_source_runs_on_the_callers_thread_and_ahead_of_the_steps():
    table, made, ahead = sqlite3.connect(":memory:"), [], []

    def batches(epoch):
        for (number,) in table.execute("values (0), (1), (2), (3), (4), (5)"):
            made.append(epoch)
            yield BATCHES[number]

    trained(batches, epochs=2, on_step=lambda progress: ahead.append(len(made) - progress.step))
    assert made == [1] * 6 + [2] * 6
    assert 1 <= ahead[0] <= 3


@pytest.mark.parametrize("count", [6, None])
@pytest.mark.parametrize("step", [1, 3, 4])
def test_a_stopped_run_resumes_to_the_same_bits(tmp_path, step, count):
    source, options = cotan.BatchSource(shuffling, count=count), {"accumulate": 2}
    stopped = make(**options)
    assert not stopped.fit(source, epochs=2, checkpoint=tmp_path, **stopping_at(step))
    assert stopped.steps == step
    expected = weights_of(trained(source, options, epochs=2))
    assert weights_of(trained(source, options, epochs=2, checkpoint=tmp_path)) == expected
    assert stopped.fit(source, epochs=2)
    assert weights_of(stopped) == expected


@pytest.mark.parametrize("count", [6, None])
@pytest.mark.parametrize("good_batches", [3, 6])
def test_a_sources_exception_comes_back_after_the_run_is_saved(tmp_path, good_batches, count):
    def failing(start):
        yield from BATCHES[:good_batches]
        raise LookupError("no such row")

    with pytest.raises(LookupError, match="no such row"):
        make(accumulate=2).fit(cotan.BatchSource(failing, count=count), checkpoint=tmp_path)
    steps, mended = [], cotan.BatchSource(lambda start: BATCHES[start.skip :], count=count)
    resumed = trained(mended, {"accumulate": 2}, checkpoint=tmp_path, on_step=lambda at: steps.append(at.step))
    assert steps == ([2, 3] if good_batches == 3 else [3])
    assert weights_of(resumed) == weights_of(trained(BATCHES, {"accumulate": 2}))


def test_what_cannot_be_trained_on_is_named(tmp_path):
    def refused(message, data, options=None, error=cotan.Error, **arguments):
        with pytest.raises(error, match=message):
            trained(data, options, **arguments)

    refused("gives its batches once, and so not 2 epochs", iter(BATCHES), epochs=2)
    refused("no batches in epoch 2", lambda epoch, once=iter(BATCHES): once, epochs=2)  # noqa: B008
    refused("no batches", [])
    refused("ended epoch 1 after 6 batches, but its count is 7", cotan.BatchSource(lambda _: BATCHES, count=7))
    refused("more batches in epoch 1 than its count of 5", cotan.BatchSource(lambda _: BATCHES, count=5))
    refused("give the source a count", Loader(), {"schedule": cotan.Schedule(decay="linear")})
    refused("`batch` is for arrays", BATCHES, batch=4)
    refused("mapping from names to arrays as each batch", [(X, DATA["y"])], error=TypeError)
    refused("but was given int", 3, error=TypeError)
    bad = [BATCHES[0], {"x": X[:2], "y": np.array([0, 3])}]
    refused('batch 2, row 1 of "y": .* 3 is out of range', bad)
    with pytest.raises(cotan.Error, match='batch 2, row 1 of "y"'):
        make().evaluate(bad)
    trained(BATCHES, checkpoint=tmp_path)
    refused("the list of batches differs", BATCHES[::-1], epochs=2, checkpoint=tmp_path)

    trainer, once = make(), (batch for batch in BATCHES)
    assert not trainer.fit(once, **stopping_at(1))
    with pytest.raises(cotan.Error, match="a generator that has been read from"):
        trainer.fit(once)
    with pytest.raises(cotan.Error, match="cannot use the trainer after its epoch's first batch"):
        trainer.fit(lambda epoch: (batch for batch in BATCHES if trainer.steps >= 0))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_a_signal_ends_a_run_whose_source_waits_and_it_resumes(tmp_path, ending):
    script = f"""
        import signal, threading, cotan, test_fit
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def stalling(start):
            yield from test_fit.shuffling(start)[:2]
            threading.Event().wait()
        test_fit.make().fit(cotan.BatchSource(stalling, count=6), checkpoint={str(tmp_path)!r}, checkpoint_seconds=0)
    """
    paths = os.pathsep.join([str(Path(__file__).parent), str(Path(cotan.__file__).parents[1])])
    words = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(words, env=os.environ | {"PYTHONPATH": paths}, stderr=subprocess.DEVNULL) as process:
        try:
            while not (tmp_path / "checkpoint.safetensors").exists() and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(ending)
            assert process.wait(60) == -ending
        finally:
            process.kill()
    source, steps = cotan.BatchSource(shuffling, count=6), []
    resumed = trained(source, checkpoint=tmp_path, on_step=steps.append)
    assert len(steps) in (4, 5)
    assert weights_of(resumed) == weights_of(trained(source))


def rated(*ratings):
    return lambda progress: ratings[progress.epoch - 1]


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "unfreeze": "norm*"}], ids=str)
def test_a_rated_run_ends_with_its_best_epoch_and_trains_on_from_its_last(options):
    best = trained(DATA, options, epochs=2, batch=8)
    trainer = trained(DATA, options, epochs=5, batch=8, rate_epoch=rated(3, 1, None, 1, -math.inf))
    np.testing.assert_equal(trainer.ratings(), [3, 1, math.nan, 1, math.nan])
    assert weights_of(trainer) == weights_of(best)
    assert "norm.running_mean" in trainer.weights()
    assert trainer.evaluate(DATA) == best.evaluate(DATA)

    loaded, last = make(**options), trained(DATA, options, epochs=5, batch=8)
    loaded.load_checkpoint(trainer.save_checkpoint())
    assert weights_of(loaded) == weights_of(best)
    for each in (trainer, loaded, last):
        each.fit(DATA, batch=8)
    assert weights_of(trainer) == weights_of(loaded) == weights_of(last)
    assert trainer.ratings() == []


@pytest.mark.parametrize("step", [3, 4, 6, 9])
def test_the_best_epoch_outlasts_stops_and_more_epochs(tmp_path, step):
    common = {"batch": 8, "checkpoint": tmp_path, "rate_epoch": rated(2, 1, 3, 4, 0)}
    assert not make().fit(DATA, epochs=3, **common, **stopping_at(step))
    for epochs, best in ((3, 2), (4, 2), (5, 5)):
        resumed = trained(DATA, epochs=epochs, **common)
        assert resumed.ratings() == [2, 1, 3, 4, 0][:epochs]
        assert weights_of(resumed) == weights_of(trained(DATA, epochs=best, batch=8))
        saved = safetensors.numpy.load_file(tmp_path / "checkpoint.safetensors")
        assert ("training/best/w1" in saved) == (best < epochs)


def test_an_epoch_is_rated_on_one_source_while_another_is_read():
    trainer, losses = make(), []
    rate, note = (
        lambda _: trainer.evaluate(Loader()).loss,
        lambda _: losses.append(trainer.evaluate(DATA, batch=4).loss),
    )
    trainer.fit(Loader(), epochs=3, rate_epoch=rate, on_epoch=note)
    assert trainer.ratings() == losses
    assert trainer.evaluate(BATCHES).loss == min(losses)


def test_a_checkpoint_without_its_best_weights_is_refused():
    file = cotan.load_tensors(trained(DATA, epochs=2, rate_epoch=rated(1, 2)).save_checkpoint())
    assert json.loads(file.metadata["position"])["ratings"] == [1, 2]
    tensors = {name: np.asarray(value) for name, value in file.tensors.items() if name != "training/best/w2"}
    with pytest.raises(cotan.Error, match='lacks the best epoch\'s "w2"'):
        make().load_checkpoint(safetensors.numpy.save(tensors, file.metadata))


W = RANDOM.standard_normal((5, 4), np.float32)
EMBEDDER = cotan.Func("embedder", lambda g: g.input("x", ["batch", 5]) @ g.param("w", W))


def contrast(w, rows, group):
    embeddings = (rows @ w).reshape(-1, group, 4)
    embeddings /= np.linalg.norm(embeddings, axis=-1, keepdims=True)
    candidates = np.concatenate([embeddings[:, place] for place in range(1, group)])
    scores = 20 * embeddings[:, 0] @ candidates.T
    losses = np.log(np.exp(scores).sum(1)) - np.diag(scores)
    return losses.mean(), (scores.argmax(1) == np.arange(len(scores))).mean()


@pytest.mark.parametrize("devices", [["cpu"], ["cpu", "cpu"]], ids=len)
@pytest.mark.parametrize("group", [2, 3])
def test_the_contrastive_loss_ranks_each_match_among_the_whole_batch(group, devices):
    rows = np.repeat(X[:6], group, 0) + 0.7 * X[: 6 * group][::-1]
    trainer = cotan.Trainer(EMBEDDER, cotan.contrastive_loss(group=group), cotan.SGD(1), devices=devices, threads=1)
    loss, accuracy = contrast(W.astype(np.float64), rows, group)
    assert 0 < accuracy < 1
    assert trainer.evaluate({"x": rows}) == pytest.approx((loss, accuracy), rel=1e-5)
    trainer.step({"x": rows})
    nudges = 1e-6 * np.eye(W.size).reshape(-1, *W.shape)
    slopes = [(contrast(W + nudge, rows, group)[0] - contrast(W - nudge, rows, group)[0]) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose((W - np.asarray(trainer.weights()["w"])).ravel(), slopes, atol=1e-4)
    with pytest.raises(cotan.Error, match=f"7 rows, which are not whole groups of {group}"):
        trainer.step({"x": X[:7]})


def test_clipping_measures_an_embeddings_gradient_with_its_repeated_rows_summed():
    table = cotan.Func(
        "table", lambda g: cotan.gather(g.param("t", np.zeros((40, 2), "f")), g.input("row", ["n"], "i64"))
    )
    pull = cotan.Loss("pull", lambda g, outputs: outputs[0] * g.input("by", ["n", 2]))
    trainer = cotan.Trainer(table, pull, cotan.SGD(1), clip_norm=0.1, device="cpu")
    trainer.step({"row": np.array([3, 39, 3, -1]), "by": np.float32([[1, 5], [7, 0], [2, -1], [5, 0]])})
    expected = np.zeros((40, 2))
    expected[[3, 39]] = [[3, 4], [12, 0]]
    np.testing.assert_allclose(trainer.weights()["t"], -0.1 * expected / 13, rtol=1e-6)


def test_half_precision_weights_are_widened_for_every_shape_whether_or_not_a_gradient_reaches_them():
    def build(g):
        x = cotan.cast(g.input("x", ["batch", 1]), "bf16")
        teacher = cotan.stop_gradient(x * g.param("teacher", cotan.Tensor([3], "bf16")))
        return cotan.cast(x * g.param("student", cotan.Tensor([1], "bf16")) - teacher, "f32")

    def ones(rows):
        return {"x": np.ones((rows, 1), "f"), "y": np.zeros(rows, "f")}

    trainer = cotan.Trainer(cotan.Func("halves", build), cotan.mse_loss("y"), cotan.SGD(0.25), device="cpu")
    assert [trainer.evaluate(ones(rows)).loss for rows in (1, 2)] == [4, 4]
    assert [trainer.step(ones(rows)).loss() for rows in (1, 2)] == [4, 1]
    assert trainer.evaluate(ones(4)).loss == 0.25
    assert weights_of(trainer) == {"student": [2.5]}
    feeds = ones(4) | {"training/key": np.zeros(2, np.uint32), "training/lr": 0.0}
    assert np.asarray(cotan.Session("cpu").compile(trainer.step_graph(ones(4))).run(feeds)[0])[0] == 0.25


def deep_network(g):
    x = g.input("x", ["batch", 32])
    for layer in range(16):
        x = cotan.tanh(x @ g.param(f"w{layer}", cotan.Tensor.normal([32, 32], layer, 0.2)))
    return x


def test_a_step_recomputes_when_it_must_and_says_what_is_missing():
    deep = cotan.Func("deep", deep_network)
    batch = {"x": RANDOM.standard_normal((2048, 32), np.float32), "y": RANDOM.integers(0, 32, 2048)}
    plain, told = make(deep), make(deep, recompute=True)
    large, small = plain.prepare(batch).arena_bytes, told.prepare(batch).arena_bytes
    assert (plain.recomputes, told.recomputes) == (False, True)
    variables = 3 * 16 * 32 * 32 * 4 + 4

    exact, limited = make(deep, memory_limit=variables + large), make(deep, memory_limit=variables + large - 1)
    assert (exact.prepare(batch).arena_bytes, exact.recomputes) == (large, False)
    limited.step({name: rows[:8] for name, rows in batch.items()})
    assert not limited.recomputes
    assert (limited.prepare(batch).arena_bytes, limited.recomputes) == (small, True)

    for limit, words in (
        (
            variables + small - 2048,
            r"\[2048,32\] needs .* even with recomputation, which is 2 KiB more .* Lower the batch",
        ),
        (variables // 2, "No batch size would fit: train fewer weights"),
    ):
        with pytest.raises(cotan.Error, match=words) as refusal:
            make(deep, memory_limit=limit).fit(batch, batch=2048)
        assert refusal.value.kind == cotan.ErrorKind.OutOfMemory


def test_a_step_that_no_machine_could_hold_is_refused_before_it_allocates():
    def wide(g):
        x = g.input("x", ["batch", 1])
        return cotan.tanh(x @ g.param("w1", np.ones((1, 2**20), "f"))) @ g.param("w2", np.ones((2**20, 2), "f"))

    batch = {"x": np.zeros((2**21, 1), "f"), "y": np.zeros(2**21, np.int64)}
    with pytest.raises(cotan.Error, match=r"needs \d{4,}\.\d\d GiB.* more than the .*iB that cpu has free"):
        make(cotan.Func("wide", wide)).prepare(batch)
