"""Times generating with a seeded model of Llama-3.2-1B's shape on an NVIDIA GPU, and prints that table of the docs.

python bench/gpu/generation.py --build build [bf16 q4_0 q4_k_m q8_0 transformers]

cotan's figures are those of `cotan bench --prompt --generate` under its default settings. The share is that of a copy's
speed on the card, counting what it reads and writes, at which a token reads the weights.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from gpu_tables import print_table
from transformers import LlamaConfig, LlamaForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1]))
import seeded_model  # noqa: E402

ROWS = ["bf16", "q4_0", "q4_k_m", "q8_0", "transformers"]
PROMPTS = [16, 2048]
NEW_TOKENS = 128
PEER_TOKENS = 32  # each takes many times as long


def median_seconds(work: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def copy_bandwidth() -> float:
    source = torch.rand(2**30, device="cuda")
    target = torch.empty_like(source)
    return float(2 * source.nbytes / median_seconds(lambda: target.copy_(source), 9))


def seeded_llama() -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=seeded_model.VOCABULARY,
        hidden_size=seeded_model.WIDTH,
        intermediate_size=seeded_model.HIDDEN,
        num_hidden_layers=seeded_model.LAYERS,
        num_attention_heads=seeded_model.HEADS,
        num_key_value_heads=seeded_model.KEY_HEADS,
        max_position_embeddings=seeded_model.CONTEXT,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return LlamaForCausalLM(config).to(torch.bfloat16).eval()


def cotan_rates(command: Path, model: Path, prompt: int) -> tuple[float, float]:
    """Tokens in a second, of the prompt and after it."""
    flags = ["--device", "cuda", "--prompt", str(prompt), "--generate", str(NEW_TOKENS), "--seconds", "1", "--json"]
    figures = json.loads(subprocess.check_output([command, "bench", model, *flags]))
    return figures["prompt_tokens_per_second"], figures["tokens_per_second"]


def transformers_rates(model: LlamaForCausalLM, prompt: int) -> tuple[float, float]:
    """Its eager `generate`, which computes in bf16."""
    tokens = torch.randint(seeded_model.VOCABULARY, (1, prompt), device="cuda")

    def seconds_for(count: int) -> float:
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return median_seconds(lambda: model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings), 3)

    first = seconds_for(1)
    return prompt / first, PEER_TOKENS / (seconds_for(1 + PEER_TOKENS) - first)


def write_model(form: str, llama: LlamaForCausalLM, folder: Path) -> Path:
    if form == "bf16":
        llama.save_pretrained(folder / form)
        return folder / form
    seeded_model.write(form, folder / f"{form}.gguf")
    return folder / f"{form}.gguf"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--keep", type=Path, help="a folder to leave the models in")
    arguments = parser.parse_args()

    bandwidth, llama = copy_bandwidth(), seeded_llama()
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in arguments.rows:
            weight_bytes = 2 * llama.num_parameters()
            if row == "transformers":
                rates = [transformers_rates(llama, prompt) for prompt in PROMPTS]
            else:
                path = write_model(row, llama, arguments.keep or Path(scratch))
                weight_bytes = path.stat().st_size if path.is_file() else weight_bytes
                rates = [cotan_rates(arguments.build / "bin" / "cotan", path, prompt) for prompt in PROMPTS]
            cells = [f"{rate:.0f}, {rate * weight_bytes / bandwidth:.0%}" for _, rate in rates]
            table.append([row, *cells, f"{rates[-1][0]:.0f}"])
    print(f"{torch.cuda.get_device_name()}, where a copy moves {bandwidth / 1e9:.0f} GB/s\n")
    print_table(["Tokens/s", *(f"After {prompt} tokens" for prompt in PROMPTS), f"A prompt of {PROMPTS[-1]}"], table)


if __name__ == "__main__":
    main()
