"""llama.cpp computes what cotan does with the GGUF files that cotan writes, which proves the conventions both ways."""

import os
from collections import Counter
from functools import partial
from pathlib import Path

import cotan
import llama_cpp
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from tiny_models import DECODERS, GEMMA2, LLAMA, ORIGINAL, PHI3, longrope, plain_tokens, write_folder

THREADS = int(os.environ.get("OMP_NUM_THREADS", "2"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS, TOKENS = 3, 1024  # each runtime rounds activations to bytes in its own way, which on one text is up to 0.8%
PROMPT, REPLY = 100, 24

# llama.cpp ignores their windows, as `convert` says; or GGUF cannot hold them; or they need a short text.
LEFT_OUT = {"mistral", "mistral-layer-types", "qwen2-window", "phi3"}
LEFT_OUT |= {"llama-biases", "qwen3-layer-types", "gemma2-no-caps", "gpt2-unscaled", "llama-dynamic", "phi3-short"}
CASES = {name: case for name, case in DECODERS.items() if name not in LEFT_OUT} | {
    "llama-biases": LLAMA.with_config(attention_bias=True, mlp_bias=True, head_dim=8),
    "llama-longrope": LLAMA.with_config(rope_scaling=longrope(8, type="longrope", **{ORIGINAL: 8})),
    "gemma2-27b": GEMMA2.with_config(num_hidden_layers=46, query_pre_attn_scalar=16),
    "phi3": PHI3,
    # llama.cpp chooses the factors by the size of its cache, which is at least 256.
    "phi3-short": PHI3.with_config(
        **{ORIGINAL: 256}, max_position_embeddings=1024, rope_scaling=longrope(8, type="longrope")
    ),
}


def open_in_llama_cpp(path, context, **options):
    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    return llama_cpp.Llama(str(path), n_ctx=context, logits_all=True, verbose=False, **threads, **options)


def logits_in(llama, tokens):
    llama.reset()
    llama.eval(tokens)
    return llama.scores[: len(tokens)]


def logits_of(path, tokens):
    session = cotan.Session("cpu").with_threads(THREADS)
    return np.asarray(cotan.load_model(path).run_on(session, {"input_ids": np.array([tokens], np.int64)})[0])[0]


@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_gives_a_folders_logits(name, tmp_path):
    folder = write_folder(CASES[name], tmp_path / "model", tokenizer=True)
    cotan.convert_model(folder, tmp_path / "a.gguf", dtype="f32")
    tokens = plain_tokens(name)["input_ids"][0].tolist()
    llama = open_in_llama_cpp(tmp_path / "a.gguf", 256, type_k=llama_cpp.GGML_TYPE_F32, type_v=llama_cpp.GGML_TYPE_F32)
    expected = logits_of(folder, tokens)
    # Its GELU is a table of f16.
    np.testing.assert_allclose(logits_in(llama, tokens), expected, rtol=0, atol=2e-3 * np.abs(expected).max())
    np.testing.assert_allclose(
        logits_of(tmp_path / "a.gguf", tokens), expected, rtol=0, atol=1e-4 * np.abs(expected).max()
    )


def perplexity(logits_for, texts):
    """Of each token but the first of each text."""
    losses = []
    for tokens in texts:
        logits = logits_for(tokens)[:-1]
        tops = logits.max(-1)
        totals = np.log(np.exp(logits - tops[:, None]).sum(-1, dtype=np.float64)) + tops
        losses.append(totals - logits[np.arange(len(logits)), tokens[1:]])
    return float(np.exp(np.mean(losses)))


@pytest.mark.parametrize("quantize", [None, "q8_0", "q4_0", "q4_k_m"])
def test_smollm2_has_the_perplexity_that_it_has_in_llama_cpp(quantize, tmp_path):
    path = tmp_path / "smol.gguf"
    assert (
        cotan.convert_model(
            snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]), path, quantize=quantize
        )
        == []
    )
    text = "".join((Path(__file__).parents[2] / f"docs/{page}.md").read_text() for page in ("architecture", "compiler"))
    llama = open_in_llama_cpp(path, TOKENS)
    tokens = list(cotan.load_tokenizer(path).encode(text))
    assert tokens == llama.tokenize(text.encode(), add_bos=False)

    texts = np.reshape(tokens[: TEXTS * TOKENS], (TEXTS, TOKENS)).tolist()
    ours, theirs = perplexity(partial(logits_of, path), texts), perplexity(partial(logits_in, llama), texts)
    print(f"{quantize or 'f16'}: cotan {ours:.3f}, llama.cpp {theirs:.3f}")
    assert ours == pytest.approx(theirs, rel=0.01)

    # Generating has other kernels, and an f16 cache. Each token that it chooses is llama.cpp's likeliest, or nearly.
    generator = cotan.Generator(cotan.load_language_model(path), device=cotan.Session("cpu").with_threads(THREADS))
    reply = list(generator.generate(tokens[:PROMPT], max_tokens=REPLY, temperature=0).tokens)
    logits = logits_in(llama, tokens[:PROMPT] + reply)[PROMPT - 1 : -1]
    assert len(reply) == REPLY and np.max(logits.max(-1) - logits[np.arange(REPLY), reply]) < 0.3

    if quantize == "q4_k_m":  # as llama-quantize has them
        formats = Counter(
            tensor.format.name for tensor in cotan.load_gguf(path).tensors.values() if tensor.format is not None
        )
        assert formats == {"Q5_0": 166, "Q8_0": 15, "Q6_K": 14, "Q4_K": 16}
