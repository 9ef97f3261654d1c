"""Each job of `cotan train` end to end, on tiny seeded models: from the command, from Python and from C++."""

import json
import os
import re
import shlex
import shutil
import subprocess
import threading
from pathlib import Path

import cotan as package
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import tiny_jobs
from test_ranks import LAUNCH
from tiny_jobs import ANSWER, QUESTION, TOPICS

CPU = {"device": "cpu", "threads": 1}
CHATS = "smol-q4_0.gguf --data chats.jsonl"
REVIEWS = "bert --data reviews.csv --text review --target topic"
QUICK = "--lr 3e-3 --epochs 6"  # random weights have more to learn than published ones


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    tiny_jobs.write_q4_decoder(folder / "smol-q4_0.gguf")
    tiny_jobs.write_text_encoder(folder / "bert")
    tiny_jobs.write_picture_encoder(folder / "dinov2")
    tiny_jobs.write_chats(folder / "chats.jsonl")
    tiny_jobs.write_reviews(folder / "reviews.csv")
    tiny_jobs.write_photos(folder / "photos")
    return folder


@pytest.fixture(autouse=True)
def folder(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(cotan):
    return lambda line, status=0: cotan(*shlex.split(line), "--device", "cpu", "--threads", 1, status=status)


@pytest.fixture
def answer(run):
    return lambda line: json.loads(run(f"{line} --json").stdout)


def tune(model, data, **options):
    return package.train(package.load_pipeline(model), data, **CPU | options)


def tune_topics(**options):
    return tune("bert", "reviews.csv", **{"text": "review", "target": "topic"} | options)


def recipe_of(model, data, **options):
    """It stops after a step."""
    stop = threading.Event()
    return tune(model, data, stop=stop, on_step=lambda _: stop.set(), **options).report


def test_chats_teach_an_answer_over_4_bit_weights(run, answer):
    done = run(f"train {CHATS} --lora 8 --adapter-output tuned.gguf --output merged.gguf")
    assert "12 to train on, and 0 held out" in done.stdout and "█" in done.stdout and "too few" in done.stderr
    for model in "smol-q4_0.gguf --adapter tuned.gguf", "merged.gguf":
        assert answer(f"generate {model} '{QUESTION}'")["text"] == ANSWER

    tuning = tune("smol-q4_0.gguf", "chats.jsonl", lora_rank=8)
    package.save_adapter(tuning.adapter(), tuning.untrained(), "python.gguf")
    assert Path("python.gguf").read_bytes() == Path("tuned.gguf").read_bytes()

    assert (
        "would overwrite --adapter" in run(f"train {CHATS} --adapter tuned.gguf --output tuned.gguf", status=2).stderr
    )
    further = answer(f"train {CHATS} --adapter tuned.gguf --epochs 1 --adapter-output further.gguf")
    assert further["epochs"][0]["loss"] < tuning.report.epochs[0].loss / 4


def test_a_spreadsheet_makes_a_classifier(run, answer):
    result = answer(f"train {REVIEWS} {QUICK} --output topics.onnx")
    assert (result["job"], result["examples"], result["held_out"], result["worse"]) == ("classes", 81, 9, False)
    assert result["classes"] == [{"label": topic, "examples": 3, "precision": 1, "recall": 1} for topic in TOPICS]
    assert answer("predict topics.onnx --text 'The parcel never came'")["predictions"][0]["label"] == "delivery"

    tuning = tune_topics(lr=3e-3, epochs=6)
    package.save_pipeline(tuning.model(), "python.onnx")
    assert Path("python.onnx").read_bytes() == Path("topics.onnx").read_bytes()
    assert tuning.report.after.loss == result["after"]["eval_loss"]


def test_folders_of_pictures_make_a_small_classifier(run, answer):
    done = run("train dinov2 --data photos/ --output birds.onnx")
    assert "random crops" in done.stdout and re.search(r"100.0% +100.0% +\d+  robin", done.stdout)
    run("convert birds.onnx birds-int8.onnx --quantize int8 --data photos/")
    assert answer("eval birds-int8.onnx --data photos/")["accuracy"] == 1
    tune("dinov2", "photos", output="python.onnx")
    assert Path("python.onnx").read_bytes() == Path("birds.onnx").read_bytes()


def test_texts_predict_numbers_in_their_own_units(answer):
    assert (
        answer(f"train bert --data reviews.csv --text review --target stars --loss mse {QUICK} --output stars/")["job"]
        == "numbers"
    )
    assert answer("predict stars --text 'it was broken'")["predictions"][0]["values"] == [pytest.approx(120, abs=3)]
    tuning = tune_topics(target="stars", loss="mse", lr=3e-3, epochs=6)
    assert package.predict(tuning.model(), "the parcel came").values == [pytest.approx(100, abs=3)]


@pytest.mark.filterwarnings("ignore:the model ends worse")
@pytest.mark.parametrize(("shift", "keeps_head"), [(0, True), (-600, False)])
def test_a_head_for_numbers_is_kept_only_for_a_column_in_its_units(shift, keeps_head):
    tune_topics(target="stars", loss="mse", epochs=1, output="stars")
    rows = [[f"the {word}", shift + 100 + 2.5 * index] for index, word in enumerate(tiny_jobs.FILLERS)]
    tiny_jobs.write_table("scores.csv", ["review", "score"], rows)
    tuning = tune("stars", "scores.csv", text="review", target="score", epochs=1, output="scores")
    assert (not tuning.report.new_params) == keeps_head
    assert package.predict(package.load_pipeline("scores"), "the parcel").values == [pytest.approx(shift + 110, abs=10)]


def test_a_model_that_was_just_tuned_on_a_table_takes_tensors_in_their_own_units():
    x, slope = np.random.default_rng(0).normal(50, 10, (64, 2)).astype("f"), np.float32([[3], [-1]])
    tiny_jobs.write_table("houses.csv", ["area", "age", "price"], np.hstack([x, x @ slope]).tolist())
    np.savez("houses.npz", x=x, y=x @ slope)
    package.save_onnx(package.Func("m", lambda g: g.input("x", ["n", 2]) @ g.param("w", 0 * slope)), "linear.onnx")
    first = tune("linear.onnx", "houses.csv", target="price", lr=0.05, epochs=20, keep="last")
    again = package.train(first.model(), "houses.npz", target="y", loss="mse", epochs=1, output="again.onnx", **CPU)
    assert again.report.losses[0] < 1
    (prices,) = onnxruntime.InferenceSession("again.onnx").run(None, {"x": x})
    np.testing.assert_allclose(prices, x @ slope, atol=1)


def test_pairs_draw_matching_texts_together(answer):
    random = np.random.default_rng(0)
    rows = [[tiny_jobs.sentence(random, word) for word in words] for words in 20 * list(TOPICS.values())]
    tiny_jobs.write_table("pairs.csv", ["query", "match"], rows)
    answer(f"train bert --data pairs.csv --text query,match --loss contrastive {QUICK} --batch 6 --output matcher")
    tuning = tune("bert", "pairs.csv", text=["query", "match"], loss="contrastive", lr=3e-3, epochs=6, batch=6)
    for model in package.load_pipeline("matcher"), tuning.model():
        vectors = np.array([[package.predict(model, f"it was {w}").values for w in words] for words in TOPICS.values()])
        vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
        assert (vectors[:, 0] @ vectors[:, 1].T).argmax(1).tolist() == [0, 1, 2]


def test_a_classifiers_scores_are_not_taken_for_an_embedding(run):
    run(f"train {REVIEWS} --epochs 1 --output topics.onnx")
    tiny_jobs.write_table("pairs.csv", ["query", "match"], TOPICS.values())
    done = run("train topics.onnx --data pairs.csv --text query,match", status=1)
    assert "a model without a head" in done.stderr


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_table_of_numbers_feeds_a_model_in_the_units_that_suit_it(run, is_trained):
    x, slope = np.random.default_rng(0).normal([50, 0], [10, 0.1], (200, 2)), np.float32([[2], [100]])
    tiny_jobs.write_table("houses.csv", ["area", "tilt", "price"], np.hstack([x, x @ slope]).tolist())
    weight = slope * 0.98 if is_trained else np.float32([[0.1], [-0.2]])
    linear = package.Func("linear", lambda g: g.input("x", ["batch", 2]) @ g.param("w", weight))
    package.save_onnx(linear, "linear.onnx")
    done = run("train linear.onnx --data houses.csv --target price --output tuned.onnx")
    assert ("own units" in done.stderr) == is_trained
    tune("linear.onnx", "houses.csv", target="price", output="python.onnx")
    assert Path("python.onnx").read_bytes() == Path("tuned.onnx").read_bytes()
    (prices,) = onnxruntime.InferenceSession("tuned.onnx").run(None, {"x": np.float32(x)})
    np.testing.assert_allclose(prices, x @ slope, atol=1)


def test_a_sigmoid_that_cannot_reach_the_numbers_is_replaced():
    x = np.random.default_rng(0).normal(size=(100, 2))
    prices = 3e5 + 5e4 * x[:, 0]
    tiny_jobs.write_table("houses.csv", ["a", "b", "price"], np.column_stack([x, prices]).tolist())

    def network(graph):
        hidden = graph.input("x", ["batch", 2]) @ graph.param("first", np.eye(2, dtype="f"))
        return package.sigmoid(hidden @ graph.param("last", np.float32([[0.1], [-0.2]])))

    package.save_onnx(package.Func("network", network), "model.onnx")
    tune("model.onnx", "houses.csv", target="price", output="tuned.onnx")
    (answers,) = onnxruntime.InferenceSession("tuned.onnx").run(None, {"x": np.float32(x)})
    np.testing.assert_allclose(answers[:, 0], prices, atol=0.1 * prices.std())


@pytest.mark.parametrize("base", ["plain.onnx", "tuned.onnx"])
def test_an_adapter_gives_numbers_in_their_own_units_whether_or_not_its_base_knew_them(base):
    random = np.random.default_rng(0)
    x, first, last = random.normal(50, 10, (40, 2)), *(random.normal(size=s).astype("f") for s in [(2, 8), (8, 1)])
    tiny_jobs.write_table("houses.csv", ["area", "age", "price"], np.hstack([x, 1000 + x @ [[3], [-1]]]).tolist())

    def build(g):
        return package.relu(g.input("x", ["batch", 2]) @ g.param("fc1.weight", first)) @ g.param("fc2.weight", last)

    package.save_onnx(package.Func("layers", build), "plain.onnx")
    tune("plain.onnx", "houses.csv", target="price", epochs=2, output="tuned.onnx")
    tuning = tune(base, "houses.csv", target="price", epochs=2, lora_rank=2, adapter_output="adapter", keep="last")
    adapted = package.load_pipeline(base, adapter="adapter")
    package.save_pipeline(adapted, "merged.onnx")
    rows = package.load_examples("houses.csv", tuning.model(), is_for_evaluation=True)
    prices = [each.values for each in package.predict(tuning.model(), rows)]
    np.testing.assert_allclose([each.values for each in package.predict(adapted, rows)], prices, rtol=1e-5)
    (merged,) = onnxruntime.InferenceSession("merged.onnx").run(None, {"x": np.float32(x)})
    np.testing.assert_allclose(merged, prices, rtol=1e-5)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["smol-q4_0.gguf", "chats.jsonl", "tuned.gguf", QUESTION], ANSWER),
        (["bert", "reviews.csv", "topics.onnx", "The parcel never came", "review", "topic"], "delivery"),
        (["dinov2", "photos", "birds.onnx", "photos/robin/0.jpg"], "robin"),
    ],
)
def test_the_example_program_does_the_jobs(command, words, expected):
    assert subprocess.check_output([command.parent / "tune", *words], text=True).endswith(f"answer: {expected}\n")


def test_the_recipe_follows_the_data_and_each_option_replaces_only_its_part():
    def recipe(count, **options):
        tiny_jobs.write_reviews("reviews.csv", count)
        return recipe_of("bert", "reviews.csv", text="review", target="topic", **options).recipe

    head = {"classifier.weight": 1e-3, "classifier.bias": 1e-3}
    usual = package.Recipe(3, 16, "adamw", 5e-5, head, 0.01, 34, package.Decay.Linear, 1, 0.1, package.Keep.Best)
    assert recipe(2000) == usual
    assert recipe(60) == usual._replace(epochs=20, batch=8, warmup_steps=3, keep=package.Keep.Last)
    assert recipe(2000, epochs=1, clip_norm=0, decay="constant") == usual._replace(epochs=1, clip_norm=0, decay=None)
    assert recipe(2000, lr=0.1) == usual._replace(lr=0.1, lr_for={})
    assert recipe(2000, lora_rank=2) == usual._replace(lr=5e-4)


@pytest.mark.filterwarnings("ignore:the model ends worse")
def test_norms_and_biases_are_spared_the_decay():
    def weights(decay):
        tune_topics(epochs=1, batch=90, lr=0.01, weight_decay=decay, output=f"{decay}.safetensors")
        return safetensors.numpy.load_file(f"{decay}.safetensors")

    plain, decayed = weights(0), weights(1)
    assert {name for name in plain if (plain[name] != decayed[name]).any()} == {n for n in plain if plain[n].ndim > 1}


@pytest.mark.filterwarnings("ignore:the model ends worse")
def test_the_models_dropout_acts_unless_it_is_turned_off():
    def first_loss(**options):
        report = tune_topics(epochs=1, batch=90, eval="reviews.csv", **options).report
        return report.losses[0] == pytest.approx(report.before.loss, abs=1e-5)

    assert (first_loss(), first_loss(dropout=False)) == (False, True)


@pytest.mark.parametrize(("answers", "held_out"), [(60, 0), (3, 3)])
def test_no_answer_is_held_out_that_is_taught_only_once(answers, held_out):
    tiny_jobs.write_chats(Path("chats.jsonl"), {f"Code {n}?": str(n % answers) for n in range(60)}, repeats=1)
    report = recipe_of("smol-q4_0.gguf", "chats.jsonl", lora_rank=2)
    assert (report.held_out, report.recipe.keep) == (held_out, package.Keep.Last)


def write_contrary_reviews():
    text = Path("reviews.csv").read_text()
    Path("contrary.csv").write_text(
        re.sub(",(price|quality),", lambda m: ",price," if m[1] != "price" else ",quality,", text)
    )


def test_the_best_epoch_is_saved_unless_the_last_is_asked_for(answer):
    write_contrary_reviews()
    for keep in "best", "last":
        result = answer(
            f"train {REVIEWS} {QUICK} --eval contrary.csv --output t.onnx" + " --keep last" * (keep == "last")
        )
        best = min(result["epochs"], key=lambda epoch: (-epoch["eval_accuracy"], epoch["eval_loss"]))
        kept = best if keep == "best" else result["epochs"][-1]
        assert (result["kept_epoch"], best["epoch"] < 6) == (kept["epoch"], True)
        assert answer("eval t.onnx --data contrary.csv")["loss"] == pytest.approx(kept["eval_loss"], abs=1e-4)


def test_a_run_that_ends_worse_says_so(run):
    done = run(f"train {REVIEWS} --lr 30 --epochs 1 --json")
    assert json.loads(done.stdout)["worse"] and "worse than it began" in done.stderr.splitlines()[-1]
    assert done.stderr.index("will save nothing") < done.stderr.index("epoch 1")
    with pytest.warns(RuntimeWarning, match="worse than it began"):
        tune_topics(lr=30, epochs=1)


@pytest.mark.parametrize("step", [5, 12])
@pytest.mark.filterwarnings("ignore:the model ends worse")
def test_a_stopped_job_resumes_to_the_same_bits(run, step):
    write_contrary_reviews()
    stop = threading.Event()
    options = {"lr": 3e-3, "epochs": 3, "eval": "contrary.csv"}
    stopped = tune_topics(
        **options, checkpoint="run", output="resumed.onnx", stop=stop, on_step=lambda at: at.step == step and stop.set()
    )
    assert not stopped.report.is_finished and not os.path.exists("resumed.onnx")
    words = f"train {REVIEWS} --lr 3e-3 --epochs 3 --eval contrary.csv --checkpoint run --output resumed.onnx"
    assert f"resuming after step {step}" in run(words).stdout
    tune_topics(**options, output="calm.onnx")
    assert Path("resumed.onnx").read_bytes() == Path("calm.onnx").read_bytes()
    assert "without dropout" in run(f"{words} --no-dropout", status=1).stderr


def test_a_job_that_is_terminated_keeps_its_adapter(command):
    os.mkfifo("log")
    words = f"train {CHATS} --lora 2 --epochs 10000 --device cpu --threads 1 --log log --adapter-output tuned.gguf"
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([command, *words.split()], text=True, **pipes) as process, open("log") as log:
        log.readline()
        process.terminate()
        log.read()
        (rescued,) = re.findall(r"The tuned adapter is in (tuned\.step-\d+\.gguf)", process.stderr.read())
    assert process.returncode == 1 and package.load_pipeline("smol-q4_0.gguf", adapter=rescued).is_decoder()


def test_an_output_that_fails_costs_neither_itself_nor_the_other():
    os.mkdir("gone")
    outputs = {"adapter_output": "gone/adapter", "output": "merged.gguf"}
    with pytest.raises(package.Error, match=r"The tuned adapter is in adapter\.step-3"):
        tune(
            "llama",
            "chats.jsonl",
            lora_rank=2,
            epochs=1,
            on_epoch=lambda _: Path("gone").rmdir() or Path("gone").touch(),
            **outputs,
        )
    package.load_pipeline("llama", adapter="adapter.step-3")
    assert package.load_pipeline("merged.gguf").is_decoder()


def test_ranks_do_a_job_as_one_worker_would(command, answer):
    line = f"train {REVIEWS} --epochs 2 --no-dropout --keep best"
    words = f"{line} --device cpu --threads 1 --output ranks.onnx --json".split()
    together = json.loads(subprocess.check_output([*LAUNCH, "-n", "2", command, *words], timeout=120))
    alone = answer(line)
    assert len(together["workers"]) == 2 and together["after"] == pytest.approx(alone["after"], abs=1e-4)
    assert together["classes"] == alone["classes"] and os.path.exists("ranks.onnx")


def test_a_head_can_be_asked_for(answer):
    assert (
        "new_head.weight"
        in answer(f"train {REVIEWS} --epochs 1 --lora 2 --new-head 3 --pool mean --output t.onnx")["trained"]
    )
    assert answer("predict t.onnx --text parcel")["predictions"][0]["label"] in TOPICS


@pytest.mark.parametrize("job", [f"{REVIEWS} --pool first", "bert --data tokens.npz --target y"])
def test_a_head_that_no_adapter_can_bring_is_refused_before_the_first_step(run, job):
    np.savez("tokens.npz", input_ids=np.arange(36).reshape(6, 6), y=np.arange(6) % 3)
    done = run(f"train {job} --new-head 3 --lora 2 --adapter-output adapter", status=1)
    assert ("save the whole" in done.stderr, done.stdout) == (True, ""), done.stderr


def test_labels_are_printed_as_text(run):
    Path("reviews.csv").write_text(Path("reviews.csv").read_text().replace("price", "\x1b[2J{}%s"))
    done = run(f"train {REVIEWS} --epochs 1")
    assert "\x1b" not in done.stdout + done.stderr and done.stdout.count("\\x1b[2J{}%s") == 2


@pytest.mark.parametrize("output", ["tuned.onnx", "tuned.gguf", "tuned/"])
def test_a_decoder_that_was_tuned_on_tensors_keeps_its_tokenizer(cotan, answer, output):
    np.savez("tokens.npz", input_ids=np.arange(120).reshape(10, 12))
    result = answer(f"train llama --data tokens.npz --loss next-token --eval-split 0.2 --keep best --output {output}")
    assert (result["job"], result["examples"], result["held_out"], result["recipe"]["clip"]) == (None, 8, 2, 0)
    assert cotan("tokenize", output, "reviews.csv").stdout == cotan("tokenize", "llama", "reviews.csv").stdout


def test_tensors_are_named_by_their_own_rows_and_few_labels_are_remarked_on(run):
    labels = np.arange(20) % 2
    package.save_onnx(
        package.Func("wide", lambda g: g.input("x", ["n", 2]) @ g.param("w", np.ones((2, 9), "f"))), "wide.onnx"
    )
    np.savez("data.npz", x=np.ones((20, 2)), y=labels)
    assert "give --new-head 2" in run("train wide.onnx --data data.npz --target y").stderr
    wide = package.load_model("wide.onnx")
    assert package.evaluate_tensors(wide, "data.npz", target="y", **CPU).loss == pytest.approx(np.log(9))
    assert package.holds_tensors("data.npz") and list(package.load_samples("data.npz", wide)) == ["x"]
    np.savez("data.npz", x=np.ones((20, 2)), y=np.append(labels[:19], 9))
    assert "data.npz, row 19" in run("train wide.onnx --data data.npz --target y --eval-split 0.5", status=1).stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (CHATS, 1, "add --lora 8"),
        (f"{CHATS} --adapter-output tuned.gguf", 2, "needs --lora"),
        (f"{CHATS} --lora 2 --adapter-output smol-q4_0.gguf", 2, "would overwrite the model"),
        (f"{CHATS} --lora 2 --adapter-output absent/tuned.gguf", 1, "cannot be written"),
        (f"{CHATS} --lora 2 --unfreeze '*norm*' --adapter-output tuned.gguf", 2, "cannot hold"),
        (f"{REVIEWS} --output topics.gguf", 1, "only a language model"),
        (f"{REVIEWS} --output topics.pt", 2, "for a folder"),
        (f"{REVIEWS} --output bert", 2, "would overwrite"),
        (f"{REVIEWS} --output photos", 1, "photos"),
        (f"{REVIEWS} --eval-split 1", 2, "below 1"),
        (f"{REVIEWS} --eval-split 0.2 --eval reviews.csv", 2, "not both"),
        (f"{REVIEWS} --eval-split 0 --keep best", 2, "--keep best needs"),
        (f"{REVIEWS} --eval held_out.npz", 2, "both be tensors"),
        (f"{REVIEWS} --new-head 4", 1, "has 3 classes"),
        (f"{REVIEWS} --loss bce", 2, "takes tensors"),
        ("bert --data reviews.csv --text review,topic --batch 1", 1, "raise --batch"),
        ("llama --data reviews.csv --text review --target topic --output t.gguf", 1, "say --loss next-token"),
    ],
)
def test_mistakes_are_named_before_the_first_step(run, words, status, message):
    done = run(f"train {words}", status=status)
    assert (message in done.stderr, done.stdout) == (True, ""), done.stderr


def test_python_has_the_commands_checks():
    with pytest.raises(package.Error, match="add --lora 8"):
        tune("smol-q4_0.gguf", "chats.jsonl")
    with pytest.raises(package.Error, match="would overwrite the model"):
        tune("smol-q4_0.gguf", "chats.jsonl", lora_rank=2, output="smol-q4_0.gguf")
    with pytest.raises(package.Error, match="below 1"):
        tune_topics(eval_split=1)
    with pytest.raises(TypeError, match="epoks"):
        tune_topics(epoks=1)


def test_a_program_without_a_listener_is_warned_of_cut_rows():
    with pytest.warns(RuntimeWarning) as heard:
        package.train(
            package.load_pipeline("bert"), "reviews.csv", text="review", target="topic", max_length=4, epochs=1, **CPU
        )
    assert any("cut" in str(warning.message) for warning in heard)


def test_an_adapters_head_is_trained_further(cotan):
    words = [*REVIEWS.split(), "--lora", 2, "--epochs", 1, "--device", "cpu", "--json"]
    cotan("train", *words, "--adapter-output", "first")
    assert "classifier.weight" in json.loads(cotan("train", *words, "--adapter", "first").stdout)["trained"]
