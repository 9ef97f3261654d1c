"""Folders of decoders compute what Transformers does, and are ordinary `Func`s."""

import cotan
import numpy as np
import pytest
from coreml_replay import Package
from saved_models import assert_saved_alike
from tiny_models import CASES, DECODERS, FAMILIES, GEMMA2, GPT2, LENGTH, LLAMA, PHI3, placed_tokens, plain_tokens
from tiny_models import write_folder as write
from transformers_digest import assert_as_recorded, run_in_cotan

CPU = cotan.Session("cpu", threads=1)
TOKENS, PLACED = plain_tokens("test"), placed_tokens("test")
# An emulated GPU takes many seconds to compile each of these.
DEVICES = [each.device for each in cotan.devices() if each.available and not each.emulated]


@pytest.fixture
def load(tmp_path):
    return lambda case, **options: cotan.load_model(write(case, tmp_path), **options)


def run(model, feeds, session=CPU):
    return np.asarray(model.run_on(session, feeds)[0])


def assert_close(got, want):
    np.testing.assert_allclose(got, want, 0, 1e-5 * np.abs(want).max())


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_are_those_of_transformers(name, tmp_path):
    assert_as_recorded(name, run_in_cotan(name, write(name, tmp_path)))


def test_the_digest_notices_one_wrong_element(tmp_path):
    results = run_in_cotan("llama", write("llama", tmp_path))
    for key in ["logits", "model.layers.1.mlp.up_proj.weight"]:
        wrong = results[key].copy()
        wrong.flat[77] += 0.05 * wrong.std()
        with pytest.raises(AssertionError):
            assert_as_recorded("llama", results | {key: wrong})


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("name", ["gemma2", "phi3-partial", "gpt2-padded"])
def test_every_device_agrees(name, device, tmp_path):
    assert_as_recorded(name, run_in_cotan(name, write(name, tmp_path), device))


@pytest.mark.parametrize("name", ["llama-smol", "llama-stored-copy", "gpt2-original"])
def test_parameters_keep_the_names_and_types_of_the_file(name, load):
    params = load(name).graph(TOKENS).params()
    assert params.keys() == DECODERS[name].tensors().keys()
    assert {param.value.dtype for param in params.values()} == {cotan.DType[DECODERS[name].dtype]}


def test_a_tied_table_may_be_stored_as_the_head(load):
    tied = LLAMA.with_config(tie_word_embeddings=True)
    expected = run(load(tied), TOKENS)
    rest = {name: shape for name, shape in tied.shapes(tied.config).items() if "embed" not in name}
    table = {"lm_head.weight": tied.tensors()["model.embed_tokens.weight"]}
    assert_close(run(load(tied.but(shapes=lambda _: rest, leftovers=lambda _: table)), TOKENS), expected)


def test_the_mask_and_the_positions_are_optional_and_never_ignored(load):
    model = load("llama")
    inputs = [(spec.name, spec.is_optional) for spec in model.inputs()]
    assert inputs == [("input_ids", False), ("attention_mask", True), ("position_ids", True)]
    with pytest.raises(cotan.Error, match="attention_mask"):
        CPU.compile(model.graph(TOKENS)).run(TOKENS | {"attention_mask": PLACED["attention_mask"]})


@pytest.mark.parametrize("name", FAMILIES)
def test_a_row_that_is_padded_on_the_left_gives_what_it_does_alone(name, load):
    model = load(name)
    assert_close(run(model, PLACED)[:1, 3:], run(model, {"input_ids": PLACED["input_ids"][:1, 3:].copy()}))


def test_a_sequence_past_the_table_of_positions_is_refused(load):
    with pytest.raises(cotan.Error, match="has 12 positions, but the model has embeddings for only 8"):
        run(load(GPT2.with_config(n_positions=8)), TOKENS)


def test_hidden_states_are_labelled(load):
    tensors = LLAMA.tensors()
    model = load(LLAMA).with_outputs(["hidden_states.0", "hidden_states.2", "last_hidden_state", "logits"])
    first, last, same, logits = map(np.asarray, model.run_on(CPU, TOKENS))
    np.testing.assert_array_equal(first, tensors["model.embed_tokens.weight"][TOKENS["input_ids"]])
    np.testing.assert_array_equal(last, same)
    assert_close(last @ tensors["lm_head.weight"].T, logits)


@pytest.mark.parametrize("name", ["gemma2", "gpt2"])
def test_vmap_maps_batches(name, load):
    model = load(name)
    mapped = run(model.vmap(list(PLACED)), {key: value[:, None] for key, value in PLACED.items()})
    assert_close(mapped[:, 0], run(model, PLACED))


@pytest.mark.parametrize("name", ["llama-smol", "gemma2", "phi3-partial", "gpt2"])
def test_a_saved_model_keeps_its_axes_dynamic(name, load):
    shorter = {key: value[1:, :5].copy() for key, value in PLACED.items()}
    assert_saved_alike(load(name), PLACED, shorter)


@pytest.mark.parametrize("fed", [[], ["model.norm.weight"]])
def test_core_ml_takes_bf16_weights_stored_or_fed(fed, load, tmp_path):
    model, tensors = load("llama-smol"), DECODERS["llama-smol"].tensors()
    cotan.save_coreml(model.graph(PLACED), tmp_path / "model.mlpackage", inputs=fed)
    found = Package(tmp_path / "model.mlpackage").run(PLACED | {name: tensors[name] for name in fed})
    assert_close(found["logits"], run(model, PLACED))


@pytest.mark.parametrize("name", [*FAMILIES, "llama-smol", "llama-dynamic", "phi3-partial"])
def test_every_kind_of_device_supports_it(name, load):
    graph = load(name).graph(PLACED)
    assert [device for device in ["cuda", "gpu", "ane"] if not cotan.supports_graph(device, graph)] == []


def trainer_for(model, **options):
    return cotan.Trainer(
        model, cotan.next_token_loss("input_ids"), cotan.AdamW(lr=0.01), device="cpu", threads=1, **options
    )


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("name", ["llama-smol", "gemma2", "phi3", "gpt2"])
def test_a_trainer_teaches_all_weights_or_adapters(name, rank, load):
    trainer = trainer_for(load(name), lora_rank=rank)
    before = trainer.evaluate(PLACED).loss
    for _ in range(10):
        trainer.step(PLACED)
    assert trainer.evaluate(PLACED).loss < 0.8 * before
    tensors = DECODERS[name].tensors()
    in_layers = {key for key, values in tensors.items() if values.ndim == 2 and (".layers." in key or ".h." in key)}
    assert trainer.weights().keys() == (in_layers if rank else tensors.keys())


@pytest.mark.parametrize("name", ["llama-smol", "gemma2", "phi3", "gpt2"])
def test_adapters_learn_on_quantized_weights(name, tmp_path):
    cotan.convert_model(write(name, tmp_path, tokenizer=True), tmp_path / "model.gguf", quantize="q4_0")
    model = cotan.load_model(tmp_path / "model.gguf")
    assert any(param.value.dtype == cotan.DType.U8 for param in model.graph(PLACED).params().values())
    trainer = trainer_for(model, lora_rank=4)
    before = trainer.evaluate(PLACED).loss
    for _ in range(10):
        trainer.step(PLACED)
    after = trainer.evaluate(PLACED).loss
    assert after < 0.8 * before
    assert trainer_for(trainer.model(), lora_rank=4).evaluate(PLACED).loss == pytest.approx(after, rel=0.05)


QUIET_GPT2 = GPT2.with_config(embd_pdrop=0, attn_pdrop=0, resid_pdrop=0)


@pytest.mark.parametrize(
    ("case", "key"),
    [
        *[(QUIET_GPT2, key) for key in ["embd_pdrop", "attn_pdrop", "resid_pdrop"]],
        (GEMMA2, "attention_dropout"),
        (PHI3, "resid_pdrop"),
    ],
)
def test_dropout_acts_in_training_alone(case, key, load):
    without = trainer_for(load(case)).step(TOKENS).loss()
    trainer = trainer_for(load(case.with_config(**{key: 0.5})))
    assert trainer.evaluate(TOKENS).loss == pytest.approx(without, rel=1e-5)
    assert trainer.step(TOKENS).loss() != pytest.approx(without, rel=1e-3)


@pytest.mark.parametrize("policy", ["f32", "mixed", "mixed-bf16"])
def test_far_positions_keep_their_angles_under_every_policy(policy, load):
    """A rotation shows only differences of positions, and 16 bits cannot tell these apart."""
    model, near = load("llama"), np.tile(np.arange(LENGTH), (2, 1))
    far = run(model, TOKENS | {"position_ids": near + 100_000}, cotan.Session("cpu", threads=1, policy=policy))
    assert np.abs(far - run(model, TOKENS)).max() < 0.1


def test_a_new_head_pools_the_real_positions(load):
    model = cotan.with_new_head(load("qwen3"), 3, pooling="mean")
    alone = run(model, {"input_ids": PLACED["input_ids"][:1, 3:].copy()})
    assert alone.shape == (1, 3)
    assert_close(run(model, PLACED)[:1], alone)
