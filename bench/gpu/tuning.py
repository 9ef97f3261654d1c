"""Times a LoRA step of a seeded model of Llama-3.2-1B's shape on an NVIDIA GPU, and prints those tables of the docs.

python bench/gpu/tuning.py --build build [4x512 4x2048 4x2048-packed 4x2048-q4_0] [--sides cotan liger]

The peers are Transformers with PEFT, wholly in bf16: "compiled" under torch.compile's reduce-overhead, "captured" with
the whole step as one CUDA graph, and "liger" with Liger's kernels. Packed rows hold texts of 64 to 512 tokens.
"f32" is not timed, and gives the losses that the others are held to. Only cotan takes the 4-bit base,
whose weights are others.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from compare import Sides, print_comparison, print_table
from gpu_networks import Array
from gpu_sides import Server, Side, script
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

sys.path.insert(0, str(Path(__file__).parents[1]))
import seeded_model as shape  # noqa: E402

WORKLOADS = ["4x512", "4x2048", "4x2048-packed", "4x2048-q4_0"]
PEERS = ["compiled", "captured", "liger"]
RANK, COMPARED_STEPS = 16, 5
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

    def draw(seed: int, sizes: tuple[int, int]) -> Array:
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


def make_batch(workload: str) -> dict[str, Array]:
    rows, length = map(int, workload.partition("-")[0].split("x"))
    random = np.random.default_rng(0)
    tokens = random.integers(0, shape.VOCABULARY, (rows, length))
    if not workload.endswith("-packed"):
        return {"input_ids": tokens, "labels": tokens.copy()}
    texts = random.integers(*TEXT_LENGTHS, (rows, length // TEXT_LENGTHS[0] + 1), endpoint=True)
    positions = np.stack([np.concatenate([np.arange(size) for size in row])[:length] for row in texts])
    return {"input_ids": tokens, "labels": np.where(positions == 0, IGNORED, tokens), "position_ids": positions}


def start_side(name: str, stem: Path, build: Path) -> Server:
    """cotan saves the adapters' first values, which the peers then take."""
    model, batch, factors = model_for(stem.name, stem.parent), f"{stem}-batch.safetensors", f"{stem}-a.safetensors"
    words = ["--weights", model, "--input", batch, "--factors", factors, "--rank", RANK, "--steps", COMPARED_STEPS]
    program = [build / "bin/cotan_bench_gpu", "lora"] if name == "cotan" else [*script("lora_peer.py"), name]
    return Server(name, stem, [*program, *words, "--output", f"{stem}-{name}.npz"])


def measure(folder: Path, workloads: list[str], options: argparse.Namespace) -> dict[str, Sides]:
    table: dict[str, Sides] = {workload: {} for workload in workloads}
    with ExitStack() as stack:
        servers: list[Server] = []
        for names in SIDES[:1], SIDES[1:]:
            started = len(servers)
            for workload, sides in table.items():
                for name in (name for name in names if name in options.sides):
                    if name == "cotan" or not model_for(workload, folder).is_file():
                        sides[name] = server = start_side(name, folder / workload, options.build)
                        stack.enter_context(server.process)
                        servers.append(server)
            for server in servers[started:]:
                server.wait()
                if server.name == EXACT:
                    server.stop()
                    servers.remove(server)
        for server in servers * options.rounds:
            server.time(options.seconds)
        for server in servers:
            if options.profile and server.name == "cotan":
                server.ask("profile")
            server.stop()
    return table


def agree(side: Side, exact: Side) -> bool:
    return np.allclose(side.results(), exact.results(), rtol=PEERS_TOLERANCE if side.name in PEERS else TOLERANCE)


def report(table: dict[str, Sides]) -> bool:
    """Says whether the losses agree."""
    losses = [
        [f"{workload}, {name}", *(f"{loss:.4f}" for loss in side.results())]
        for workload, sides in table.items()
        for name, side in sides.items()
    ]
    print_table(["Loss at step", *range(1, COMPARED_STEPS + 1)], losses)
    timed = {
        workload: {name: side for name, side in sides.items() if name != EXACT} for workload, sides in table.items()
    }
    for names in dict.fromkeys(tuple(sides) for sides in timed.values()):
        alike = {workload: sides for workload, sides in timed.items() if tuple(sides) == names}
        print_comparison("Time, ms", alike, lambda side: side.seconds * 1e3, PEERS)
        print_comparison("Card, MiB", alike, lambda side: side.mebibytes, PEERS)
        print_comparison("First result, s", alike, lambda side: side.first_seconds, PEERS)
    return all(agree(side, sides[EXACT]) for sides in table.values() if EXACT in sides for side in sides.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, metavar="ROWSxLENGTH[-packed|-FORMAT]")
    parser.add_argument("--build", type=Path, required=True, help="cotan's build folder")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side in each round")
    parser.add_argument("--profile", action="store_true", help="list cotan's steps with their times")
    parser.add_argument("--together", action="store_true", help="start all workloads at once, if the card has room")
    parser.add_argument("--folder", type=Path, help="where to keep the models and results for another run")
    options = parser.parse_args()

    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"], check=True)
    table: dict[str, Sides] = {}
    with ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        for workload in options.workloads:
            save_file(make_batch(workload), folder / f"{workload}-batch.safetensors")
        for workloads in [options.workloads] if options.together else [[each] for each in options.workloads]:
            table |= measure(folder, workloads, options)
        agrees = report(table)
    sys.exit(None if agrees else "the sides' losses differ")


if __name__ == "__main__":
    main()
