"""Tiny tokenizers with the stages that each family publishes, and seeded text in many scripts to try them on."""

import json
import random
import struct

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

SENTENCES = [
    "The harbour's lights weren't on, so we'll wait; they'd said IT'S 12:45 (or 3.14159, or 1,000,000).",
    "def mean(xs):\n\treturn sum(xs) / len(xs)  # O(n)\r\n\r\n    <b>x_1 != y</b> https://example.org/a?b=c&d",
    "Größere Straßen führen über die Brücke. L'été, où ça? ¿Mañana? İstanbul'da ılık. Tiếng Việt khó.",
    "Съешь ещё этих мягких булок. ΟΔΟΣ της θάλασσας. Բարեւ աշխարհ. გამარჯობა. שָׁלוֹם עולם.",
    "مَرْحَبًا بالعالم ١٢٣. नमस्ते दुनिया, क्षत्रिय १२३. বাংলা ভাষা. தமிழ் மொழி. สวัสดีครับ. ሰላም ዓለም.",
    "今天天气很好，我们去公园。東京タワーへ行きましょう！ﾊﾟﾝ ＡＢＣ①²½ﬁ™. 안녕하세요, 세계. 𠀋𝒜",
    "👩‍👩‍👧 🇫🇷 👍🏽 ❤️ ∑x² ≤ ∞ € — “so” … e\u0301\u0323 \u1112\u1161\u11ab \u00a0\u3000\u200b\ufeff\x00\x1f\x85\ufffd▁",
]
# Ranges that have long been whole, from Latin to emoji.
BLOCKS = [
    (0x00, 0x7F), (0x80, 0x24F), (0x300, 0x36F), (0x391, 0x3A1), (0x400, 0x4FF), (0x5D0, 0x5EA), (0x621, 0x669),
    (0x900, 0x97F), (0xE01, 0xE3A), (0x1100, 0x11FF), (0x1E00, 0x1EFF), (0x2000, 0x2064), (0x2100, 0x23FE),
    (0x3000, 0x303F), (0x3041, 0x3096), (0x4E00, 0x9FA5), (0xAC00, 0xD7A3), (0xFF01, 0xFF9F), (0x1F300, 0x1F64F),
]  # fmt: skip

LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def text_in_many_scripts(size, seed=0, extras=()):
    """At least `size` bytes: parts of sentences, random words, runs of white space, and the `extras`."""
    chance, parts, total = random.Random(seed), [], 0
    while total < size:
        kind = chance.random()
        if kind < 0.5:
            part = chance.choice(SENTENCES)[chance.randrange(40) :][: chance.randrange(1, 90)]
        elif kind < 0.8:
            block = chance.choice(BLOCKS)
            part = "".join(chr(chance.randint(*block)) for _ in range(chance.randrange(1, 9)))
        elif kind < 0.9 and extras:
            part = chance.choice(extras)
        else:
            part = "".join(chance.choices("    \n\t\r", k=chance.randrange(1, 6)))
        parts.append(part + chance.choice(["", " "]))
        total += len(parts[-1].encode())
    return "".join(parts)


def trained(model, trainer, **stages):
    tokenizer = Tokenizer(model)
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    tokenizer.train_from_iterator([sentence.replace("\0", "") for sentence in SENTENCES] * 2, trainer)
    return tokenizer


def starting_with(tokenizer, spelling):
    tokens = [(spelling, tokenizer.token_to_id(spelling))]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{spelling} $A", f"{spelling} $A {spelling}:1 $B:1", tokens
    )
    return tokenizer


def byte_level(special, *steps, ignore_merges=False, **stages):
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=pre.ByteLevel.alphabet(), special_tokens=special, show_progress=False
    )
    model = models.BPE(ignore_merges=ignore_merges)
    return trained(model, trainer, pre_tokenizer=pre.Sequence(list(steps)), decoder=decoders.ByteLevel(), **stages)


def with_byte_fallback(special, has_prefix, **stages):
    """As converted from SentencePiece, where a token merges from any two that spell it."""
    trainer = trainers.BpeTrainer(vocab_size=400, limit_alphabet=120, show_progress=False)
    words = trained(models.BPE(), trainer, pre_tokenizer=pre.Metaspace()).get_vocab()
    pieces = [*sorted(words, key=words.get), "▁▁", "▁▁▁▁"]
    spellings = dict.fromkeys([*special, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    merges = [(p[:at], p[at:]) for p in pieces for at in range(len(p)) if p[:at] in pieces and p[at:] in pieces]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(special)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps if has_prefix else steps[:-1])
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    return starting_with(tokenizer, special[1])


def character_map(rules):
    """SentencePiece's compiled form, with a block of 256 places for each node of the trie."""
    units, bases, replacements = [256 << 10] + [1 << 31] * 511, {b"": 256}, b""
    for key, replacement in rules.items():
        path = key.encode()
        for size in range(1, len(path) + 1):
            place = bases[path[: size - 1]] ^ path[size - 1]
            if path[:size] not in bases:
                bases[path[:size]] = len(units)
                units[place] = (place ^ len(units)) << 10 | path[size - 1]
                units += [1 << 31] * 256
        units[place] |= 1 << 8
        units[bases[path]] = 1 << 31 | len(replacements)
        replacements += replacement.encode() + b"\0"
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + replacements


def gpt2():
    return byte_level(["<|endoftext|>"], pre.ByteLevel(add_prefix_space=False))


def smollm2():
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return byte_level(special, pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False))


def llama3():
    steps = pre.Split(Regex(LLAMA_3_WORDS), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = starting_with(byte_level(["<|begin|>", "<|eot|>"], *steps, ignore_merges=True), "<|begin|>")
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), tokenizer.post_processor])
    return tokenizer


def qwen():
    words = pre.Split(Regex(LLAMA_3_WORDS.replace("{1,3}", "")), "isolated")
    tokenizer = byte_level([], words, pre.ByteLevel(add_prefix_space=False, use_regex=False), normalizer=norm.NFC())
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tags = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|fim_prefix|>"]
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return tokenizer


def roberta():
    tokenizer = byte_level(["<s>", "<pad>", "</s>", "<unk>"], pre.ByteLevel(add_prefix_space=True))
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True, normalized=True)])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer


def llama2():
    normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    return with_byte_fallback(["<unk>", "<s>", "</s>"], True, normalizer=normalizer)


def mistral():
    words = pre.Metaspace(prepend_scheme="first", split=False)
    return with_byte_fallback(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"], True, pre_tokenizer=words)


def phi3():
    tokenizer = llama2()
    tokenizer.add_special_tokens([AddedToken(f"<|{name}|>", rstrip=True) for name in ["user", "assistant", "end"]])
    return tokenizer


def gemma():
    stages = {"normalizer": norm.Replace(" ", "▁"), "pre_tokenizer": pre.Split(" ", "merged_with_previous")}
    tokenizer = with_byte_fallback(["<unk>", "<bos>", "<eos>"], False, **stages)
    added = ["<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "<b>", "</b>"]
    tokenizer.add_tokens([AddedToken(content, normalized=False) for content in added])
    return tokenizer


def bert():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokenizer = trained(
        models.WordPiece(unk_token="[UNK]", max_input_chars_per_word=100),
        trainers.WordPieceTrainer(vocab_size=600, special_tokens=special, show_progress=False),
        normalizer=norm.BertNormalizer(),
        pre_tokenizer=pre.BertPreTokenizer(),
        decoder=decoders.WordPiece(),
    )
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def xlm_roberta():
    rules = {"Ａ": "A", "ﬁ": "fi", "\u00a0": " ", "\u200b": "", "e\u0301": "é", "ﾊ": "ハ", "ﾊﾟ": "パ", "＜": "<"}
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    tokenizer = trained(
        models.Unigram(),
        trainers.UnigramTrainer(vocab_size=400, special_tokens=special, unk_token="<unk>", show_progress=False),
        normalizer=norm.Sequence([norm.Precompiled(character_map(rules)), norm.Replace(Regex(" {2,}"), " ")]),
        pre_tokenizer=pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()]),
        decoder=decoders.Metaspace(),
    )
    frames = "<s> $A </s>", "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing(*frames, [("<s>", 0), ("</s>", 2)])
    return tokenizer


def word_endings():
    """The options that no family above has."""
    affixes = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}
    tokenizer = trained(
        models.BPE(unk_token="<unk>", **affixes),
        trainers.BpeTrainer(vocab_size=600, special_tokens=["<unk>"], show_progress=False, **affixes),
        normalizer=norm.Sequence([norm.NFKD(), norm.StripAccents(), norm.Lowercase(), norm.Strip()]),
        pre_tokenizer=pre.Whitespace(),
        decoder=decoders.BPEDecoder(),
    )
    tokenizer.add_tokens([AddedToken("so", single_word=True), AddedToken("WAIT", lstrip=True, rstrip=True)])
    return tokenizer


DECODERS = [gpt2, smollm2, llama3, qwen, llama2, mistral, phi3, gemma]
FAMILIES = {make.__name__: make for make in [*DECODERS, roberta, bert, xlm_roberta, word_endings]}


def write_folder(folder, tokenizer, **config):
    """`tokenizer` may be the contents of a tokenizer.json."""
    folder.mkdir(exist_ok=True)
    text = tokenizer.to_str() if isinstance(tokenizer, Tokenizer) else json.dumps(tokenizer)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
