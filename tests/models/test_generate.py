"""The example that generates text, against ONNX Runtime with a cache that simply grows."""

import runpy
import sys
from pathlib import Path

import cotan
import numpy as np
import onnxruntime
import torch
import transformers

EXAMPLE = Path(__file__).parents[2] / "examples/generate.py"
MODEL = "distilbert/distilgpt2"
PROMPT = "The old lighthouse stood at the edge of the harbour, and every night its keeper"


def greedy_tokens(path, prompt, count):
    session = onnxruntime.InferenceSession(path)
    past = {entry.name: np.zeros((1, 12, 0, 64), np.float32) for entry in session.get_inputs()[3:]}
    tokens, seen = list(prompt), 0
    for _ in range(count):
        feeds = {
            "input_ids": np.array([tokens[seen:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens))[None],
        }
        logits, *present = session.run(None, feeds | past)
        past, seen = dict(zip(past, present, strict=True)), len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def test_greedy_tokens_equal_onnx_runtimes(monkeypatch, capsys):
    example = runpy.run_path(str(EXAMPLE))
    path = example["export"](MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.encode(PROMPT)
    expected = greedy_tokens(path, prompt, 32)
    assert len(set(expected)) > 4, "a model that repeats one token would hide a wrong cache"
    whole = transformers.AutoModelForCausalLM.from_pretrained(MODEL)(torch.tensor([prompt + expected[:-1]])).logits
    assert whole[0, -32:].argmax(-1).tolist() == expected, "the export's cache is wrong"

    assert list(example["generate"](cotan.load_onnx(path), prompt, 32)) == expected

    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["generate.py", PROMPT, "--tokens", "8"])
    example["main"]()
    assert capsys.readouterr().out == tokenizer.decode(prompt + expected[:8]) + "\n"
