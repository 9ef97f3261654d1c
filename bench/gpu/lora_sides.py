"""The sides of tuning.py: cotan, and Transformers with PEFT."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpu_jobs import Side
from gpu_torch import in_mode, training_step
from gpu_workloads import COMPARED_STEPS, DEVICE, LEARNING_RATE, WEIGHT_DECAY
from safetensors.numpy import save_file
from safetensors.torch import load_file

RANK = 16


@dataclass(frozen=True)
class Tuning:
    model: Path
    batch: dict[str, Any]
    factors: Path  # cotan saves the adapters' first values here, and the peers take them

    def on_card(self) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(array).to(DEVICE) for name, array in self.batch.items()}


def prepare_cotan(tuning: Tuning, report: Path | None) -> Side:
    import cotan
    from gpu_cotan import profiler  # once the build is on the path

    batch, optimizer = tuning.on_card(), cotan.AdamW(lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    model, loss = cotan.load_model(tuning.model), cotan.next_token_loss("labels")
    trainer = cotan.Trainer(model, loss, optimizer, device=DEVICE, policy="mixed-bf16", lora_rank=RANK)
    trainer.prepare(batch)
    save_file({weight: np.array(first) for weight, (first, _) in trainer.adapter().updates.items()}, tuning.factors)
    profile = profiler(lambda: trainer.profile(batch), report)
    return Side(lambda: trainer.step(batch), lambda result: result.loss(), COMPARED_STEPS, profile)


def load_peer(tuning: Tuning, side: str) -> torch.nn.Module:
    from peft import LoraConfig, get_peft_model  # which may open the card
    from transformers import AttentionInterface, LlamaForCausalLM
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if side == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    # Under its own name, a compiled model would be given a mask, which rules out the fastest kernels.
    AttentionInterface.register("causal", sdpa_attention_forward)
    attention = "sdpa" if "position_ids" in tuning.batch else "causal"
    dtype = torch.float32 if side == "f32" else torch.bfloat16
    base = LlamaForCausalLM.from_pretrained(tuning.model, dtype=dtype, attn_implementation=attention)
    if side == "f32":
        base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    settings = LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model: torch.nn.Module = get_peft_model(base.to(DEVICE), settings, autocast_adapter_dtype=False)
    for name, first in (load_file(tuning.factors) if tuning.factors.exists() else {}).items():
        base.get_submodule(name.removesuffix(".weight")).lora_A["default"].weight.data.copy_(first)
    return model.train()


def prepare_peer(tuning: Tuning, side: str) -> Side:
    batch, model = tuning.on_card(), load_peer(tuning, side)
    for tensor in batch.values():
        torch._dynamo.mark_static_address(tensor)
    mode = side if side in ("compiled", "captured") else "eager"
    objective = in_mode(lambda: model(**batch, use_cache=False).loss, mode)
    return training_step(objective, [each for each in model.parameters() if each.requires_grad], mode)
