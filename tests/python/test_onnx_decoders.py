"""ONNX decoders as language models, and in a caller's own loop, against ONNX Runtime's loop."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import cotan
import numpy as np
import onnxruntime
import pytest
from onnx_decoders import (
    CONTEXT,
    ENCODED,
    HEAD_SIZE,
    HEADS,
    JOINED,
    LONG_FROM,
    VOCABULARY,
    WIDTH,
    Spelling,
    Writer,
    empty_pasts,
    feeds_for,
)
from onnx_models import make_model, normal

REFUSED = {
    "bidirectional": "is not causal: token 0 of a prompt sees those from 0 to 2",
    "alibi": "has a bias that is no mask",
    "chunks": "depends on the past's length",
    "late_window": "depends on the past's length",
    "fading": "not a past with the new token appended",
    "peeks": "is read outside its attention",
    "running_sum": "the tokens of a prompt meet in cumsum",
    "shifted_prompt": "gives the tokens of a prompt other positions",
    "one_length": "more than one length",
}
LONG = Spelling("packed", "inside", long_tables=True)
ALL = JOINED | {name: Spelling(positions="mask", oddity=name) for name in REFUSED} | {"long-tables": LONG}
SESSION = cotan.Session("cpu", threads=1)


@cache
def bytes_of(spelling):
    return Writer(spelling).model().SerializeToString()


@cache
def oracle_of(spelling):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(bytes_of(spelling), options)


def some_tokens(*shape):
    return np.random.default_rng(shape).integers(VOCABULARY, size=shape)


def tolerance_of(spelling):
    """Of the logits' scale. One code of an activation that rounds the other way shows in an 8-bit model."""
    return 2e-2 if spelling.half or spelling.weights == "int8" else 1e-4


def write(spelling, path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes_of(spelling))
    return path


def generator_of(path):
    return cotan.Generator(cotan.load_language_model(path), device=SESSION, cache_type="f32")


def assert_greedy(spelling, prompt, tokens):
    """Each token is ONNX Runtime's likeliest after those before it."""
    pasts, new = empty_pasts(spelling), list(prompt)
    while spelling.weights == "int8" and len(new) > 1:  # each token has scales of its own
        _, *pasts = oracle_of(spelling).run(None, feeds_for(spelling, [[new.pop(0)]], pasts))
    for token in tokens:
        logits, *pasts = oracle_of(spelling).run(None, feeds_for(spelling, [new], pasts))
        assert logits[0, -1].max() - logits[0, -1, token] <= tolerance_of(spelling) * np.abs(logits).max()
        new = [token]


@pytest.mark.parametrize("name", JOINED)
def test_generates_as_onnx_runtime_does_up_to_the_end_of_its_tables(name, tmp_path):
    generator = generator_of(write(JOINED[name], tmp_path / "model.onnx"))
    prompts = [some_tokens(length).tolist() for length in (11, 1, 35)]
    replies = [generator.generate(prompts[0]), *generator.generate_batch(prompts)]
    assert len(set(replies[0].tokens)) > 5, "a model that repeats one token would hide a wrong cache"
    for prompt, reply in zip([prompts[0], *prompts], replies, strict=True):
        assert len(prompt) + len(reply.tokens) == CONTEXT
        assert_greedy(JOINED[name], prompt, reply.tokens)


WITHOUT_PASTS = ["standard", "spelled", "spelled-slices", "spelled-int8", "spelled-f16", "counted-mask", "periodic"]
LAST_LOGITS = Spelling(positions="range", rotary=False, fills=True, keeps_logits=True)


@pytest.mark.parametrize("spelling", [*(JOINED[name] for name in WITHOUT_PASTS), LAST_LOGITS])
def test_a_decoder_that_takes_no_past_is_given_a_cache(spelling, tmp_path):
    generator = generator_of(write(dataclasses.replace(spelling, has_past=False), tmp_path / "model.onnx"))
    prompts = [some_tokens(length).tolist() for length in (11, 1)]
    for prompt, reply in zip(prompts, generator.generate_batch(prompts), strict=True):
        assert len(prompt) + len(reply.tokens) == CONTEXT
        assert_greedy(spelling, prompt, reply.tokens)


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        (Spelling(oddity="bidirectional"), "is not causal"),
        (Spelling(oddity="alibi"), "has a bias that is no mask"),
        (Spelling(oddity="peeks"), "the tokens of a prompt meet in reduce_sum"),
        (Spelling(oddity="long_texts"), "depends on the past's length"),
    ],
)
def test_a_decoder_that_takes_no_past_is_refused_if_a_cache_would_change_it(spelling, cause, tmp_path):
    with pytest.raises(cotan.Error, match=f"cannot generate with this model: .*{cause}"):
        cotan.load_language_model(write(dataclasses.replace(spelling, has_past=False), tmp_path / "model.onnx"))


def test_a_window_that_the_file_keeps_in_a_buffer_is_a_window_all_the_same(tmp_path):
    spelling, prompt = JOINED["genai-window"], some_tokens(7).tolist()
    generator = generator_of(write(dataclasses.replace(spelling, buffered=True), tmp_path / "model.onnx"))
    assert_greedy(spelling, prompt, generator.generate(prompt).tokens)


def test_a_text_that_outgrows_the_short_tables_takes_the_long_ones_throughout(tmp_path):
    generator = generator_of(write(LONG, tmp_path / "model.onnx"))
    for length in 3, LONG_FROM, LONG_FROM + 1:
        prompt = some_tokens(length).tolist()
        tokens = list(generator.generate(prompt, max_tokens=20).tokens)
        for done, token in enumerate(tokens):
            assert_greedy(LONG, prompt + tokens[:done], [token])


@pytest.mark.parametrize("oddity", REFUSED)
def test_a_past_that_cannot_be_joined_is_refused_with_the_cause(oddity, tmp_path):
    with pytest.raises(cotan.Error, match=f"cannot generate with this model: .*{REFUSED[oddity]}"):
        cotan.load_language_model(write(ALL[oddity], tmp_path / "model.onnx"))


def test_a_genai_folder_names_its_file_its_context_and_its_end(tmp_path):
    write(JOINED["genai-int4"], tmp_path / "net.onnx")
    write(Spelling(oddity="alibi"), tmp_path / "other.onnx")
    model = {"context_length": 24, "eos_token_id": [3, 4], "decoder": {"filename": "net.onnx", "head_size": 16}}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": model}))
    opened = cotan.load_language_model(tmp_path)
    assert (opened.context, list(opened.end_tokens)) == (24, [3, 4])

    model["decoder"]["filename"] = "../net.onnx"
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": model}))
    with pytest.raises(cotan.Error, match="within the model's folder"):
        cotan.load_model(tmp_path)


def test_a_folder_with_several_models_says_which_can_be_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 512, "eos_token_id": 7}))
    for name in "decoder_model_merged", "decoder_model", "decoder_with_past_model":
        write(JOINED["merged"], tmp_path / f"onnx/{name}.onnx")
    opened = cotan.load_language_model(tmp_path)
    assert (opened.context, list(opened.end_tokens)) == (CONTEXT, [7])

    write(JOINED["genai-int4"], tmp_path / "onnx/model_q4.onnx")
    with pytest.raises(cotan.Error, match=r"name one of them: onnx/decoder_model_merged\.onnx, onnx/model_q4\.onnx"):
        cotan.load_model(tmp_path)
    assert list(cotan.load_language_model(tmp_path / "onnx/model_q4.onnx").end_tokens) == [7]


def checked_run(model, spelling, feeds):
    outputs = [np.asarray(output) for output in model.run_on(SESSION, feeds)]
    for got, expected in zip(outputs, oracle_of(spelling).run(None, feeds), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(got, expected, 0, tolerance_of(spelling) * np.abs(expected).max())
    return outputs


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", ALL)
def test_a_loop_of_ones_own_compiles_once_if_it_can_and_is_right_either_way(name, rows):
    spelling = ALL[name]
    model, tokens = cotan.load_onnx(bytes_of(spelling)), some_tokens(rows, 15)
    _, *pasts = checked_run(model, spelling, feeds_for(spelling, tokens[:, :3], empty_pasts(spelling, rows)))
    compiled = set()
    for place in range(3, 15):
        _, *pasts = checked_run(model, spelling, feeds_for(spelling, tokens[:, place : place + 1], pasts))
        compiled.add(cotan.cache_bytes())
    assert len(compiled) == 1 or name not in JOINED


@pytest.mark.parametrize(
    "spelling",
    [
        Spelling(has_encoder=True, positions="range", rotary=False, merged=True),
        Spelling(has_encoder=True, oddity="alibi", window=5),
        Spelling(has_encoder=True, cap=1.5),
    ],
)
def test_a_loop_after_an_encoder_compiles_once_for_each_length_of_its_text(spelling):
    model, tokens = cotan.load_onnx(bytes_of(spelling)), some_tokens(2, 15)
    for source, shown in [(6, 4), (9, 9), (6, 0)]:
        encoded = {name: normal(2, HEADS, source, HEAD_SIZE, seed=seed) for seed, name in enumerate(ENCODED)}
        encoded["encoder_attention_mask"] = (np.arange(source) < [[source], [shown]]).astype(np.int64)
        _, *pasts = checked_run(model, spelling, feeds_for(spelling, tokens[:, :3], empty_pasts(spelling, 2)) | encoded)
        compiled = set()
        for place in range(3, 15):
            feeds = feeds_for(spelling, tokens[:, place : place + 1], pasts) | encoded
            _, *pasts = checked_run(model, spelling, feeds)
            compiled.add(cotan.cache_bytes())
        assert len(compiled) == 1 or shown == 0


@pytest.mark.parametrize("name", ["spelled", "genai-int4"])
def test_pasts_may_be_edited_reordered_and_reused_and_other_masks_and_positions_are_heeded(name):
    spelling = JOINED[name]
    model, token = cotan.load_onnx(bytes_of(spelling)), some_tokens(3, 1)
    _, *pasts = checked_run(model, spelling, feeds_for(spelling, some_tokens(3, 6), empty_pasts(spelling, 3)))
    _, *first = checked_run(model, spelling, feeds_for(spelling, token, pasts))
    kept = [present.copy() for present in first]

    padded, shifted = (feeds_for(spelling, token, first) for _ in range(2))
    padded["attention_mask"][1, -1 if spelling.positions == "inside" else 0] = 0
    shifted |= {"position_ids": np.array([[7], [2], [7]])} if spelling.positions == "ids" else {}
    changes = [lambda x: x, lambda x: x[[2, 0, 0]], lambda x: x * 0.5, lambda x: x[:, :, :4].copy()]
    calls = [shifted, *(feeds_for(spelling, token, [change(past) for past in first]) for change in changes)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda feeds: checked_run(model, spelling, feeds), 3 * calls))
    logits = np.asarray(model.run_on(SESSION, padded)[0])
    np.testing.assert_allclose(logits, oracle_of(spelling).run(["logits"], padded)[0], 0, 1e-3)
    assert all(np.array_equal(*pair) for pair in zip(first, kept, strict=True))


def test_a_loop_heeds_new_parameters():
    spelling = JOINED["spelled"]
    model = cotan.load_onnx(bytes_of(spelling))
    _, *pasts = checked_run(model, spelling, feeds_for(spelling, some_tokens(1, 4), empty_pasts(spelling)))
    feeds = feeds_for(spelling, [[5]], pasts)
    logits = checked_run(model, spelling, feeds)[0]
    head = Writer(spelling).random("head", WIDTH, VOCABULARY, scale=0.2)
    doubled = model.with_param(Writer(spelling).name_of(head), 2 * head)
    np.testing.assert_allclose(np.asarray(doubled.run_on(SESSION, feeds)[0]), 2 * logits, 1e-5, 1e-5)


def test_a_language_model_heeds_new_parameters_even_a_cap(tmp_path):
    spelling, prompt = JOINED["spelled-slices"], some_tokens(7).tolist()
    model = cotan.load_language_model(write(spelling, tmp_path / "model.onnx"))
    changed = model.with_params({Writer(spelling).name_of(spelling.cap): np.array(7.5, np.float32)})
    assert_greedy(
        dataclasses.replace(spelling, cap=7.5), prompt, cotan.Generator(changed, SESSION).generate(prompt).tokens
    )


def test_axes_that_share_a_name_may_differ_unless_the_model_then_fails():
    model = cotan.load_onnx(make_model("y = Mul(x, step)", "float[n, 1] step, float[n, 5] x").SerializeToString())
    x, step = normal(2, 5), normal(1, 1)
    np.testing.assert_array_equal(np.asarray(model.run_on(SESSION, {"x": x, "step": step})[0]), x * step)
    with pytest.raises(cotan.Error, match='axis "n" is 3 elsewhere'):
        model.run_on(SESSION, {"x": x, "step": normal(3, 1)})
