"""`cotan train`, `convert` and `demo`, against optax for the numbers and ONNX Runtime for the saved files."""

import importlib
import json
import os
import signal
import subprocess
import time

import jax
import numpy as np
import onnx
import onnxruntime
import optax
import pytest
import safetensors.numpy

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return 0.4 * RANDOM.standard_normal(shape, dtype=np.float32)


MLP = {"w1": normal(6, 16), "b1": normal(16), "w2": normal(16, 3), "b2": normal(3)}
MLP_TEXT = """mlp (float[N, 6] x) => (float[N, 3] logits) {
    h = Gemm(x, w1, b1)
    a = Tanh(h)
    logits = Gemm(a, w2, b2)
}"""
X = RANDOM.standard_normal((40, 6), dtype=np.float32)
Y = X[:, :3].argmax(1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(MLP_TEXT, MLP)
    np.savez("data.npz", x=X, y=Y)


def write_model(text, weights):
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.save(model, "model.onnx")


def weights_of(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def run_saved(path, **feeds):
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path).run(None, feeds)


def read_log(path="log.jsonl"):
    with open(path) as log:
        return [json.loads(line) for line in log]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


TRAIN = "train model.onnx --data data.npz --log log.jsonl --output tuned.onnx"


@pytest.fixture
def train(cotan):
    return lambda flags, status=0: cotan(*f"{TRAIN} {flags}".split(), status=status)


def muon(lr):
    def numbers(weights):
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), weights)

    matrices = optax.chain(
        optax.trace(0.95, nesterov=True),
        optax.contrib.scale_by_muon(beta=0.0, nesterov=False, eps=1e-7, weight_dimension_numbers=numbers),
        optax.scale(0.2 * 16**0.5),
        optax.add_decayed_weights(0.01),
        optax.scale(-lr),
    )
    parts = {"muon": matrices, "adamw": optax.adamw(lr, weight_decay=0.01)}
    return optax.multi_transform(parts, {name: "muon" if value.ndim == 2 else "adamw" for name, value in MLP.items()})


WARM_COSINE = optax.join_schedules([lambda step: 0.02 * (step + 1) / 5, optax.cosine_decay_schedule(0.02, 45)], [5])
OPTIMIZERS = {
    "sgd --lr 0.2": optax.sgd(0.2),
    "sgd --lr 0.05 --momentum 0.9": optax.sgd(0.05, 0.9),
    "sgd --lr 0.05 --momentum 0.9 --nesterov --weight-decay 0.1": optax.chain(
        optax.add_decayed_weights(0.1), optax.sgd(0.05, 0.9, nesterov=True)
    ),
    "adam --lr 0.02 --weight-decay 0.1": optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.02)),
    "adamw --lr 0.02": optax.adamw(0.02, weight_decay=0.01),
    "adamw --lr 0.02 --weight-decay 0.5 --clip 0.3 --warmup 5 --schedule cosine": optax.chain(
        optax.clip_by_global_norm(0.3), optax.adamw(WARM_COSINE, weight_decay=0.5)
    ),
    "adamw --lr 0.02 --lr-for ?2=0.05 --weight-decay 0.5 --weight-decay-for b*=0": optax.multi_transform(
        {name: optax.adamw(0.05 if "2" in name else 0.02, weight_decay=0.5 * ("w" in name)) for name in MLP},
        {name: name for name in MLP},
    ),
    "lion --lr 0.01 --weight-decay 0.1": optax.lion(0.01, weight_decay=0.1),
    "muon --lr 0.03": muon(0.03),
}


@jax.jit
@jax.value_and_grad
def mlp_loss(w, x, y):
    return cross_entropy(jax.numpy.tanh(x @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"], y)


@pytest.mark.parametrize("flags", OPTIMIZERS)
def test_fifty_steps_follow_optax(train, flags):
    train(f"--target y --batch 8 --epochs 10 --no-shuffle --optimizer {flags}")
    weights, state, losses = MLP, OPTIMIZERS[flags].init(MLP), []
    update = jax.jit(OPTIMIZERS[flags].update)
    for step in range(50):
        rows = slice(step % 5 * 8, step % 5 * 8 + 8)
        loss, gradients = mlp_loss(weights, X[rows], Y[rows])
        updates, state = update(gradients, state, weights)
        weights = optax.apply_updates(weights, updates)
        losses.append(loss)
    assert [line["step"] for line in read_log()] == list(range(1, 51))
    np.testing.assert_allclose([line["loss"] for line in read_log()], losses, atol=1e-4)
    for name, value in weights_of("tuned.onnx").items():
        np.testing.assert_allclose(value, weights[name], atol=1e-3)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Lion", "Muon"])
def test_the_package_has_the_commands_default_rate(train, name):
    train(f"--target y --optimizer {name.lower()}")
    assert read_log()[0]["lr"] == getattr(importlib.import_module("cotan"), name)().lr


def test_a_gradient_that_is_not_finite_costs_one_step(train):
    np.savez("data.npz", x=np.where(X.max() == X, np.inf, X), y=Y)  # tanh keeps the loss finite
    assert "skipped: a gradient is not finite" in train("--target y").stderr
    assert all(
        np.isfinite(value).all() and (value != MLP[name]).any() for name, value in weights_of("tuned.onnx").items()
    )


def test_a_batch_1_classifier_trains_its_weights_alone_and_on_its_logits(train):
    text = """classifier (float[1, 6] x) => (float[1, 3] probabilities) {
        centred = Sub(x, mean)
        h = Gemm(centred, w1, b1)
        normed = BatchNormalization(h, gamma, beta, running_mean, running_var)
        logits = Gemm(normed, w2, b2)
        probabilities = Softmax(logits)
    }"""
    fixed = {"mean": normal(6), "running_mean": normal(16), "running_var": np.exp(normal(16))}
    write_model(text, MLP | fixed | {"gamma": np.exp(normal(16)), "beta": normal(16)})
    for flags, changed in [("", []), ("--update-statistics", ["running_mean", "running_var"])]:
        result = json.loads(train(f"--target y --eval data.npz --batch 16 --epochs 4 --lr 0.02 --json {flags}").stdout)
        assert result["trained"] == ["b1", "b2", "beta", "gamma", "w1", "w2"]
        assert [name for name in fixed if (weights_of("tuned.onnx")[name] != fixed[name]).any()] == changed
        logits = np.log(np.concatenate([run_saved("tuned.onnx", x=row[None])[0] for row in X]))
        last = result["epochs"][-1]
        assert last["eval_loss"] == pytest.approx(float(cross_entropy(logits, Y)), abs=1e-5)
        assert last["eval_accuracy"] == pytest.approx((logits.argmax(1) == Y).mean())
        assert last["eval_loss"] < result["before"]["eval_loss"]


def test_a_language_model_gets_its_absent_inputs_and_keeps_its_cache(train):
    text = """lm (int64[B, S] input_ids, int64[B, T] attention_mask, int64[B, S] position_ids,
                  int64[B, S] token_type_ids, float[B, P, 8] past) => (float[B, S, 11] logits, float[B, T, 8] present) {
        words = Gather(embedding, input_ids)
        places = Gather(positions, position_ids)
        kinds = Gather(types, token_type_ids)
        x = Sum(words, places, kinds)
        present = Concat<axis = 1>(past, x)
        mixed = MatMul(x, mix)
        hidden = Tanh(mixed)
        logits = MatMul(hidden, head)
    }"""
    sizes = {"embedding": (11, 8), "positions": (9, 8), "types": (2, 8), "mix": (8, 8), "head": (8, 11)}
    weights = {name: normal(*shape) for name, shape in sizes.items()}
    write_model(text, weights)
    model = onnx.load("model.onnx")
    model.graph.input[4].name = model.graph.node[4].input[0] = "past_key_values.0.key"
    onnx.save(model, "model.onnx")
    ids = (RANDOM.integers(11, size=(10, 1)) + np.arange(6)) % 11
    mask = (np.arange(6) >= np.arange(10)[:, None] % 3).astype(np.int64)
    np.savez("data.npz", input_ids=ids.astype(np.int32), attention_mask=mask)

    run = train("--loss next-token --eval data.npz --lora 2 --lr 0.05 --batch 4 --epochs 5 --json")
    assert all(name in run.stderr for name in ["past_key_values", "position_ids", "token_type_ids"])
    assert [name for name in sizes if (weights_of("tuned.onnx")[name] != weights[name]).any()] == ["mix"]
    feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)}
    feeds |= {"token_type_ids": 0 * ids, "past_key_values.0.key": normal(10, 2, 8)}
    logits, present = run_saved("tuned.onnx", **feeds)
    counted = mask[:, :-1] == 1
    expected = cross_entropy(logits[:, :-1][counted], ids[:, 1:][counted])
    assert json.loads(run.stdout)["epochs"][-1]["eval_loss"] == pytest.approx(float(expected), abs=1e-5)
    assert present.shape == (10, 8, 8)


def test_a_new_head_replaces_the_last_layer(train):
    np.savez("data.npz", x=X, y=X[:, :5].argmax(1))
    result = json.loads(train("--target y --new-head 5 --train-only b1 --eval data.npz --lr 0.1 --json").stdout)
    assert result["trained"] == ["b1", "new_head.bias", "new_head.weight"]
    assert "w2" not in weights_of("tuned.onnx")
    expected = cross_entropy(run_saved("tuned.onnx", x=X)[0], X[:, :5].argmax(1))
    assert result["epochs"][0]["eval_loss"] == pytest.approx(float(expected), abs=1e-5)

    os.replace("tuned.onnx", "model.onnx")  # once saved, it is a layer like any other
    assert json.loads(train("--target y --train-only b1 --json").stdout)["trained"] == ["b1"]
    train("--target y --new-head 7")
    assert run_saved("tuned.onnx", x=X)[0].shape == (40, 7)


@pytest.mark.parametrize("pool", ["", "--pool first"])
def test_a_new_head_is_appended_to_an_encoder(train, pool):
    text = """encoder (int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, S, 8] hidden) {
        words = Gather(embedding, input_ids)
        hidden = Tanh(words)
    }"""
    write_model(text, {"embedding": normal(11, 8)})
    ids, mask = RANDOM.integers(11, size=(12, 5)), np.tile([1, 1, 1, 0, 0], (12, 1))
    np.savez("data.npz", input_ids=ids, attention_mask=mask, y=ids[:, 0] % 2)
    result = json.loads(train(f"--target y --new-head 2 --eval data.npz --lr 0.1 --epochs 3 --json {pool}").stdout)
    (logits,) = run_saved("tuned.onnx", input_ids=ids[:, :3], attention_mask=mask[:, :3])
    assert result["epochs"][-1]["eval_loss"] == pytest.approx(float(cross_entropy(logits, ids[:, 0] % 2)), abs=1e-5)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes_to_the_same_bits(train, command, stop):
    np.savez("data.npz", x=np.tile(X, (100, 1)), y=np.tile(Y, 100))
    flags = "--target y --batch 3 --lr 0.01 --checkpoint run"
    words = [command, *f"{TRAIN} {flags} --epochs 1000000 --checkpoint-every 0.005".split()]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not os.path.exists("run/checkpoint.safetensors"):
            time.sleep(0.002)
        process.send_signal(stop)
        errors = process.communicate()[1]
    if stop == signal.SIGINT:
        assert (process.returncode, "interrupted" in errors) == (1, True)
    with safetensors.safe_open("run/checkpoint.safetensors", "numpy") as checkpoint:
        epochs = json.loads(checkpoint.metadata()["position"])["run"]["epoch"] + 2

    assert "resuming" in train(f"{flags} --epochs {epochs}").stdout
    resumed, resumed_log = onnx.load("tuned.onnx"), read_log()
    train(f"--target y --batch 3 --lr 0.01 --epochs {epochs}")
    assert resumed == onnx.load("tuned.onnx")
    assert resumed_log == read_log()
    assert "seed differs" in train(f"{flags} --epochs {epochs} --seed 1", status=1).stderr
    assert resumed_log == read_log()


def test_a_step_that_is_not_finite_is_reported_and_changes_nothing(train):
    np.savez("data.npz", x=np.where(np.arange(40)[:, None] == 39, np.nan, X), y=Y)
    assert "step 2 skipped" in train("--target y --no-shuffle --batch 20").stderr
    assert [line.get("skipped", False) for line in read_log()] == [False, True]
    after_both = onnx.load("tuned.onnx")
    np.savez("data.npz", x=X[:20], y=Y[:20])
    train("--target y --no-shuffle --batch 20")
    assert after_both == onnx.load("tuned.onnx")


@pytest.mark.parametrize(
    ("flags", "data", "status", "message"),
    [
        ("--target y", {"x": X.astype(np.uint8)}, 1, "normalise"),
        ("--target y", {"y": Y[:7]}, 1, "7 rows"),
        ("--target y", {"y": Y + 1}, 1, "out of range"),
        ("--target y", {"y": np.append(Y[:39], -1)}, 1, 'data.npz, row 39 of "y"'),
        ("--target y --loss bce", {"y": np.sign(X[:, :3])}, 1, "from 0 to 1, not -1"),
        ("--target y", {"x": X * np.nan}, 1, "every step was skipped"),
        ("--target y --lr-for w1", {}, 2, "a pattern and a number"),
        ("--target y --weight-decay-for v*=0", {}, 1, "matches no parameter"),
        ("--target y --loss mse --scores logits", {}, 2, "--scores"),
        ("--target y --loss bce --shift yes", {}, 2, "--shift needs"),
        ("--target labels", {}, 1, 'lacks the target "labels"'),
        ("--target y --loss mse", {}, 1, "the model's output is [32,3]"),
        ("--target y --train-only nothing*", {}, 1, "matches no parameter"),
        ("--target y --pool mean", {}, 2, "needs --new-head"),
        ("--target y --lr fast", {}, 2, "--lr"),
        ("", {}, 2, "--target"),
    ],
)
def test_mistakes_are_named(train, flags, data, status, message):
    np.savez("data.npz", **({"x": X, "y": Y} | data))
    assert message in train(flags, status=status).stderr
    assert not os.path.exists("tuned.onnx")


def test_an_output_that_cannot_be_written_is_found_before_training(cotan):
    run = cotan("train", "model.onnx", "--data", "data.npz", "--target", "y", "--output", "absent/tuned.onnx", status=1)
    assert ("cannot be written" in run.stderr, run.stdout) == (True, "")


def test_a_scalar_is_trained_only_when_it_is_named(train):
    write_model("scaled (float[N, 6] x) => (float[N, 6] y) { y = Mul(x, scale) }", {"scale": np.array(2, np.float32)})
    np.savez("data.npz", x=X, target=3 * X)
    flags = "--target target --loss mse --optimizer sgd --lr 0.3 --epochs 10"
    assert "nothing to train" in train(flags, status=1).stderr
    for flag in ["--unfreeze", "--train-only"]:
        train(f"{flags} {flag} scale")
        assert weights_of("tuned.onnx")["scale"] == pytest.approx(3)


def test_the_log_never_overwrites_another_kind_of_file(cotan):
    run = cotan("train", "model.onnx", "--data", "data.npz", "--target", "y", "--log", "data.npz", status=2)
    assert "not a log" in run.stderr
    np.testing.assert_equal(np.load("data.npz")["x"], X)


def test_lora_adapts_a_projection_that_is_also_a_cache_output(train):
    text = """cached (float[N, 6] x) => (float[N, 3] logits, float[N, 16] present) {
        present = MatMul(x, w1)
        hidden = Tanh(present)
        logits = MatMul(hidden, w2)
    }"""
    write_model(text, {name: MLP[name] for name in ["w1", "w2"]})
    assert json.loads(train("--target y --lora 2 --json").stdout)["trained"] == ["w1.lora_a", "w1.lora_b"]


@pytest.mark.parametrize(
    ("ending", "size", "one_hot"),
    [
        ("Softmax<axis = 1>", 4, True),
        ("Softmax<axis = 1>", 3, False),
        ("LogSoftmax<axis = 1>", 4, True),
        ("Identity", 1, False),
    ],
)
def test_classes_on_the_channel_axis_are_found(train, ending, size, one_hot):
    w, x = normal(3, 2, 1, 1), normal(5, 2, size, size)
    write_model(
        f"seg (float[N, 2, H, W] x) => (float[N, 3, H, W] out) {{ z = Conv(x, w) out = {ending}(z) }}", {"w": w}
    )
    labels = RANDOM.integers(3, size=(5, size, size))
    np.savez(
        "data.npz", x=x, y=np.eye(3, dtype=np.float32)[labels].transpose(0, 3, 1, 2) if one_hot else labels.squeeze()
    )
    train("--target y")
    expected = cross_entropy(np.einsum("nihw,oi->nhwo", x, w[..., 0, 0]), labels)
    assert read_log()[0]["loss"] == pytest.approx(float(expected), abs=1e-5)


def test_statistics_that_share_a_tensor_with_weights_are_not_updated(train):
    text = (
        "shared (float[N, 6] x) => (float[N, 6] logits) { z = MatMul(x, w) logits = BatchNormalization(z, g, b, b, g) }"
    )
    write_model(text, {"w": normal(6, 6), "g": np.exp(normal(6)), "b": normal(6)})
    assert "share a tensor" in train("--target y --update-statistics", status=1).stderr


def test_a_checkpoint_of_a_model_that_computes_otherwise_is_refused(train):
    write_model("encoder (float[N, S, 6] x) => (float[N, S, 6] out) { z = Mul(x, g) out = Tanh(z) }", {"g": normal(6)})
    np.savez("data.npz", x=X.reshape(10, 4, 6), y=Y[:10])
    flags = "--target y --new-head 3 --checkpoint run"
    train(f"{flags} --pool mean")
    assert "the model differs" in train(f"{flags} --pool first --epochs 2", status=1).stderr
    assert "resuming" in train(f"{flags} --pool mean --epochs 2").stdout


def test_convert_writes_weights_and_gradient_graphs(cotan):
    cotan("convert", "model.onnx", "weights.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file("weights.safetensors"), MLP)
    cotan("convert", "model.onnx", "gradient.onnx", "--wrt", "x,b2")
    cotangent = normal(40, 3)
    _, dx, db2 = run_saved("gradient.onnx", x=X, d_output=cotangent)
    slope = 1 - np.tanh(X @ MLP["w1"] + MLP["b1"]) ** 2
    np.testing.assert_allclose(dx, (cotangent @ MLP["w2"].T * slope) @ MLP["w1"].T, atol=1e-5)
    np.testing.assert_allclose(db2, cotangent.sum(0), atol=1e-5)
    cotan("convert", "model.onnx", "fixed.onnx", "--shape", "x=40x6")
    assert onnxruntime.InferenceSession("fixed.onnx").get_inputs()[0].shape == [40, 6]
    np.testing.assert_allclose(run_saved("fixed.onnx", x=X)[0], run_saved("model.onnx", x=X)[0], atol=1e-5)
    assert ".onnx" in cotan("convert", "model.onnx", "model.txt", status=2).stderr


def test_the_demo_learns_and_saves_a_model_that_onnx_runtime_runs(cotan):
    with open("text.txt", "w", encoding="utf-8") as file:
        file.write("abcdé" * 100)
    result = json.loads(cotan("demo", "--text", "text.txt", "--steps", "20", "--output", "demo.onnx", "--json").stdout)
    assert "abcdéabcdé" in result["sample"]
    tokens = np.arange(3 * 64).reshape(3, 64) % 5
    np.testing.assert_equal(run_saved("demo.onnx", tokens=tokens)[0].argmax(-1), (tokens + 1) % 5)
