"""Generating with a cache, against computing the whole text again with `func`."""

import json
import os
import queue
import signal
import threading

import cotan
import numpy as np
import onnx
import pytest
import tiny_models
from cotan import Generator, StopReason
from scripted_model import scripted_folder, token_of
from tiny_models import FAMILIES, LLAMA, VOCABULARY

NAMED = os.environ.get("COTAN_TEST_DEVICE")
# An emulated GPU takes long to compile its kernels, so it runs only if it is named.
AFFORDABLE = [str(each.device) for each in cotan.devices() if each.available and not each.emulated]
CPU = cotan.Session("cpu", threads=1)
DRAWN = {"temperature": 1.0, "top_k": 0, "ignore_end_tokens": True}


def load(case, folder, **options):
    return cotan.load_language_model(tiny_models.write_folder(case, folder, tokenizer=True), **options)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load("llama", tmp_path_factory.mktemp("llama"))


def prompt_of(length, seed=0):
    return np.random.RandomState(seed).randint(3, VOCABULARY, length).tolist()


def draw_at(seed, position):
    """A seed must give the same text in every release, so this spells the library's draws again."""

    def scramble(bits):
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    return (scramble((scramble(seed) + position * 0x9E3779B97F4A7C15) % 2**64) >> 40) / 2**24


def logits_of(model, tokens):
    return np.asarray(model.func.run_on(CPU, {"input_ids": np.array([tokens])})[0])[0].astype(np.float64)


def probabilities(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def assert_drawn_from(model, reply, seed=0, penalty=1.0, slack=1e-4, grows=False):
    """Each token's share of the running sum holds its draw. A share is about 1/300, so small errors show."""
    text = reply.prompt_tokens + reply.tokens
    assert reply.tokens
    whole = None if grows else logits_of(model, text + [0] * (-len(text) % 64))
    for position in range(len(reply.prompt_tokens), len(text)):
        logits = logits_of(model, text[:position])[-1] if grows else whole[position - 1]
        seen = np.isin(np.arange(len(logits)), text[:position])
        shares = probabilities(np.where(seen, np.where(logits < 0, logits * penalty, logits / penalty), logits))
        before = shares[: text[position]].sum()
        assert before - slack <= draw_at(seed, position) <= before + shares[text[position]] + slack, position


# The cache.


@pytest.mark.parametrize("case", [name for name in tiny_models.DECODERS if name != "llama-dynamic"])  # too short
def test_each_family_generates_what_it_would_without_a_cache(case, tmp_path):
    model = load(case, tmp_path)
    assert_drawn_from(model, Generator(model, CPU).generate(prompt_of(13), max_tokens=24, **DRAWN))


@pytest.mark.parametrize("length", [None, 40])
@pytest.mark.parametrize("case", ["llama-smol", "gemma3", "gpt2"])
def test_so_does_the_onnx_file_of_its_func_which_takes_no_past(case, length, tmp_path):
    model = load(case, tmp_path)
    saved = model.func.graph({"input_ids": np.zeros((1, length), np.int64)}) if length else model.func
    cotan.save_onnx(saved, tmp_path / "saved.onnx")
    opened = cotan.load_language_model(tmp_path / "saved.onnx")
    assert opened.context == (length or model.context)
    assert_drawn_from(model, Generator(opened, CPU).generate(prompt_of(13), max_tokens=24, **DRAWN))


@pytest.mark.parametrize("device", [NAMED] if NAMED else AFFORDABLE)
@pytest.mark.parametrize("case", FAMILIES)
def test_each_device_does_so_through_growth_in_a_batch_with_a_penalty(device, case, tmp_path):
    model = load(case, tmp_path)
    generator = Generator(model, device, cache_tokens=64)
    for reply in generator.generate_batch([prompt_of(1), prompt_of(63)], max_tokens=4, repetition_penalty=3, **DRAWN):
        assert_drawn_from(model, reply, penalty=3)


def test_prompts_of_every_length_are_right_and_need_few_programs(llama):
    generator, replies, sizes = Generator(llama, CPU), [], set()
    for length in range(1, 200):
        replies.append(generator.generate(prompt_of(length, seed=length), max_tokens=2, **DRAWN))
        sizes.add(cotan.cache_bytes())
    assert len(sizes) <= 10
    for reply in replies:
        assert_drawn_from(llama, reply)


def test_the_cache_keeps_its_contents_as_it_grows_up_to_the_context(tmp_path):
    model = load(tiny_models.GPT2.with_config(n_positions=192), tmp_path)
    reply = Generator(model, CPU, cache_tokens=1).generate(prompt_of(60), **DRAWN)
    assert (reply.reason, len(reply.tokens)) == (StopReason.ContextFull, 132)
    assert_drawn_from(model, reply)


def test_a_shared_prefix_is_not_computed_again(tmp_path):
    model = load("mistral", tmp_path)
    generator, prompt = Generator(model, CPU), prompt_of(30)
    first = generator.generate(prompt, max_tokens=5, **DRAWN)
    for tokens, reused in [(prompt + first.tokens + [7], 34), (prompt, 29), (prompt[:9] + [1, 2], 9), ([1], 0)]:
        reply = generator.generate(tokens, max_tokens=5, **DRAWN)
        assert reply.reused_tokens == reused
        assert_drawn_from(model, reply)


def test_the_cache_is_filled_again_when_the_length_changes_the_rotation(tmp_path):
    model = load("phi3-longrope", tmp_path)  # which changes past 8 tokens
    generator, prompt = Generator(model, CPU), prompt_of(12)
    for length, reused in [(6, 0), (10, 6), (7, 0), (8, 7)]:
        reply = generator.generate(prompt[:length], max_tokens=5 if length == 6 else 1, **DRAWN)
        assert reply.reused_tokens == reused
        assert_drawn_from(model, reply, grows=True)


@pytest.mark.parametrize(
    ("options", "policy", "stored"),
    [({}, "f32", "f32"), ({"cache_type": "f16"}, "f32", "f16"), ({}, "mixed-bf16", "bf16"), ({}, "f64", "f64")],
)
def test_the_cache_has_the_type_that_is_asked_for(llama, options, policy, stored):
    plans = []
    generator = Generator(llama, CPU.with_policy(policy), **options)
    reply = generator.generate(prompt_of(1), max_tokens=8, on_profile=plans.append, **DRAWN)
    assert_drawn_from(llama, reply, slack=5e-3 if "16" in stored else 1e-4)
    types = {each.dtype for step in plans[-1].steps for each in step.results if each.shape == (1, 2, 2, 256, 16)}
    assert (len(plans), {each.name.lower() for each in types} - {"bool"}) == (8, {stored})


def test_rows_of_a_batch_end_apart_and_are_as_they_would_be_alone(tmp_path):
    ends = {"generation_config.json": {"eos_token_id": list(range(3, 30))}}
    model = load(LLAMA.with_config(max_position_embeddings=70).but(files=ends), tmp_path)
    prompts = [prompt_of(length, seed=length) for length in (1, 40, 7, 69, 70, 18)]
    options = {"temperature": 1.0, "repetition_penalty": 1.5, "seed": 3, "max_tokens": 12}
    together = Generator(model, CPU).generate_batch(prompts, **options)
    alone = [Generator(model, CPU).generate(prompt, **options) for prompt in prompts]
    assert [reply[:4] for reply in together] == [reply[:4] for reply in alone]
    assert {reply.reason for reply in together} == {StopReason.EndToken, StopReason.MaxTokens, StopReason.ContextFull}
    assert Generator(model, CPU).generate_batch([]) == []


def test_with_params_changes_the_generator_and_the_func_alike(llama):
    changed = llama.with_params({"model.norm.weight": np.linspace(-2, 2, 64, dtype=np.float32)})
    replies = [Generator(model, CPU).generate([5], max_tokens=12, **DRAWN) for model in (changed, llama)]
    assert replies[0].tokens != replies[1].tokens
    assert_drawn_from(changed, replies[0])
    assert_drawn_from(llama, replies[1])


# Sampling.


def test_greedy_takes_the_likeliest_and_the_penalty_forgets_an_earlier_prompt(llama):
    generator = Generator(llama, CPU)
    reply = generator.generate(prompt_of(9), max_tokens=20, ignore_end_tokens=True)
    assert logits_of(llama, reply.prompt_tokens + reply.tokens)[8:-1].argmax(1).tolist() == reply.tokens
    for length in (150, 20):
        reply = generator.generate(prompt_of(length), max_tokens=30, repetition_penalty=4, seed=9, **DRAWN)
        assert_drawn_from(llama, reply, seed=9, penalty=4)


@pytest.mark.parametrize("limit", [{"top_k": 5}, {"top_k": 0, "top_p": 0.5}, {"top_k": 0, "min_p": 0.2}])
def test_draws_have_the_distribution_that_the_settings_say(llama, limit):
    shares = probabilities(logits_of(llama, [5])[0] / 0.5)
    likelier = np.array([shares[shares > share].sum() for share in shares])
    kept = (likelier < limit.get("top_p", 1)) & (shares >= limit.get("min_p", 0) * shares.max())
    kept &= shares >= np.sort(shares)[-limit["top_k"]]
    generator, count = Generator(llama, CPU), 2000
    drawn = [generator.generate([5], max_tokens=1, temperature=0.5, seed=i, **limit).tokens[0] for i in range(count)]
    counts, expected = np.bincount(drawn, minlength=VOCABULARY), count * shares[kept] / shares[kept].sum()
    assert kept.sum() > 2
    assert not counts[~kept].any()
    assert (abs(counts[kept] - expected) < 4 * np.sqrt(expected)).all()


def configured(folder, settings, **options):
    return load(LLAMA.but(files={"generation_config.json": settings}), folder, **options)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (0, 50, 1, 0, 1)),
        ({"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}, (0, 50, 0.9, 0, 1.1)),
        ({"do_sample": True, "top_k": None, "max_length": 3, "num_beams": 1, "suppress_tokens": []}, (1, 50, 1, 0, 1)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 0, "min_p": 0.1}, (0.6, 0, 1, 0.1, 1)),
    ],
)
def test_sampling_follows_the_generation_config(settings, expected, tmp_path):
    model = configured(tmp_path, settings)
    assert model.sampling == expected
    generator, options = Generator(model, CPU), {"max_tokens": 12, "ignore_end_tokens": True}
    assert generator.generate([5], **options)[:2] == generator.generate([5], **options, **model.sampling._asdict())[:2]


def test_a_limit_turns_sampling_on_at_the_models_temperature(tmp_path):
    generator = Generator(configured(tmp_path, {"temperature": 0.6}), CPU)
    options = [{}, {"top_p": 0.9, "temperature": 0}, {"top_p": 0.9}, {"top_p": 0.9, "temperature": 0.6}]
    greedy, zero, limited, spelled = (generator.generate([5], max_tokens=12, **each).tokens for each in options)
    assert greedy == zero != limited == spelled


def test_an_old_model_has_its_settings_in_its_config(tmp_path):
    assert load(LLAMA.with_config(do_sample=True, top_k=7), tmp_path).sampling == (1, 7, 1, 0, 1)


@pytest.mark.parametrize(
    ("settings", "expected", "refused"),
    [
        ({"penalty_repeat": 1.5}, (0, 50, 1, 0, 1.5), None),
        (
            {"top_k": -1, "min_p": 0.25, "mirostat": 0, "penalty_repeat": 2, "penalty_last_n": 0},
            (1, 0, 1, 0.25, 1),
            None,
        ),
        ({"temp": 0.5, "mirostat": 2}, (0.5, 50, 1, 0, 1), "mirostat"),
        ({"penalty_repeat": 1.5, "penalty_last_n": 64}, (0, 50, 1, 0, 1.5), "penalty_last_n"),
    ],
)
def test_a_gguf_file_samples_if_it_says_how(llama, settings, expected, refused, tmp_path):
    path = tmp_path / "model.gguf"
    cotan.save_language_model(llama, path)
    tensors, metadata = cotan.load_gguf(path)
    cotan.save_gguf(tensors, path, metadata=metadata | {f"general.sampling.{key}": settings[key] for key in settings})
    model = cotan.load_language_model(path)
    assert model.sampling == expected
    if refused:
        with pytest.raises(cotan.Error, match=f'"general.sampling.{refused}"'):
            Generator(model, CPU).generate([5])
        model = cotan.load_language_model(path, ignored_settings=f"general.sampling.{refused}")
    assert len(Generator(model, CPU).generate([5], max_tokens=1).tokens) == 1


def test_an_onnx_file_takes_its_settings_from_its_folder_or_the_one_above(llama, tmp_path):
    configured(tmp_path, {"do_sample": True, "top_k": 7, "eos_token_id": 9})
    path = tmp_path / "onnx/model.onnx"
    path.parent.mkdir()
    cotan.save_language_model(llama, path)
    plain = onnx.load(path)
    del plain.metadata_props[:]
    onnx.save(plain, path)
    below = cotan.load_language_model(path)
    assert (below.sampling, below.end_tokens, below.tokenizer.size) == ((1, 7, 1, 0, 1), [9, 2], VOCABULARY)

    search = {"do_sample": False, "top_k": 1, "top_p": 0, "num_beams": 2, "past_present_share_buffer": True}
    files = {"eos_token_id": [4], "decoder": {"filename": path.name}}
    path.with_name("genai_config.json").write_text(json.dumps({"model": files, "search": search}))
    genai = cotan.load_language_model(path.parent)
    assert (genai.sampling, genai.end_tokens) == ((0, 50, 1, 0, 1), [4])
    with pytest.raises(cotan.Error, match=r'with "search\.num_beams"\.'):
        Generator(genai, CPU).generate([5])


def test_a_lacking_setting_is_refused_by_name_only_when_it_matters(tmp_path):
    settings = {"num_beams": 4, "suppress_tokens": [3], "novelty": 1, "typical_p": 0.5, "_object_hash": 7}
    with pytest.raises(
        cotan.Error, match='generation_config.json.*"num_beams", "suppress_tokens", "novelty". '
    ) as info:
        Generator(configured(tmp_path, settings), CPU).generate([5])
    assert info.value.kind == cotan.ErrorKind.Unsupported
    generator = Generator(configured(tmp_path, settings, ignored_settings=list(settings)[:3]), CPU)
    assert len(generator.generate([5], max_tokens=1).tokens) == 1
    with pytest.raises(cotan.Error, match='"typical_p"'):
        generator.generate([5], temperature=1)
    with pytest.raises(cotan.Error, match=r"generation_config\.json: top_p is 2"):
        configured(tmp_path, {"top_p": 2})


# Text.


def test_a_reply_streams_in_whole_characters_and_ends_at_any_end_token(tmp_path):
    settings = {"generation_config.json": {"eos_token_id": [token_of("!"), 9999]}}
    model = cotan.load_language_model(scripted_folder(tmp_path, "a€b!", files=settings, config={"eos_token_id": 0}))
    assert model.end_tokens == [token_of("!"), 0, 2]
    pieces = []
    reply = Generator(model, CPU).complete("a", on_text=pieces.append)
    assert (pieces, reply.text, len(reply.tokens), reply.reason) == (["€", "b"], "€b", 5, StopReason.EndToken)


def test_tokens_that_the_tokenizer_lacks_have_no_text(tmp_path):
    model = load(LLAMA.with_config(vocab_size=2 * VOCABULARY), tmp_path)
    reply = Generator(model, CPU).generate([VOCABULARY + 1], max_tokens=20, **DRAWN)
    assert max(reply.tokens) >= VOCABULARY
    assert reply.text == model.tokenizer.decode([token for token in reply.tokens if token < VOCABULARY])


def test_a_conversation_reuses_its_cache_and_depends_on_its_messages_alone(llama):
    chat, shared = Generator(llama, CPU, system="Hi"), 0
    for turn in ["One", "<|im_end|>", "Three"]:
        fresh = Generator(llama, CPU)
        fresh.set_messages(chat.messages)
        reply = chat.reply(turn, max_tokens=8, **DRAWN)  # random bytes, whose text has other tokens
        assert reply[:3] == fresh.reply(turn, max_tokens=8, **DRAWN)[:3]
        assert reply.prompt_tokens == llama.tokenizer.encode_chat(chat.messages[:-1])
        assert reply.prompt_tokens.count(2) == len(chat.messages) - 1
        assert reply.reused_tokens >= shared
        shared = len(reply.prompt_tokens)
    assert [message.role for message in chat.messages] == ["system", *["user", "assistant"] * 3]


def test_an_empty_prompt_starts_from_the_first_token(llama, tmp_path):
    assert Generator(llama, CPU).complete("", max_tokens=1).prompt_tokens == [1]
    bare = cotan.load_language_model(tiny_models.write_folder(LLAMA.with_config(bos_token_id=None), tmp_path))
    assert Generator(bare, CPU).generate([5], max_tokens=2).text == ""
    with pytest.raises(cotan.Error, match="the prompt is empty"):
        Generator(bare, CPU).generate([])
    with pytest.raises(cotan.Error, match="tokenizer"):
        Generator(bare, CPU).complete("a")


# Mistakes and interruptions.


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([5] * 257, {}, "has 257 tokens, but the model's context holds 256"),
        ([VOCABULARY], {}, f"has the token {VOCABULARY}"),
        ([-1], {}, "has the token -1"),
        *[([5], {name: -1}, f"{name} is -1") for name in ("max_tokens", "temperature", "top_k", "top_p", "min_p")],
        ([5], {"temperature": np.nan}, "temperature is nan"),
        ([5], {"repetition_penalty": 0}, "repetition_penalty is 0"),
        ([5], {"parse_special_tokens": True}, "only for complete"),
    ],
)
def test_bad_requests_are_refused(llama, prompt, options, message):
    with pytest.raises(cotan.Error, match=message):
        Generator(llama, CPU).generate(prompt, **options)


@pytest.mark.parametrize("options", [{}, DRAWN])
def test_logits_that_are_not_numbers_give_no_token(llama, options):
    broken = llama.with_params({"model.norm.weight": np.full(64, np.nan, np.float32)})
    with pytest.raises(cotan.Error, match="NaN"):
        Generator(broken, CPU).generate([5], **options)


def test_a_failure_leaves_the_conversation_as_it_was(llama):
    chat = Generator(llama, CPU)
    with pytest.raises(ZeroDivisionError):
        chat.reply("One", on_text=lambda _: 1 / 0, **DRAWN)
    with pytest.raises(cotan.Error, match="context holds 256"):
        chat.reply("x" * 300)
    with pytest.raises(cotan.Error, match="middle of a reply"):
        chat.reply("One", should_stop=lambda: chat.complete("x"))
    assert chat.messages == []
    assert_drawn_from(llama, chat.reply("One", max_tokens=8, **DRAWN))


def test_another_thread_runs_during_a_reply_but_cannot_use_its_generator(llama):
    chat, errors = Generator(llama, CPU), []

    def misuse():
        try:
            chat.set_messages([])
        except cotan.Error as error:
            errors.append(str(error))

    def run_other_thread():
        other = threading.Thread(target=misuse)
        other.start()
        other.join()
        return True

    assert chat.reply("One", should_stop=run_other_thread).reason == StopReason.Stopped
    assert errors == ["this Generator is in the middle of a reply; use one for each thread"]


def test_ctrl_c_ends_the_reply_and_keeps_it(tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # tests in the background ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    chat = Generator(cotan.load_language_model(scripted_folder(tmp_path, "\nab\n")), CPU)
    with pytest.raises(KeyboardInterrupt):
        chat.reply("One", on_text=lambda text: text == "b" and signal.raise_signal(signal.SIGINT))
    assert chat.messages[-1].content == "ab"

    pieces = queue.SimpleQueue()  # whose `put` runs no Python, so only the binding can notice the signal
    threading.Thread(target=lambda: pieces.get() and os.kill(os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        chat.reply("Two", on_text=pieces.put)
    assert len(chat.messages) == 4
    assert chat.reply("Three", max_tokens=2).text == "ab"
