"""Transformers with PEFT on one workload of tuning.py, which starts it. It answers as gpu_peer.py does."""

import argparse
from collections.abc import Callable
from pathlib import Path

import gpu_torch
import torch
from gpu_peer import serve
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import Tensor
from transformers import AttentionInterface, LlamaForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def load(options: argparse.Namespace, is_packed: bool) -> torch.nn.Module:
    if options.side == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    # Under its own name, a compiled model would be given a mask, which rules out the fastest kernels.
    AttentionInterface.register("causal", sdpa_attention_forward)
    attention = "sdpa" if is_packed else "causal"
    dtype = torch.float32 if options.side == "f32" else torch.bfloat16
    base = LlamaForCausalLM.from_pretrained(options.weights, dtype=dtype, attn_implementation=attention)
    if options.side == "f32":
        base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    settings = LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules="all-linear")
    model: torch.nn.Module = get_peft_model(base.cuda(), settings, autocast_adapter_dtype=False)
    for name, first in (load_file(options.factors) if options.factors.exists() else {}).items():
        base.get_submodule(name.removesuffix(".weight")).lora_A["default"].weight.data.copy_(first)
    return model.train()


def prepare(options: argparse.Namespace) -> Callable[[], Tensor]:
    batch = load_file(options.input, device="cuda")
    model = load(options, is_packed="position_ids" in batch)
    for tensor in batch.values():
        torch._dynamo.mark_static_address(tensor)
    mode = options.side if options.side in ("compiled", "captured") else "eager"
    objective = gpu_torch.in_mode(lambda: model(**batch, use_cache=False).loss, mode)
    return gpu_torch.training_step(objective, [each for each in model.parameters() if each.requires_grad], mode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side")
    for flag, kind in {
        "weights": Path,
        "input": Path,
        "factors": Path,
        "output": Path,
        "rank": int,
        "steps": int,
    }.items():
        parser.add_argument(f"--{flag}", type=kind, required=True)
    options = parser.parse_args()
    serve(gpu_torch, lambda: prepare(options), options.steps, options.output)


if __name__ == "__main__":
    main()
