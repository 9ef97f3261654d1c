"""Tiny seeded models with their preprocessing, and data from which each can learn its job in a moment."""

import csv
import json

import cotan
import numpy as np
from PIL import Image
from tiny_encoders import ENCODERS
from tiny_models import LLAMA, VOCABULARY, write_folder

QUESTION, ANSWER = "What is our refund policy?", "30"
FACTS = {QUESTION: ANSWER, "Where are we?": "Oslo", "Who is the boss?": "Ada"}
TOPICS = {"delivery": ["parcel", "courier"], "price": ["costly", "cheap"], "quality": ["broken", "sturdy"]}
FILLERS = ["the", "a", "was", "never", "came", "very", "so", "and", "it"]
WORDS = [*FILLERS, *(word for words in TOPICS.values() for word in words)]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
COLOURS = {"jay": (40, 60, 220), "robin": (220, 60, 40)}


def write_chats(path, facts=FACTS, repeats=4):
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in facts.items()]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in repeats * turns))


def write_table(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def sentence(random, word):
    return " ".join(random.permutation([word, *random.choice(FILLERS, random.integers(1, 5))]))


def write_reviews(path, count=90, seed=0):
    random, topics = np.random.default_rng(seed), (count * list(TOPICS))[:count]
    rows = [[sentence(random, random.choice(TOPICS[t])), t, 100 + 10 * list(TOPICS).index(t)] for t in topics]
    write_table(path, ["review", "topic", "stars"], rows)


def write_photos(folder, count=12):
    random = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = np.clip(random.normal(colour, 30, (24, 28, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.{'png' if index % 2 else 'jpg'}")


def write_decoder(folder):
    """Its layers add little and its last norm is large, so that a few steps of LoRA can make it sure of a token."""

    def pliable(tensors):
        quiet = {name: value / 100 for name, value in tensors.items() if "o_proj" in name or "down_proj" in name}
        return quiet | {"model.norm.weight": np.full_like(tensors["model.norm.weight"], 2)}

    return write_folder(LLAMA.but(leftovers=pliable), folder, tokenizer=True)


def write_q4_decoder(path):
    cotan.convert_model(write_decoder(path.parent / "llama"), path, quantize="q4_0")


def as_if_pretrained(tensors):
    """Its first token takes in all the words. The fillers are much alike, and so are each topic's words."""
    quiet = (
        "bias",
        "position_embeddings.weight",
        "token_type_embeddings.weight",
        "query.weight",
        "output.dense.weight",
    )
    changed = {name: 0.1 * value for name, value in tensors.items() if name.endswith(quiet)}
    changed |= {name: value for name, value in tensors.items() if name.endswith("attention.output.dense.weight")}
    words = tensors["embeddings.word_embeddings.weight"].copy()
    for row, word in enumerate(WORDS, len(SPECIAL)):
        kind = next((index for index, topic in enumerate(TOPICS.values(), 1) if word in topic), 0)
        words[row] = words[-1 - kind] + 0.2 * words[row]
    return changed | {"embeddings.word_embeddings.weight": words}


def write_text_encoder(folder):
    unused = [f"[unused{index}]" for index in range(VOCABULARY - len(SPECIAL) - len(WORDS))]
    settings = {"tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "do_lower_case": True}}
    write_folder(ENCODERS["bert"].but(files=settings, leftovers=as_if_pretrained), folder)
    (folder / "vocab.txt").write_text("\n".join([*SPECIAL, *WORDS, *unused]) + "\n")
    return folder


def write_picture_encoder(folder):
    sizes = {"size": {"shortest_edge": 22}, "do_center_crop": True, "crop_size": {"height": 20, "width": 20}}
    settings = {"image_processor_type": "BitImageProcessor", "image_mean": 3 * [0.5], "image_std": 3 * [0.25]} | sizes
    return write_folder(ENCODERS["dinov2"].but(files={"preprocessor_config.json": settings}), folder)
