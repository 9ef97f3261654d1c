"""Published tokenizers give the tokens of Hugging Face's `tokenizers` on a megabyte of text in many scripts."""

from pathlib import Path

import pytest
import tokenizers
from cotan import load_tokenizer
from huggingface_hub import snapshot_download
from tiny_tokenizers import SENTENCES, text_in_many_scripts

WITH_STAGES = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "facebook/bart-large-mnli",
    "openai/whisper-tiny",
    "distilbert/distilbert-base-uncased",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "google-t5/t5-small",
    "google/flan-t5-small",
]
WITH_ONLY_A_VOCABULARY = ["dslim/bert-base-NER", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
FILES = ["tokenizer*.json", "config.json", "vocab.*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"]


def download(name):
    return Path(snapshot_download(name, allow_patterns=FILES))


@pytest.fixture(scope="module")
def megabyte():
    return text_in_many_scripts(1 << 20, extras=["<|endoftext|>", "<|im_end|>", "[SEP]", "[MASK]", "<mask>", "</s>"])


def assert_same_tokens(ours, oracle, text):
    oracle.no_truncation()
    oracle.no_padding()
    tokens = oracle.encode_batch_fast([text])[0].ids
    # Not compared in the assertions, which would take minutes to describe a difference.
    are_same = ours.encode(text, parse_special_tokens=True) == tokens, ours.decode(tokens) == oracle.decode(tokens)
    assert are_same == (True, True)
    pair = oracle.encode(*SENTENCES[:2])
    assert ours.encode_pair(*SENTENCES[:2]) == (pair.ids, pair.type_ids)


@pytest.mark.parametrize("name", WITH_STAGES)
def test_a_megabyte_has_the_same_tokens(name, megabyte):
    folder = download(name)
    assert_same_tokens(load_tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), megabyte)


@pytest.mark.parametrize("name", WITH_ONLY_A_VOCABULARY)
def test_a_vocabulary_alone_has_the_tokens_of_transformers(name, megabyte):
    from transformers import AutoTokenizer

    folder = download(name)
    assert_same_tokens(load_tokenizer(folder), AutoTokenizer.from_pretrained(folder).backend_tokenizer, megabyte)


def test_a_conversation_has_the_tokens_of_transformers():
    from transformers import PreTrainedTokenizerFast

    folder = download(WITH_STAGES[0])
    messages = [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(SENTENCES)]
    oracle = PreTrainedTokenizerFast.from_pretrained(folder)
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert load_tokenizer(folder).encode_chat(messages) == expected
