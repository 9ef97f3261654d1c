"""Published folders of decoders give the logits and gradients that Transformers does in f32."""

import cotan
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

TEXTS = ["The old lighthouse stood at the edge of the harbour, and every night its keeper climbed", "Why is the sea"]


@pytest.mark.parametrize(
    ("repository", "param", "gradient_tolerance"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.0.self_attn.k_proj.weight", 2**-8),  # it is bf16
        ("distilbert/distilgpt2", "transformer.h.0.attn.c_attn.weight", 1e-4),
    ],
)
def test_a_batch_that_is_padded_on_the_left(repository, param, gradient_tolerance):
    folder = huggingface_hub.snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    feeds = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    feeds["position_ids"] = (feeds["attention_mask"].cumsum(1) - 1).clamp(min=0)
    is_real = feeds["attention_mask"].bool()

    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    weight = theirs.get_parameter(param).requires_grad_()
    expected = theirs(**feeds).logits
    cotangent = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0)) * is_real[..., None]
    expected.backward(cotangent)

    logits, gradient = cotan.load_model(folder).value_and_grad(param).run_on("cpu", feeds | {"d_output": cotangent})
    for got, want, tolerance in [
        (np.asarray(logits)[is_real], expected.detach()[is_real].numpy(), 2e-5),
        (np.asarray(gradient.cast("f32")), weight.grad.numpy(), gradient_tolerance),
    ]:
        np.testing.assert_allclose(got, want, 0, tolerance * np.abs(want).max())
