"""Times a LoRA step of a seeded model of Llama-3.2-1B's shape on an NVIDIA GPU, and prints those tables of the docs.

python bench/gpu/tuning.py --build build [4x512 4x2048 4x2048-packed 4x2048-q4_0] [--sides cotan liger]

The peers are Transformers with PEFT, wholly in bf16: "compiled" under torch.compile's reduce-overhead, "captured" with
the whole step as one CUDA graph, and "liger" with Liger's kernels. Packed rows hold texts of 64 to 512 tokens.
"f32" is there to give the losses that the others are held to. Only cotan takes the 4-bit base,
whose weights are others.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gpu_jobs import Job, Outcome, add_options, run_benchmark, run_jobs
from gpu_tables import print_head, print_row
from lora_sides import Tuning, prepare_cotan, prepare_peer
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

sys.path.insert(0, str(Path(__file__).parents[1]))
import seeded_model as shape  # noqa: E402

WORKLOADS = ["4x512", "4x2048", "4x2048-packed", "4x2048-q4_0"]
PEERS = ["compiled", "captured", "liger"]
EXACT = "f32"
SIDES = ["cotan", EXACT, *PEERS]
# Of a loss. The peers round each product to bf16 before they add its update, which is very small at first.
TOLERANCE, PEERS_TOLERANCE = 1e-3, 2e-2
TEXT_LENGTHS = 64, 512
IGNORED = -100
MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
CONFIGURATION = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": shape.VOCABULARY,
    "hidden_size": shape.WIDTH,
    "intermediate_size": shape.HIDDEN,
    "num_hidden_layers": shape.LAYERS,
    "num_attention_heads": shape.HEADS,
    "num_key_value_heads": shape.KEY_HEADS,
    "max_position_embeddings": shape.CONTEXT,
    "rope_theta": shape.ROTARY_BASE,
    "rms_norm_eps": shape.EPSILON,
    "tie_word_embeddings": True,
}


def write_folder(folder: Path) -> None:
    matrices = {"model.embed_tokens.weight": (shape.VOCABULARY, shape.WIDTH)}
    norms = ["model.norm.weight"]
    for layer in (f"model.layers.{index}" for index in range(shape.LAYERS)):
        matrices |= {f"{layer}.{module}.weight": shape.MATRICES[name] for module, name in MODULES.items()}
        norms += [f"{layer}.input_layernorm.weight", f"{layer}.post_attention_layernorm.weight"]

    def draw(seed: int, sizes: tuple[int, int]) -> Any:
        return (np.random.default_rng(seed).standard_normal(sizes, np.float32) * shape.WEIGHT_SIZE).astype(bfloat16)

    with ThreadPoolExecutor() as threads:
        tensors = dict(zip(matrices, threads.map(draw, range(len(matrices)), matrices.values()), strict=True))
    folder.mkdir()
    tensors |= dict.fromkeys(norms, np.ones(shape.WIDTH, bfloat16))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIGURATION))


def model_for(workload: str, folder: Path) -> Path:
    form = workload.partition("-")[2]
    path = folder / (f"{form}.gguf" if form in shape.GGUF_FORMS else "bf16")
    if not path.exists():
        shape.write(form, path) if path.suffix else write_folder(path)
    return path


def make_batch(workload: str) -> dict[str, Any]:
    rows, length = map(int, workload.partition("-")[0].split("x"))
    random = np.random.default_rng(0)
    tokens = random.integers(0, shape.VOCABULARY, (rows, length))
    if not workload.endswith("-packed"):
        return {"input_ids": tokens, "labels": tokens.copy()}
    texts = random.integers(*TEXT_LENGTHS, (rows, length // TEXT_LENGTHS[0] + 1), endpoint=True)
    positions = np.stack([np.concatenate([np.arange(size) for size in row])[:length] for row in texts])
    return {"input_ids": tokens, "labels": np.where(positions == 0, IGNORED, tokens), "position_ids": positions}


def jobs_for(workload: str, options: argparse.Namespace) -> list[Job]:
    stem, model = options.folder / workload, model_for(workload, options.folder)
    tuning = Tuning(model, make_batch(workload), stem.with_suffix(".factors"))
    ours = partial(prepare_cotan, tuning, stem.with_suffix(".profile") if options.profile else None)
    sides = [side for side in options.sides if side == "cotan" or model.is_dir()]
    return [Job(workload, side, ours if side == "cotan" else partial(prepare_peer, tuning, side)) for side in sides]


def compare(options: argparse.Namespace) -> list[str]:
    jobs = [job for workload in options.workloads for job in jobs_for(workload, options)]
    outcomes: dict[tuple[str, str], Outcome] = {}
    faults = []
    print_head(["Workload", "Side", "ms", "MiB", "First losses"])
    for turn in [job for job in jobs if job.side == "cotan"], [job for job in jobs if job.side != "cotan"]:
        for job, outcome in run_jobs(turn, options.jobs, options.seconds):
            if not outcome:
                faults.append(f"{job.side} failed on {job.workload}")
                continue
            outcomes[job.workload, job.side] = outcome
            losses = " ".join(f"{loss:.4f}" for loss in outcome.results)
            print_row([job.workload, job.side, f"{outcome.seconds * 1e3:.3g}", f"{outcome.mebibytes:.0f}", losses])
    for (workload, side), outcome in outcomes.items():
        exact = outcomes.get((workload, EXACT), outcome)
        if not np.allclose(outcome.results, exact.results, rtol=PEERS_TOLERANCE if side in PEERS else TOLERANCE):
            faults.append(f"the losses of {side} differ on {workload}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, metavar="ROWSxLENGTH[-packed|-FORMAT]")
    add_options(parser, SIDES)
    run_benchmark(parser, compare)


if __name__ == "__main__":
    main()
