"""Seeded adapters for the tiny models, written as PEFT writes them, and the models that they must come to."""

import json

import numpy as np
from tiny_models import seeded, write_folder, write_safetensors

RANK, ALPHA = 4, 6
EMBEDDINGS = ("embed_tokens", "embeddings", "wte", "wpe", "lm_head", "pooler", "classifier")


def is_transposed(case):
    return case.config["model_type"] == "gpt2"


def updates_for(case, size=0.1, ranks=None):
    """A and B for each linear layer, by its module. `ranks` has the rank of modules that end so."""
    updates = {}
    for name, weight in case.tensors().items():
        if weight.ndim == 2 and not any(word in name for word in EMBEDDINGS):
            module = name.removesuffix(".weight")
            outputs, inputs = weight.T.shape if is_transposed(case) else weight.shape
            rank = (ranks or {}).get(module.split(".")[-1], RANK)
            a = seeded(module + "a").standard_normal((rank, inputs)) / np.sqrt(inputs)
            b = seeded(module + "b").standard_normal((outputs, rank)) * size
            updates[module] = a.astype(np.float32), b.astype(np.float32)
    return updates


def write_peft(folder, updates, tensors=None, **settings):
    folder.mkdir(exist_ok=True)
    stored = dict(tensors or {})
    for module, (a, b) in updates.items():
        stored |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    write_safetensors(folder / "adapter_model.safetensors", {f"base_model.model.{n}": t for n, t in stored.items()})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "use_dora": False, "loftq_config": {}}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder


def write_merged(case, folder, updates, scale=lambda module, rank: ALPHA / rank, tensors=None):
    """The model with the updates added by NumPy, in f32."""
    write_folder(case.but(shards=1), folder)
    merged = case.tensors() | (tensors or {})
    for module, (a, b) in updates.items():
        change = scale(module, len(a)) * b @ a
        merged[module + ".weight"] = merged[module + ".weight"] + np.float32(
            change.T if is_transposed(case) else change
        )
    write_safetensors(folder / "model.safetensors", {n: np.ascontiguousarray(t) for n, t in merged.items()})
    return folder
