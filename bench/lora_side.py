"""cotan or PEFT training LoRA on one model, in a process of its own. lora.py starts it.

It answers after its first step, and then takes a step for each line of input. Every step has other tokens. cotan's
side on a folder writes its first A matrices to a file, and PEFT's starts from those.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from system import peak_bytes

RANK, BATCH, RATE = 8, (2, 256), 2e-4
SMALLEST_VOCABULARY = 49152
A_SUFFIX = ".weight.lora_a"

Step = Callable[[Any], float]


def with_cotan(path: Path, threads: int, first_weights: Path) -> Step:
    import cotan

    loss, optimizer = cotan.next_token_loss("input_ids"), cotan.AdamW(RATE, weight_decay=0)
    trainer = cotan.Trainer(cotan.load_model(path), loss, optimizer, device="cpu", threads=threads, lora_rank=RANK)
    if path.is_dir():
        params = trainer.step_graph({"input_ids": np.zeros(BATCH, np.int64)}).params()
        names = [name for name in params if name.endswith(A_SUFFIX) and not name.startswith("training/")]
        first: dict[str, Any] = {name: np.array(params[name].tensor) for name in names}
        np.savez(first_weights, **first)
    return lambda tokens: trainer.step({"input_ids": tokens}).loss()


def with_peft(path: Path, threads: int, first_weights: Path) -> Step:
    import peft
    import torch
    import transformers

    torch.set_num_threads(threads)
    base = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")).train()
    for name, a in np.load(first_weights).items() if first_weights.exists() else []:
        base.get_submodule(name.removesuffix(A_SUFFIX)).lora_A["default"].weight.data.copy_(torch.from_numpy(a))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, weight_decay=0, fused=True)

    def step(tokens: Any) -> float:
        ids = torch.from_numpy(tokens)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def main() -> None:
    name, path, threads, first_weights = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    random = np.random.default_rng(0)

    def answer(timed: str, start: float) -> None:
        loss = step(random.integers(0, SMALLEST_VOCABULARY // 2, BATCH))
        print(
            json.dumps({timed: time.perf_counter() - start, "loss": loss, "bytes": peak_bytes()}),
            file=answers,
            flush=True,
        )

    start = time.perf_counter()
    step = {"cotan": with_cotan, "peft": with_peft}[name](Path(path), int(threads), Path(first_weights))
    answer("first", start)
    for _ in sys.stdin:
        answer("seconds", time.perf_counter())


if __name__ == "__main__":
    main()
