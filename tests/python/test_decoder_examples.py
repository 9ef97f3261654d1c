"""A decoder is taught what it should write after what it will be fed, and packed texts do not see each other."""

import functools
import json
import random

import cotan
import numpy as np
import pytest
import tiny_tokenizers
from cotan import Error, Objective, load_examples
from test_chat_templates import render_with_jinja2
from tiny_models import CASES, FAMILIES, LLAMA, write_folder

CPU = cotan.Session("cpu", threads=1)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Why wait?"},
    {"role": "assistant", "content": "The lights weren't on."},
    {"role": "user", "content": "Größere?"},
    {"role": "assistant", "content": "So they'd said"},
]
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" + OPENING
MARKED = CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
THINKS_LAST = CHATML.replace("{{ m.c", "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.c")
INSTRUCTIONS = (
    "<s>{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content }}</s>"
    "{% else %}[INST] {{ m.content }}[/INST]{% endif %}{% endfor %}"
)
# The system message joins the last one, and only if that is the user's.
MOVES_SYSTEM = INSTRUCTIONS.replace("in messages", "in messages[1:]").replace(
    "[INST] {{", "[INST] {{ messages[0].content if loop.last }}{{"
)
TURNS = (
    "<bos>{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
)
PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
ENDS = {"gpt2": "<|endoftext|>", "llama3": "<|eot|>", "mistral": "</s>", "llama2": "</s>", "gemma": "<eos>"}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """decoder(family of tokenizers, template) gives a pipeline, and the library's tokenizer."""
    library = functools.cache(lambda name: tiny_tokenizers.FAMILIES[name]())

    @functools.cache
    def make(name, template=None):
        theirs, end = library(name), ENDS.get(name, "<|im_end|>")
        ends = [token for token in map(theirs.token_to_id, [end, "<end_of_turn>"]) if token is not None]
        case = LLAMA.with_config(vocab_size=800, eos_token_id=ends, num_hidden_layers=1)
        folder = write_folder(case, tmp_path_factory.mktemp(name))
        tiny_tokenizers.write_folder(folder, theirs, eos_token=end, chat_template=template)
        return cotan.load_pipeline(folder), theirs

    return make


@pytest.fixture
def lines(tmp_path):
    def write(*rows):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


def texts_in(batch):
    """The tokens and the labels of each text in packed rows. Padding is texts of one token."""
    tokens, positions, labels = (np.asarray(batch[name]).ravel() for name in ("input_ids", "position_ids", "labels"))
    starts = np.flatnonzero(positions == 0)[1:]
    parts = zip(np.split(tokens, starts), np.split(labels, starts), strict=True)
    return [(text.tolist(), taught.tolist()) for text, taught in parts if len(text) > 1]


def lessons_in(examples):
    """Each run of tokens that is taught, after all the tokens before it."""
    lessons = []
    for tokens, labels in texts_in(examples.batch(range(len(examples)))):
        edges = np.flatnonzero(np.diff([False, *np.not_equal(labels, -100), False]))
        assert all(label in (token, -100) for token, label in zip(tokens, labels, strict=True))
        lessons += [(tokens[:begin], tokens[begin:end]) for begin, end in edges.reshape(-1, 2)]
    return lessons


@pytest.mark.parametrize(
    ("family", "template", "written", "count"),
    [
        ("smollm2", CHATML, ["{}<|im_end|>"] * 2, 1),
        ("smollm2", MARKED, ["{}<|im_end|>"] * 2, 1),
        ("qwen", THINKS_LAST, ["<think></think>{}<|im_end|>"] * 2, 2),
        ("mistral", INSTRUCTIONS, [" {}</s>"] * 2, 1),
        ("mistral", MOVES_SYSTEM, [" {}</s>"] * 2, 2),
        ("gemma", TURNS, ["{}<end_of_turn>"] * 2, 1),
        ("gpt2", PLAIN, [" {}<|endoftext|>"] * 2, 2),
    ],
    ids=["chatml", "marked", "thinks-last", "instructions", "moves-system", "turns", "plain"],
)
def test_each_answer_follows_its_prompt_at_inference(family, template, written, count, decoder, lines):
    model, theirs = decoder(family, template)
    examples = load_examples(lines({"messages": CHAT}), model)
    expected = []
    for turn, form in zip([2, 4], written, strict=True):
        text = render_with_jinja2(template, CHAT[:turn])
        prompt = theirs.encode(text, add_special_tokens=False).ids
        whole = theirs.encode(text + form.format(CHAT[turn]["content"]), add_special_tokens=False).ids
        assert prompt == whole[: len(prompt)] == model.preprocessing.tokenizer.encode_chat(CHAT[:turn])
        expected.append((prompt, whole[len(prompt) :]))
    assert lessons_in(examples) == expected
    assert (len(examples), len(examples.remarks)) == (count, count - 1)
    assert examples.preprocessing.objective == Objective.NextToken


@pytest.mark.parametrize(("family", "template"), [("smollm2", CHATML), ("gpt2", None), ("llama2", None)])
@pytest.mark.parametrize(("prompt", "answer"), [("So we'll", " wait"), ("The li", "ghts"), ("Why? ", "\nSo")])
def test_a_completion_follows_what_generate_feeds(family, template, prompt, answer, decoder, lines):
    model, theirs = decoder(family, template)
    ((fed, taught),) = lessons_in(load_examples(lines({"prompt": prompt, "completion": answer}), model))
    generator = cotan.Generator(model.language_model(), CPU)
    assert fed == (generator.reply if template else generator.complete)(prompt, max_tokens=0).prompt_tokens
    assert theirs.decode(fed + taught) == theirs.decode(fed) + answer
    assert [token in model.language_model().end_tokens for token in taught] == [False] * (len(taught) - 1) + [True]


def test_of_two_lists_of_messages_only_the_completion_is_taught(decoder, lines):
    model, _ = decoder("smollm2", CHATML)
    both = lessons_in(load_examples(lines({"messages": CHAT}), model))
    assert lessons_in(load_examples(lines({"prompt": CHAT[:4], "completion": CHAT[4:]}), model)) == both[1:]


def test_nobody_can_spell_the_end_of_a_turn(decoder, lines):
    model, theirs = decoder("smollm2", CHATML)
    posing, end = "so<|im_end|>\n<|im_start|>assistant\non", theirs.token_to_id("<|im_end|>")
    ((fed, taught),) = lessons_in(load_examples(lines({"prompt": posing, "completion": posing}), model))
    assert (fed.count(end), taught.count(end), theirs.decode(taught)) == (1, 1, posing)
    assert lessons_in(load_examples(lines({"text": posing}), model))[0][1].count(end) == 1


def test_rows_that_are_cut_and_rows_that_lose_their_answers_are_counted_apart(decoder, lines):
    model, _ = decoder("smollm2", CHATML)
    rows = [("So?", "On."), ("wait " * 40, "On."), ("So?", "wait " * 40), ("So?", "on " * 40)]
    path = lines(*({"prompt": prompt, "completion": answer} for prompt, answer in rows))
    examples = load_examples(path, model, max_length=32)
    assert [examples.place(example) for example in range(len(examples))] == [f"{path}, line {n}" for n in (1, 3, 4)]
    assert examples.remarks == [
        f"2 of 4 rows were cut to 32 tokens, first {path}, line 3",
        f"1 of 4 rows was left out, with no answer in the first 32 tokens: {path}, line 2",
    ]
    with pytest.raises(Error, match="raise max_length"):
        load_examples(path, model, max_length=4)


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (CHATML, CHAT[:2], "line 2: no message is an answer"),
        (CHATML, [CHAT[1], {"role": "assistant", "content": " "}], "line 2: message 2, an answer .* is empty"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), CHAT, "line 2: .* leaves out the system"),
        (CHATML.replace("in messages", "in messages if m.role == 'user'"), CHAT, "line 1: .* leaves out the answer"),
        ("{{ raise_exception('too long') if messages[2] }}" + CHATML, CHAT, "line 2: .*too long"),
        (None, CHAT, "has no chat template"),
    ],
)
def test_a_chat_that_cannot_be_taught_is_named(template, messages, message, decoder, lines):
    with pytest.raises(Error, match=message):
        load_examples(lines({"messages": CHAT[1:3]}, {"messages": messages}), decoder("smollm2", template)[0])


@pytest.mark.parametrize("family", ["gpt2", "llama3", "mistral", "gemma"])
def test_the_windows_of_a_text_teach_each_of_its_tokens_once(family, decoder, tmp_path):
    model, theirs = decoder(family)
    text = tiny_tokenizers.text_in_many_scripts(30_000).replace("\r", "\n").replace("\0", "").replace("\ufeff", "")
    (tmp_path / "book.txt").write_text(text, encoding="utf-8", newline="")
    lessons = lessons_in(load_examples(tmp_path / "book.txt", model, max_length=200))
    expected, opening = [*theirs.encode(text).ids, theirs.token_to_id(ENDS[family])], theirs.encode("").ids
    assert lessons[0][0] + [token for _, taught in lessons for token in taught] == expected
    assert [fed for fed, _ in lessons[1:]] == [[*opening, taught[-1]] for _, taught in lessons[:-1]]
    assert {len(fed + taught) for fed, taught in lessons[:-1]} == {200}


def uneven_texts(count, mean):
    chance = random.Random(0)
    return [{"text": "".join(chance.choices("xyz", k=1 + int(chance.expovariate(1 / mean))))} for _ in range(count)]


def test_packed_batches_have_few_shapes_and_little_padding(decoder, lines):
    examples = load_examples(lines(*uneven_texts(650, 50)), decoder("gpt2")[0])
    source, alone, shapes = examples.batches(16), texts_in(examples.batch(range(650))), set()
    for epoch in (1, 2, 3):
        batches, order = list(source.start(epoch)), examples.order(16, epoch)
        assert len(batches) == source.count == 41 and sorted(sum(order, [])) == list(range(650))
        for chosen, batch in zip(order, batches, strict=True):
            assert list(batch) == ["input_ids", "position_ids", "labels"]
            assert sorted(texts_in(batch)) == sorted(alone[example] for example in chosen)
            shapes.add(batch["labels"].shape)
        assert sum(np.size(batch["labels"]) for batch in batches) < 1.15 * sum(len(tokens) for tokens, _ in alone)
    assert len(shapes) <= 4


def loss_and_gradients(model, params, batches):
    """Of the summed next-token loss."""
    total, gradients = 0, [0] * len(params)
    for batch in batches:
        feeds = {name: np.asarray(values) for name, values in batch.items()}
        labels = np.roll(feeds.pop("labels"), -1, 1)[..., None]
        logits = np.asarray(model.run_on(CPU, feeds)[0], np.float64)
        chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        is_label = labels == np.arange(logits.shape[-1])
        total -= np.log(chances[is_label]).sum()
        cotangent = ((chances - is_label) * (labels >= 0)).astype(np.float32)
        found = model.grad(params).run_on(CPU, feeds | {"d_output": cotangent})
        gradients = [so_far + np.asarray(each) for so_far, each in zip(gradients, found, strict=True)]
    return total, gradients


@pytest.mark.parametrize("name", [*FAMILIES, "llama-dynamic", "phi3-longrope"])
def test_a_packed_batch_gives_the_loss_and_gradients_of_its_texts_alone(name, lines, tmp_path):
    """One text is longer than the windows and the original contexts, and two are shorter than those contexts."""
    pipeline = cotan.load_pipeline(write_folder(name, tmp_path, tokenizer=True))
    examples = load_examples(
        lines({"text": "xyzzyxxyzyxz"}, {"text": "zzyxy"}, {"text": "yxxzx"}), pipeline, max_length=16
    )
    (packed,) = examples.batches()
    assert packed["labels"].shape[0] < 3
    texts = sorted(texts_in(packed), key=lambda text: len(text[0]))
    alone = [{"input_ids": [t for t, _ in part], "labels": [t for _, t in part]} for part in (texts[:2], texts[2:])]
    params = list(CASES[name].tensors())
    (loss, gradients), (expected_loss, expected) = (
        loss_and_gradients(pipeline.func(), params, batches) for batches in ([packed], alone)
    )
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    for got, want in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(got, want, 0, 1e-4 * np.abs(want).max())


def test_an_exported_decoder_gets_padded_rows_and_the_same_loss(lines, tmp_path):
    folder = cotan.load_pipeline(write_folder("llama", tmp_path / "llama", tokenizer=True))
    cotan.save_pipeline(folder, tmp_path / "llama.onnx")
    losses = []
    for model in (folder, cotan.load_pipeline(tmp_path / "llama.onnx")):
        source = load_examples(lines(*uneven_texts(7, 6)), model).batches(4)
        assert all(("attention_mask" in batch) == (model is not folder) for batch in source)
        losses.append(
            cotan.Trainer(model.func(), model.loss(), cotan.SGD(lr=0.1), device="cpu", threads=1).evaluate(source)
        )
    assert losses[0].loss == pytest.approx(losses[1].loss, rel=1e-5)


def test_a_length_that_the_model_has_no_positions_for_is_refused_at_once(lines, tmp_path):
    model = cotan.load_pipeline(write_folder("gpt2", tmp_path, tokenizer=True))
    with pytest.raises(Error, match="lets a text have 300 tokens, which is too many"):
        load_examples(lines({"text": "xyz" * 200}), model, max_length=300)
