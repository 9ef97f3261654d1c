"""A wide output layer and its cross-entropy are one op, which trains and scores as the separate ones do."""

import cotan
import numpy as np
import pytest
from onnx_models import make_model

CLASSES, WIDTH = 1031, 32
RANDOM = np.random.default_rng(0)
TABLE, MIXER, BIAS = (RANDOM.normal(0, 0.3, shape).astype("f") for shape in [(CLASSES, WIDTH), (WIDTH, WIDTH), CLASSES])


def tied(g, x, table):
    return cotan.matmul(x, cotan.transpose(table))


def untied(g, x, table):
    return cotan.matmul(x, g.param("head", TABLE.T[::-1].copy())) + g.param("bias", BIAS)


def in_blocks(g, x, table):
    return cotan.quantized_matmul(x, g.param("codes", cotan.quantize(TABLE, "q4_0"), trainable=False), "q4_0")


HEADS = {
    "tied": tied,
    "with a bias": untied,
    "scaled": lambda *given: 0.5 * untied(*given),
    "capped": lambda *given: cotan.tanh(tied(*given) / 2) * 2,
    "in blocks": in_blocks,
}


def decoder(head, dtype="f32", ending=lambda logits: logits):
    def build(g):
        table = cotan.cast(g.param("table", cotan.Tensor(TABLE).cast(dtype)), "f32")
        embedded = cotan.gather(table, g.input("input_ids", ["rows", "places"], "i64"))
        hidden = cotan.silu(cotan.matmul(embedded, g.param("mixer", MIXER))) * embedded
        return ending(head(g, cotan.matmul(hidden, g.param("down", MIXER.T.copy())), table))

    return cotan.Func("decoder", build)


def kept_apart(logits):
    return cotan.minimum(logits, 1e30)


def chats(rows=3, places=17, ignored=0.4):
    random = np.random.default_rng(1)
    tokens = random.integers(0, CLASSES, (rows, places))
    return {"input_ids": tokens, "labels": np.where(random.random(tokens.shape) < ignored, -100, tokens)}


def trainer_of(model, smoothing=0.0, **options):
    loss = cotan.next_token_loss("labels", label_smoothing=smoothing, shift=True)
    return cotan.Trainer(model, loss, cotan.SGD(1), **{"device": "cpu"} | options)


def ops_in_step(trainer, batch):
    return [node.kind.name for node in trainer.step_graph(batch).nodes() if "CrossEntropy" in node.kind.name]


def assert_trains_alike(head, batch, dtype="f32", **options):
    fused, apart = trainer_of(decoder(head, dtype), **options), trainer_of(decoder(head, dtype, kept_apart), **options)
    assert ops_in_step(fused, batch) == ["LinearCrossEntropyBackward"]
    assert ops_in_step(apart, batch) == ["SoftmaxCrossEntropy", "SoftmaxCrossEntropyBackward"]
    for _ in range(3):
        assert fused.step(batch).loss() == pytest.approx(apart.step(batch).loss(), rel=1e-5)
    for name, expected in apart.weights().items():
        np.testing.assert_allclose(fused.weights()[name].cast("f32"), expected.cast("f32"), atol=1e-5, err_msg=name)
    assert fused.evaluate(batch).loss == pytest.approx(apart.evaluate(batch).loss, rel=1e-5, nan_ok=True)


@pytest.mark.parametrize("options", [{}, {"train_only": "mixer", "smoothing": 0.1}], ids=["trained", "frozen"])
@pytest.mark.parametrize("head", HEADS)
def test_every_kind_of_head_trains_as_the_separate_ops_do(head, options):
    assert_trains_alike(HEADS[head], chats(), **options)


@pytest.mark.parametrize("ignored", [0, 0.3, 1])
def test_any_number_of_labelled_rows_is_cut_into_chunks(ignored):
    assert_trains_alike(untied, chats(rows=5, places=157, ignored=ignored))


@pytest.mark.parametrize(
    "options", [{"lora_rank": 2}, {"lora_rank": 2, "recompute": True}, {"lora_rank": 2, "devices": ["cpu", "cpu"]}]
)
def test_a_frozen_16_bit_table_serves_lora(options):
    assert_trains_alike(tied, chats(rows=4), "bf16", **options, **({"device": "auto"} if "devices" in options else {}))


@pytest.mark.parametrize(("policy", "tolerance"), [("f32", 1e-5), ("mixed", 2e-3)])
def test_workers_that_accumulate_smoothed_losses_train_as_one_does_on_the_whole_batch(policy, tolerance):
    batch = chats(rows=8)
    batch["labels"][2:4] = -100  # all that one worker gets of the first half
    whole = trainer_of(decoder(untied, ending=kept_apart), 0.1)
    shared = trainer_of(decoder(untied), 0.1, accumulate=2, device="auto", devices=["cpu", "cpu"], policy=policy)
    for _ in range(3):
        halves = [shared.step({name: rows[at : at + 4] for name, rows in batch.items()}) for at in (0, 4)]
        assert halves[1].loss() == pytest.approx(whole.step(batch).loss(), rel=tolerance)
    for name, expected in whole.weights().items():
        np.testing.assert_allclose(shared.weights()[name], expected, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("policy", ["mixed", "mixed-bf16", "f64"])
@pytest.mark.parametrize("head", ["with a bias", "in blocks"])
def test_other_precisions_follow_f32(head, policy):
    exact, other = trainer_of(decoder(HEADS[head])), trainer_of(decoder(HEADS[head]), policy=policy)
    for _ in range(2):
        assert other.step(chats()).loss() == pytest.approx(exact.step(chats()).loss(), rel=2e-3)


def test_accuracy_counts_the_largest_logits():
    model, batch = decoder(untied), chats(ignored=0)
    best = np.argmax(model.run({"input_ids": batch["input_ids"]})[0], -1)
    batch["labels"][:, 1:] = np.where(np.arange(16) % 4 == 0, best[:, :-1], (best[:, :-1] + 1) % CLASSES)
    batch["labels"][:, 9:] = -100
    assert trainer_of(model).evaluate(batch).accuracy == 0.25


@pytest.mark.parametrize("options", [{}, {"train_only": "mixer"}], ids=["trained", "frozen"])
def test_a_label_out_of_range_fails_and_changes_nothing(options):
    trainer, batch = trainer_of(decoder(tied), **options), chats()
    batch["labels"][1, 5] = CLASSES
    with pytest.raises(cotan.Error, match="out of range"):
        trainer.step(batch).loss()
    np.testing.assert_array_equal(trainer.weights()["mixer"], MIXER)


def test_an_imported_head_is_fused_too():
    body = "x = Gather(table, input_ids) product = MatMul(x, head) y = Add(bias, product)"
    stored = {"table": TABLE, "head": TABLE.T.copy(), "bias": BIAS}
    model = cotan.load_onnx(make_model(body, "int64[n, s] input_ids", "y", stored=stored).SerializeToString())
    assert ops_in_step(trainer_of(model), chats()) == ["LinearCrossEntropyBackward"]


def test_a_step_holds_only_some_of_the_logits():
    batch = chats(rows=8, places=512)
    assert trainer_of(decoder(tied)).prepare(batch).arena_bytes < batch["labels"].size * CLASSES * 4 / 2
