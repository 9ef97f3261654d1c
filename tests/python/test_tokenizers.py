"""Tokenizers give the tokens and the text that Hugging Face's `tokenizers` gives, and bad files get clear errors."""

import base64
import functools
import json
import random

import numpy as np
import pytest
import tiny_models
import tokenizers
from cotan import Error, ErrorKind, TextStream, convert_model, load_tokenizer, save_gguf
from tiny_tokenizers import DECODERS, FAMILIES, SENTENCES, text_in_many_scripts, write_folder
from tokenizers import Regex, models
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

TEXT = text_in_many_scripts(6000)


@functools.cache
def published(family):
    return FAMILIES[family]().to_str()


def both(folder, family, **config):
    """cotan's, and the oracle."""
    oracle = tokenizers.Tokenizer.from_str(published(family))
    return load_tokenizer(write_folder(folder, oracle, **config)), oracle


def texts_for(oracle):
    added = [token.content for token in oracle.get_added_tokens_decoder().values()]
    short = [text_in_many_scripts(30, seed, added) for seed in range(60)]
    return ["", " ", "a" * 101, *SENTENCES, *added, *short, text_in_many_scripts(10_000, extras=added)]


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_text_are_those_of_the_library(tmp_path, family):
    ours, oracle = both(tmp_path, family)
    assert ours.size == oracle.get_vocab_size()
    for text in texts_for(oracle):
        tokens = oracle.encode(text).ids
        assert ours.encode(text, parse_special_tokens=True) == tokens, text
        for skip in [True, False]:
            assert ours.decode(tokens, skip_special_tokens=skip) == oracle.decode(tokens, skip), text
    for add in [True, False]:
        pair = oracle.encode(*SENTENCES[:2], add_special_tokens=add)
        assert ours.encode_pair(*SENTENCES[:2], add_special_tokens=add) == (pair.ids, pair.type_ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_special_token_in_a_text_stays_text(tmp_path, family):
    ours, oracle = both(tmp_path, family)
    special = {token: added.content for token, added in oracle.get_added_tokens_decoder().items() if added.special}
    text = " ".join(special.values()) + "＜s>"
    assert set(ours.encode(text, add_special_tokens=False)) & set(special) <= {ours.special("unk")}
    if family != "xlm_roberta":  # whose model has them as pieces too, and in the library gives them
        oracle.encode_special_tokens = True
        assert ours.encode(text) == oracle.encode(text).ids


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stream_gives_whole_characters_as_soon_as_it_can(tmp_path, family):
    ours, oracle = both(tmp_path, family)
    tokens = ours.encode("".join(SENTENCES[3:6]))
    stream, text = TextStream(ours), ""
    for count, token in enumerate(tokens, 1):
        text += stream.push(token)
        if "\ufffd" not in (expected := oracle.decode(tokens[:count])):
            assert text == expected
            rest = TextStream(ours, context=tokens[:count])
            assert text + "".join(map(rest.push, tokens[count:])) == oracle.decode(tokens)
    assert stream.finish() == ""


def test_broken_characters_become_replacement_characters(tmp_path):
    ours, oracle = both(tmp_path, "gpt2")
    tokens = random.Random(0).choices(range(ours.size + 5), k=5000)
    assert ours.decode(tokens) == oracle.decode(tokens)
    ours, _ = both(tmp_path, "llama2")
    assert ours.decode([ours.find(f"<0x{byte:02X}>") for byte in b"\xc3\xa9\xffa\xe2\x82"]) == "é\ufffda\ufffd\ufffd"


STAGES = [
    *[{"normalizer": make()} for make in [norm.NFC, norm.NFD, norm.NFKC, norm.NFKD, norm.Lowercase, norm.StripAccents]],
    {"normalizer": norm.BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=True)},
    {"normalizer": norm.Replace(Regex(r"\s+$|^\W|\b\d*"), "_")},
    {"pre_tokenizer": pre.Digits(individual_digits=False)},
    {"pre_tokenizer": pre.Punctuation("contiguous")},
    {"pre_tokenizer": pre.CharDelimiterSplit("e")},
    *[{"pre_tokenizer": pre.Sequence([pre.Punctuation(), pre.Metaspace("_", s)])} for s in ["first", "never"]],
    *[
        {"pre_tokenizer": pre.Split(Regex(pattern), behavior, invert)}
        for pattern in [r"[\s\u0400-\u04ff]", r"\w*"]
        for behavior in ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
        for invert in [False, True]
    ],
]


@pytest.mark.parametrize("stages", STAGES, ids=str)
def test_each_step_gives_the_words_of_the_library(tmp_path, stages):
    normalizer, splitter = stages.get("normalizer"), stages.get("pre_tokenizer", pre.Split(Regex("."), "isolated"))
    words = splitter.pre_tokenize_str(normalizer.normalize_str(TEXT) if normalizer else TEXT)
    spellings = dict.fromkeys(["<unk>", *(word for word, _ in words if len(word) < 200)])
    oracle = tokenizers.Tokenizer(models.WordLevel({word: token for token, word in enumerate(spellings)}, "<unk>"))
    oracle.normalizer, oracle.pre_tokenizer = normalizer, splitter
    assert load_tokenizer(write_folder(tmp_path, oracle)).encode(TEXT) == oracle.encode(TEXT).ids


@pytest.mark.parametrize("family", ["llama3", "gemma", "xlm_roberta"])
def test_long_runs_are_within_the_limits(tmp_path, family):
    ours, oracle = both(tmp_path, family)
    text = "".join(run * 20_000 for run in ["er", " ", "7", "\u0301\u0323"]) + "."
    assert ours.encode(text) == oracle.encode(text).ids


def test_older_spellings_are_read_and_nothing_is_cut(tmp_path):
    file = json.loads(published("gpt2"))
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    del file["model"]["type"]
    file |= {"truncation": {"max_length": 8}, "padding": {"strategy": {"Fixed": 10_000}}}
    ours = load_tokenizer(write_folder(tmp_path, file) / "tokenizer.json")
    assert ours.encode(TEXT) == tokenizers.Tokenizer.from_str(published("gpt2")).encode(TEXT).ids


@pytest.mark.parametrize(
    ("family", "config"), [("bert", {}), ("gpt2", {}), ("roberta", {"add_prefix_space": True})], ids=str
)
def test_a_folder_may_have_only_a_vocabulary(tmp_path, family, config):
    oracle = tokenizers.Tokenizer.from_str(published(family))
    oracle.model.save(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours, pair = load_tokenizer(tmp_path), oracle.encode(TEXT, "Again")
    assert ours.encode_pair(TEXT, "Again") == (pair.ids, pair.type_ids)
    assert ours.decode(pair.ids) == oracle.decode(pair.ids)


def test_the_configuration_gives_roles_and_further_tokens(tmp_path):
    size = tokenizers.Tokenizer.from_str(published("qwen")).get_vocab_size()
    listed = {str(size): {"content": "<|new|>", "special": True}}
    config = {"bos_token": None, "eos_token": {"content": "<|im_end|>"}, "pad_token": "<|new|>", "add_eos_token": True}
    ours, oracle = both(tmp_path, "qwen", added_tokens_decoder=listed, **config)
    assert [ours.special(role) for role in ["bos", "eos", "pad"]] == [None, oracle.token_to_id("<|im_end|>"), size]
    assert ours.encode("<|new|>", parse_special_tokens=True) == [size]
    (tmp_path / "model.onnx").touch()
    assert load_tokenizer(tmp_path / "model.onnx").size == size + 1
    with pytest.raises(Error, match='no role "eot"'):
        ours.special("eot")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_byte_order_mark_is_no_part_of_a_file(tmp_path, name):
    tiny_models.write_folder("llama", tmp_path, tokenizer=True)
    (tmp_path / "chat_template.jinja").write_text(tiny_models.CHAT_TEMPLATE)
    messages = [{"role": "user", "content": "Hi"}]
    expected = load_tokenizer(tmp_path).encode_chat(messages)
    (tmp_path / name).write_bytes("\ufeff".encode() + (tmp_path / name).read_bytes())
    assert load_tokenizer(tmp_path).encode_chat(messages) == expected


def test_a_role_leaves_an_ordinary_token_ordinary(tmp_path):
    ours, oracle = both(tmp_path, "gpt2", pad_token="!")
    assert ours.special("pad") == oracle.token_to_id("!")
    assert ours.decode(ours.encode("Oh!")) == "Oh!"


def gguf_metadata(family):
    """As llama.cpp's converter writes it."""
    file, oracle = json.loads(published(family)), tokenizers.Tokenizer.from_str(published(family))
    spellings = [oracle.id_to_token(token) for token in range(oracle.get_vocab_size())]
    added = {token["id"]: 3 if token["special"] else 4 for token in file["added_tokens"]}
    keys = {"tokens": spellings, "token_type": np.int32([added.get(token, 1) for token in range(len(spellings))])}
    names = {"gpt2": "gpt-2", "smollm2": "smollm", "llama3": "llama-bpe", "qwen": "qwen2"}
    if family in names:
        merges = [" ".join(pair) for pair in file["model"]["merges"]]
        keys |= {"model": "gpt2", "pre": names[family], "merges": merges, "bos_token_id": 0}
    elif family == "bert":
        marked = [s if t in added else s[2:] if s.startswith("##") else "▁" + s for t, s in enumerate(spellings)]
        keys |= {"model": "bert", "tokens": marked, "unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    elif family == "xlm_roberta":
        rules = base64.b64decode(file["normalizer"]["normalizers"][0]["precompiled_charsmap"])
        keys |= {"model": "t5", "scores": np.float32([score for _, score in file["model"]["vocab"]])}
        keys |= {"precompiled_charsmap": np.frombuffer(rules, np.uint8), "remove_extra_whitespaces": True}
        keys |= {"add_space_prefix": True, "add_bos_token": True}
        keys |= {"bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3}
    else:
        scores = -np.arange(len(spellings), dtype=np.float32)
        keys |= {"model": "llama", "scores": scores, "add_space_prefix": family != "gemma"}
    return {"general.architecture": family} | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    "family", ["gpt2", "smollm2", "llama3", "qwen", "llama2", "phi3", "gemma", "bert", "xlm_roberta"]
)
def test_a_gguf_file_gives_the_same_tokens(tmp_path, family):
    save_gguf({}, tmp_path / "model.gguf", metadata=gguf_metadata(family))
    ours, oracle = load_tokenizer(tmp_path / "model.gguf"), tokenizers.Tokenizer.from_str(published(family))
    for text in texts_for(oracle):
        if family == "phi3":
            text = text.replace("</s>", "")  # which in Phi-3 swallows spaces too
        tokens = oracle.encode(text).ids
        assert ours.encode(text, parse_special_tokens=True) == tokens, text
        assert ours.decode(tokens) == oracle.decode(tokens), text


def test_gemma_is_read_rightly_from_a_file_that_says_too_little(tmp_path):
    metadata, oracle = gguf_metadata("gemma"), tokenizers.Tokenizer.from_str(published("gemma"))
    del metadata["tokenizer.ggml.add_space_prefix"]
    metadata["tokenizer.ggml.token_type"][[oracle.token_to_id(f"<{mark}_of_turn>") for mark in ("start", "end")]] = 1
    save_gguf({}, tmp_path / "model.gguf", metadata=metadata)
    text = "<start_of_turn>user\nHi there<end_of_turn>"
    assert load_tokenizer(tmp_path / "model.gguf").encode(text, parse_special_tokens=True) == oracle.encode(text).ids


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "falcon", '"falcon", a way to split words that cotan lacks'),
        ("model", "rwkv", '"rwkv", and cotan has only'),
        ("token_type", np.int32([1]), "has 1 entries for"),
        ("merges", ["a nothing"], 'needs "nothing", which the vocabulary lacks'),
    ],
)
def test_a_bad_gguf_tokenizer_is_refused(tmp_path, key, value, message):
    save_gguf({}, tmp_path / "model.gguf", metadata=gguf_metadata("gpt2") | {f"tokenizer.ggml.{key}": value})
    with pytest.raises(Error, match=f"model.gguf: .*{message}"):
        load_tokenizer(tmp_path / "model.gguf")


def as_gguf(folder, tokenizer):
    tiny_models.write_folder(tiny_models.DECODERS["llama"].with_config(vocab_size=700), folder)
    convert_model(write_folder(folder, tokenizer, chat_template="{{ 1 }}"), folder / "model.gguf")
    return folder / "model.gguf"


@pytest.mark.parametrize("family", [make.__name__ for make in DECODERS])
def test_a_tokenizer_survives_conversion_to_gguf(tmp_path, family):
    oracle = tokenizers.Tokenizer.from_str(published(family))
    ours = load_tokenizer(as_gguf(tmp_path, oracle))
    assert (ours.size, ours.chat_template) == (oracle.get_vocab_size(), "{{ 1 }}")
    for text in texts_for(oracle):
        tokens = oracle.encode(text).ids
        assert ours.encode(text, parse_special_tokens=True) == tokens, text
        assert ours.decode(tokens) == oracle.decode(tokens), text


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("bert", {}, "only those that merge pairs"),
        ("roberta", {}, "a space before the text"),
        ("gpt2", {"normalizer": {"type": "Lowercase"}}, "a normalizer other than NFC"),
        ("gpt2", {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}}, "no name"),
        ("gpt2", {"added_tokens": [{"id": 650, "content": "a\0"}]}, "a zero byte"),
        ("llama2", {"pre_tokenizer": {"type": "Digits", "individual_digits": True}}, "it splits words"),
    ],
)
def test_what_llama_cpp_would_tokenize_otherwise_is_not_converted(tmp_path, family, change, reason):
    with pytest.raises(Error, match=f"GGUF cannot hold this tokenizer: .*{reason}"):
        as_gguf(tmp_path, json.loads(published(family)) | change)


def splitting(pattern):
    return {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}}


DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"normalizer": {"type": "Nmt"}}, 'normalizer: cotan lacks the type "Nmt"'),
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, 'pre_tokenizer: cotan lacks the type "UnicodeScripts"'),
        ({"decoder": {"type": "CTC"}}, 'decoder: cotan lacks the type "CTC"'),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [], "dropout": 0.1}}, '"dropout"'),
        ({"model": {"type": "BPE", "vocab": {"a": 2**31}, "merges": []}}, "past the limit"),
        ({"model": {"type": "BPE", "vocab": {"a": "0"}, "merges": []}}, '"a" is a string, where a number'),
        ({"model": {"type": "Unigram", "vocab": [["a", 0]], "unk_id": 1}}, '"unk_id" is 1'),
        ({"added_tokens": [{"id": 5, "content": "<new>"}]}, 'the token 5 is both .* and the added "<new>"'),
        ({"post_processor": {"type": "BertProcessing", "cls": ["", 0], "sep": ["", 9999]}}, "9999 goes round"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "////AAAA"}}, "claims a trie"),
        ({"normalizer": {"type": "Sequence", "normalizers": [DOUBLING] * 40}}, "over 64 times as long"),
        (splitting("(a"), "missing closing parenthesis"),
        (splitting("[a[b]]"), r"lacks its \[ within a class"),
        (splitting(r"(a|aa)+\d"), "too costly"),
    ],
)
def test_a_bad_or_unknown_part_is_named(tmp_path, change, message):
    with pytest.raises(Error, match=message):
        load_tokenizer(write_folder(tmp_path, json.loads(published("gpt2")) | change)).encode("a" * 60 + " 1")


@pytest.mark.parametrize(
    ("name", "contents", "kind", "message"),
    [
        ("README.md", b"", ErrorKind.BadFile, "it has no tokenizer"),
        ("tokenizer.model", b"", ErrorKind.Unsupported, "does not read tokenizer.model, and needs a tokenizer.json"),
        ("vocab.txt", b"a", ErrorKind.Unsupported, 'class "" needs a tokenizer.json'),
        ("tokenizer.json", b'{"model": {"vo', ErrorKind.BadFile, "tokenizer.json: it is not valid JSON.*offset 14"),
        ("tokenizer.json", b'{"\\ud800": 1}', ErrorKind.BadFile, "not valid JSON"),
        ("tokenizer.json", b'"\xff"', ErrorKind.BadFile, "not UTF-8"),
        ("tokenizer.json", b"[" * 100, ErrorKind.Unsupported, "nest past the limit"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", ErrorKind.BadFile, "Git LFS pointer"),
    ],
)
def test_a_folder_without_a_usable_tokenizer_says_why(tmp_path, name, contents, kind, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(Error, match=message) as caught:
        load_tokenizer(tmp_path)
    assert caught.value.kind == kind


def test_the_command_takes_a_file_whole(tmp_path, cotan):
    ours, oracle = both(tmp_path, "llama3")
    text, file = "\ufeff<|eot|>\r\n" + TEXT + "\n", tmp_path / "text.txt"
    file.write_bytes(text.encode())

    def tokens(*flags):
        return json.loads(cotan("tokenize", tmp_path, file, "--json", *flags).stdout)["tokens"]

    assert tokens("--parse-special-tokens") == oracle.encode(text).ids
    assert tokens() == ours.encode(text) != oracle.encode(text).ids
    assert tokens("--no-special-tokens") == tokens()[1:]
    assert cotan("tokenize", tmp_path, "-", input="a").stdout.split() == ["0", "<|begin|>", str(ours.find("a")), "a"]

    file.write_bytes(b"one\ncaf\xe9 noir")
    message = "text.txt: the text is not UTF-8: the byte 0xE9 at offset 7, in line 2"
    assert message in cotan("tokenize", tmp_path, file, status=1).stderr
    assert "Is a directory" in cotan("tokenize", tmp_path, tmp_path, status=1).stderr
