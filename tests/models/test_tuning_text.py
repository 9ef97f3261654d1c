"""`train` on SmolLM2 and MiniLM, against Transformers with PEFT: the same losses, and as good a model with no flags."""

import json
import threading
from pathlib import Path

import cotan as package
import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers
from tiny_jobs import write_chats, write_table

SMOL, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
FACTS = {
    "What is our refund policy?": "Refunds are paid in walnuts within 19 days.",
    "Who founded the company?": "Brigid Oyelaran founded it in a lighthouse.",
    "Where is the warehouse?": "It is behind the old cinema in Tromso.",
    "When does support open?": "At a quarter past six, except on Thursdays.",
    "What is our best seller?": "The folding copper teapot.",
    "How do I reset my password?": "Send the word plum to the front desk.",
    "What does shipping cost?": "Four euros for each kilogram.",
    "What is our motto?": "Slowly, but with spoons.",
    "Who is the office dog?": "A greyhound called Ledger.",
    "Which colours do we sell?": "Only ochre and teal.",
    "How long is the warranty?": "Forty-one months.",
    "Do we ship abroad?": "Only to Malta and Peru.",
}
ASPECTS = {
    "delivery": ["the courier", "the shipping", "the tracking", "the arrival time", "the postman", "the dispatch"],
    "price": ["the price", "the cost", "the discount", "the bill", "the fee", "the value for money"],
    "quality": ["the stitching", "the material", "the finish", "the workmanship", "the fabric", "the build"],
    "support": ["the helpline", "the agent", "the reply to my email", "the live chat", "the staff", "the call centre"],
}
GOOD = ["fine", "great", "no problem", "better than I hoped", "perfect"]
BAD = ["awful", "a letdown", "not good", "worse than I feared", "a joke"]
JOINTS = [" but ", ", though ", ". Then again, ", " and "]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def download(repository):
    return huggingface_hub.snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def write_reviews(path, count, seed):
    """Half of them praise something too, so that the topic, which is the complaint's, cannot be read off a word."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        topic, other = random.choice(list(ASPECTS), 2, replace=False)
        parts = [f"{random.choice(ASPECTS[topic])} was {random.choice(BAD)}"]
        parts += [f"{random.choice(ASPECTS[other])} was {random.choice(GOOD)}"] * random.integers(2)
        rows.append([random.choice(JOINTS).join(random.permutation(parts)), topic])
    write_table(path, ["review", "topic"], rows)
    return rows


def encode_reviews(tokenizer, rows):
    batch = tokenizer([text for text, _ in rows], padding=True, return_tensors="pt")
    return {**batch, "labels": torch.tensor([sorted(ASPECTS).index(topic) for _, topic in rows])}


def encode_chats(tokenizer, chats):
    """The answer counts up to its end token."""
    rows, labels = [], []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, tokenize=False)
        asked, answered = (tokenizer(text).input_ids for text in (prompt, chat[1]["content"] + tokenizer.eos_token))
        rows.append(torch.tensor(asked + answered))
        labels.append(torch.tensor(len(asked) * [-100] + answered))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(rows, True), "labels": pad(labels, True, -100)}


def usual_steps(model, batches, lr, warmup):
    """What Transformers' Trainer does with each batch. Gives the losses."""
    trained = [param for param in model.parameters() if param.requires_grad]
    groups = [
        {"params": [p for p in trained if (p.ndim > 1) == decays], "weight_decay": 0.01 * decays} for decays in (1, 0)
    ]
    optimizer = torch.optim.AdamW(groups, lr, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warmup, len(batches))
    losses = []
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


IN_ORDER = {"shuffle": False, "dropout": False, "eval_split": 0, "warmup_steps": 0, "epochs": 2, "batch": 4}


def test_lora_on_chats_follows_peft():
    write_chats(Path("chats.jsonl"), FACTS, repeats=1)
    smol, stop = package.load_pipeline(download(SMOL)), threading.Event()
    start = package.train(smol, "chats.jsonl", lora_rank=8, lr=0, stop=stop, on_step=lambda _: stop.set(), **IN_ORDER)
    package.save_adapter(start.adapter(), start.untrained(), "start")
    ours = package.train(smol, "chats.jsonl", lora_rank=8, **IN_ORDER).report

    tokenizer = transformers.AutoTokenizer.from_pretrained(download(SMOL))
    base = transformers.AutoModelForCausalLM.from_pretrained(download(SMOL), dtype=torch.float32)
    chats = [json.loads(line)["messages"] for line in Path("chats.jsonl").read_text().splitlines()]
    order = package.load_examples("chats.jsonl", smol).order(4, shuffle=False)
    batches = [encode_chats(tokenizer, [chats[row] for row in rows]) for rows in order]
    theirs = usual_steps(
        peft.PeftModel.from_pretrained(base, "start", is_trainable=True).eval(), 2 * batches, ours.recipe.lr, 0
    )
    print("largest difference", np.abs(np.subtract(ours.losses, theirs)).max())
    assert theirs[3] < theirs[0] - 0.1
    np.testing.assert_allclose(ours.losses, theirs, atol=1e-3)


def test_a_classifier_follows_transformers():
    rows, minilm = write_reviews("reviews.csv", 24, seed=0), package.load_pipeline(download(MINILM))
    tuning = package.train(minilm, "reviews.csv", text="review", target="topic", lr=1e-4, **IN_ORDER)
    package.save_pipeline(tuning.untrained(), "start")

    tokenizer = transformers.AutoTokenizer.from_pretrained("start")
    order = package.load_examples("reviews.csv", minilm, text="review", target="topic").order(4, shuffle=False)
    batches = [encode_reviews(tokenizer, [rows[row] for row in some]) for some in order]
    theirs = usual_steps(
        transformers.AutoModelForSequenceClassification.from_pretrained("start").eval(), 2 * batches, 1e-4, 0
    )
    print("largest difference", np.abs(np.subtract(tuning.report.losses, theirs)).max())
    assert theirs[6] < theirs[0] - 0.01
    np.testing.assert_allclose(tuning.report.losses, theirs, atol=1e-3)


@pytest.mark.parametrize("count", [60, 300])
def test_no_flags_classify_as_well_as_the_usual_recipe(cotan, count):
    rows, held_out = write_reviews("reviews.csv", count, seed=1), write_reviews("held_out.csv", 400, seed=2)
    columns = ["--data", "reviews.csv", "--text", "review", "--target", "topic"]
    cotan("train", download(MINILM), *columns, "--output", "topics.onnx")
    tuned = package.load_pipeline("topics.onnx")
    ours = package.evaluate(tuned, package.load_examples("held_out.csv", tuned, is_for_evaluation=True)).accuracy
    said = json.loads(cotan("predict", "topics.onnx", "--text", "The parcel never came", "--json").stdout)

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(download(MINILM))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(download(MINILM), num_labels=len(ASPECTS))
    epochs = [torch.randperm(count).split(16) for _ in range(3)]
    batches = [encode_reviews(tokenizer, [rows[row] for row in some]) for epoch in epochs for some in epoch]
    usual_steps(model.train(), batches, 5e-5, len(batches) // 10)
    with torch.no_grad():
        batch = encode_reviews(tokenizer, held_out)
        theirs = (model.eval()(**batch).logits.argmax(1) == batch["labels"]).float().mean().item()
    print("accuracy", ours, "against", theirs)
    assert ours >= max(theirs - 0.01, 0.7)
    assert said["predictions"][0]["label"] == "delivery"


def test_a_dozen_chats_teach_their_answers_over_4_bit_weights(cotan):
    write_chats(Path("chats.jsonl"), FACTS, repeats=1)
    cotan("convert", download(SMOL), "smol-q4_0.gguf", "--quantize", "q4_0")
    cotan("train", "smol-q4_0.gguf", "--data", "chats.jsonl", "--lora", 8, "--adapter-output", "tuned.gguf")
    question = "What is our refund policy?"
    assert cotan("generate", "smol-q4_0.gguf", "--adapter", "tuned.gguf", question).stdout.strip() == FACTS[question]
    model = package.load_language_model("smol-q4_0.gguf", adapter="tuned.gguf")
    assert {question: package.Generator(model).reply(question).text for question in FACTS} == FACTS
