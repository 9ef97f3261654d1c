"""What real exporters write generates ONNX Runtime's tokens, as a language model and in a caller's own loop."""

import subprocess
import sys

import cotan
import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import zoo

STORY = "The old lighthouse stood at the edge of the harbour, and every night its keeper"


def logits_along(run, session, prompt, tokens):
    """Those before each of `tokens`, from a loop whose cache grows."""
    inputs = {entry.name: entry.shape for entry in session.get_inputs()}
    pasts = {
        name: np.zeros((1, shape[1], 0, shape[3] if isinstance(shape[3], int) else 64), np.float32)
        for name, shape in inputs.items()
        if len(shape) == 4
    }
    presents = [entry.name.replace("present", "past_key_values") for entry in session.get_outputs()[1:]]
    rows, seen = [], 0
    for new in [prompt, *([token] for token in tokens[:-1])]:
        feeds = {"input_ids": np.array([new]), "attention_mask": np.ones((1, seen + len(new)), np.int64)}
        if "position_ids" in inputs:
            feeds["position_ids"] = np.arange(seen, seen + len(new))[None]
        logits, *outputs = run(feeds | pasts)
        pasts, seen = dict(zip(presents, outputs, strict=True)), seen + len(new)
        rows.append(np.asarray(logits)[0, -1])
    return np.stack(rows)


def both_loops(path, model, prompt):
    tokens = cotan.Generator(model, "cpu").generate(prompt, max_tokens=24, temperature=0, ignore_end_tokens=True).tokens
    assert len(set(tokens)) > 4, "a model that repeats one token would hide a wrong cache"
    session = onnxruntime.InferenceSession(path)
    expected = logits_along(lambda feeds: session.run(None, feeds), session, prompt, tokens)
    return tokens, expected, logits_along(lambda feeds: model.func.run_on("cpu", feeds), session, prompt, tokens)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_pytorchs_export_with_a_past(name, tmp_path):
    if name == "gpt2":
        path, context = zoo.file_with_past("openai-community/gpt2"), 1024
    else:
        path, context = tmp_path / "model.onnx", 32768
        zoo.export_with_past(zoo.seeded_llama("sdpa"), path)
    model = cotan.load_language_model(path)
    assert model.context == context
    tokens, expected, own = both_loops(path, model, [464, 968, 582, 373, 379, 262, 886, 286])
    assert tokens == expected.argmax(-1).tolist()
    np.testing.assert_allclose(own, expected, 0, 1e-4 * np.abs(expected).max())


def test_genais_int4_is_as_close_to_the_float_model_as_in_onnx_runtime():
    import torch
    import transformers

    patterns = ["*.json", "*.txt", "*.safetensors"]
    source = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    folder = zoo.CACHE / "smollm2-135m-genai-int4"
    if not (folder / "tokenizer.json").exists():  # which is written last
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
        subprocess.run([*builder, "-i", source, "-o", folder, "-c", folder / "scratch"], check=True)
    model = cotan.load_language_model(folder)
    assert (model.context, model.end_tokens) == (8192, [2])
    prompt = model.tokenizer.encode(STORY)
    tokens, expected, own = both_loops(folder / "model.onnx", model, prompt)

    # Both round activations to 8 bits, each in its own way, so a near tie may go to either token.
    assert (expected.max(-1) - expected[np.arange(len(tokens)), tokens]).max() < 0.5
    with torch.no_grad():
        whole = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        exact = whole(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].numpy()
    assert np.linalg.norm(own - exact) < 1.05 * np.linalg.norm(expected - exact)
