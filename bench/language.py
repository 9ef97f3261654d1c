"""The table of language models: prompts, generation, memory and the first token, beside the peer for each file.

The peer is llama.cpp for a GGUF file, and ONNX Runtime GenAI for its own int4 export. Words after "language/" choose
rows, as in language/smol360-q4_0-short: any of the models, the forms and the contexts.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import seeded_model
from report import PEER_NAMES, markdown, number
from workloads import FOLDER

PUBLISHED = {"smol360": "HuggingFaceTB/SmolLM2-360M-Instruct", "smol135": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CONTEXTS = {"short": 0, "long": 2048}
# The rows of the whole table, and those that are there for the asking.
USUAL = [["smol360", "llama1b"], ["q4_0", "q4_k_m", "q8_0", "genai"], list(CONTEXTS)]
FURTHER = [["smol135"], ["f16"], []]
# Each figure of llama.cpp's is the better of these two. Flash attention decides its speed, and mapping the file its
# memory and its start.
LLAMA_CPP = ["llama.cpp flash", "llama.cpp mmap"]
# A round has so many turns at generating. They are short, since the memory's speed wanders.
GENERATION_TURNS = 2
# A prompt takes a peer seconds, so only one round in so many has one.
ROUNDS_PER_PROMPT = {"short": 2, "long": 3}
SETTLE_SECONDS = 0.05  # a side's threads spin for a while after its turn
MIB = 2**20

Figures = dict[str, list[float]]

# What counts of a side's turns. Its first prompt also warms it up.
SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "prompt": max,
    "generation": statistics.median,
    "bandwidth": statistics.median,
    "first_token": min,
    "bytes": lambda peaks: max(peaks) / MIB,
}


class Case(NamedTuple):
    model: str
    form: str
    context: str

    @property
    def path(self) -> Path:
        return FOLDER / "language" / f"{self.model}-{self.form}{'' if self.form == 'genai' else '.gguf'}"

    @property
    def peers(self) -> list[str]:
        return ["onnxruntime"] if self.form == "genai" else LLAMA_CPP

    @property
    def weight_bytes(self) -> int:
        """What a token reads: the embeddings are the head too, and the rest of the file is about 1%."""
        return (self.path / "model.onnx.data" if self.form == "genai" else self.path).stat().st_size


def chosen_cases(choice: str) -> list[Case]:
    words = set(filter(None, choice.split("-")))
    known = [usual + further for usual, further in zip(USUAL, FURTHER, strict=True)]
    if unknown := words.difference(*known):
        sys.exit(f"{', '.join(unknown)} is unknown; the words are {', '.join(itertools.chain(*known))}")
    axes = ([word for word in axis if word in words] or usual for axis, usual in zip(known, USUAL, strict=True))
    return list(itertools.starmap(Case, itertools.product(*axes)))


def convert(case: Case, path: Path, build: Path) -> None:
    """The peers quantize their own files."""
    import llama_cpp
    from huggingface_hub import snapshot_download

    if case.form in ("f16", "genai"):
        folder = snapshot_download(PUBLISHED[case.model], allow_patterns=["*.json", "model.safetensors"])
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
        command: dict[str, list[str | Path]] = {
            "f16": [build / "bin" / "cotan", "convert", folder, path, "--dtype", "f16"],
            "genai": [*builder, "-i", folder, "-o", path, "-c", path.parent / "cache"],
        }
        subprocess.run(command[case.form], check=True, stdout=sys.stderr)
        return
    source = case._replace(form="f16")
    write_file(source, build)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{case.form.upper()}")
    if llama_cpp.llama_model_quantize(bytes(source.path), bytes(path), options) != 0:
        sys.exit(f"llama.cpp could not quantize {source.path}")


def write_file(case: Case, build: Path) -> None:
    if case.path.exists():
        return
    case.path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=case.path.parent) as scratch:
        path = Path(scratch, case.path.name)
        if case.model in PUBLISHED:
            convert(case, path, build)
        else:
            seeded_model.write(case.form, path)
        path.rename(case.path)


def cache_in_memory(path: Path) -> None:
    """So that no side waits for the disk."""
    for file in path.iterdir() if path.is_dir() else [path]:
        with file.open("rb", buffering=0) as opened:
            while opened.read(MIB):
                pass


class Side:
    """A process that answers each line with some figures, and sleeps in between."""

    def __init__(self, stack: ExitStack, command: list[Any], environment: dict[str, str]) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(list(map(str, command)), env=environment, **pipes))
        self.figures: Figures = defaultdict(list)
        self.listen()

    def listen(self) -> None:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"{self.process.args!r} failed")
        for name, value in json.loads(line).items():
            self.figures[name].append(value)
        time.sleep(SETTLE_SECONDS)

    def ask(self, request: str) -> None:
        print(request, file=self.process.stdin, flush=True)
        self.listen()


def measure(case: Case, options: argparse.Namespace, environment: dict[str, str]) -> dict[str, Figures]:
    """Every figure of every turn, by side. The bandwidth takes its turns among those at generating."""
    names = [name for name in ["cotan", *case.peers] if not options.sides or name.split()[0] in options.sides]
    script = [sys.executable, Path(__file__).with_name("language_side.py")]
    cache_in_memory(case.path)
    with ExitStack() as stack:
        memory = Side(stack, [options.build / "bin" / "cotan_bench_bandwidth", options.threads], environment)
        arguments = [case.path, options.threads, CONTEXTS[case.context]]
        sides = {name: Side(stack, [*script, name, *arguments], environment) for name in names}
        for done in range(1 if options.quick else options.rounds):
            if done % ROUNDS_PER_PROMPT[case.context] == 0:
                for side in sides.values():
                    side.ask("prompt")
            for side in [*sides.values(), memory] * GENERATION_TURNS:
                side.ask("generation")
    return {name: side.figures for name, side in (sides | {"memory": memory}).items()}


def compared(sides: dict[str, Figures], figure: str) -> list[str]:
    """cotan's figure, the best peer's, and how many times better cotan's is."""
    is_rate = figure in ("prompt", "generation")
    values = {name: SUMMARIES[figure](figures[figure]) for name, figures in sides.items() if figure in figures}
    own = values.pop("cotan", None)
    peer = (max if is_rate else min)(values.values(), default=None)
    ratio = f"{own / peer if is_rate else peer / own:.2f}" if own and peer else ""
    return [*(number(value) if value else "" for value in (own, peer)), ratio]


def share_of_bandwidth(case: Case, sides: dict[str, Figures]) -> str:
    if "cotan" not in sides:
        return ""
    bandwidth = statistics.median(sides["memory"]["bandwidth"])
    share = statistics.median(sides["cotan"]["generation"]) * case.weight_bytes / bandwidth
    return f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s"


def tables(results: dict[Case, dict[str, Figures]]) -> Iterator[str]:
    def rows_of(context: str) -> list[tuple[str, Case, dict[str, Figures]]]:
        return [
            (f"{case.model} {case.form}", case, sides) for case, sides in results.items() if case.context == context
        ]

    yield f"The peer is {PEER_NAMES['onnxruntime']} for genai, and otherwise {PEER_NAMES['llama.cpp']}."
    for context, tokens in CONTEXTS.items():
        title = f"Tokens/s after {tokens:,} tokens" if tokens else "Tokens/s"
        header = [title, "Prompt of 128", "Peer", "Ratio", "Generation", "Peer", "Ratio", "Weights are read at"]
        body = [
            [name, *compared(sides, "prompt"), *compared(sides, "generation"), share_of_bandwidth(case, sides)]
            for name, case, sides in rows_of(context)
        ]
        if body:
            yield markdown([header, *body])
    for context, tokens in CONTEXTS.items():
        figures = {"bytes": "Peak memory, MiB"} | ({} if tokens else {"first_token": "First token, s"})
        header = [f"After {tokens:,} tokens" if tokens else "From the start"]
        header += [cell for title in figures.values() for cell in (title, "Peer", "Ratio")]
        body = [
            [name, *(cell for figure in figures for cell in compared(sides, figure))]
            for name, _, sides in rows_of(context)
        ]
        if body:
            yield markdown([header, *body])


def run(choices: list[str], options: argparse.Namespace, environment: dict[str, str]) -> str:
    cases = [case for choice in choices for case in chosen_cases(choice)]
    for case in cases:
        write_file(case, options.build)
    results = {}
    for case in cases:
        results[case] = measure(case, options, environment)
        for name, figures in results[case].items():
            summary = (f"{figure} {SUMMARIES[figure](values):.4g}" for figure, values in figures.items())
            print("-".join(case), name, *summary, sep="  ", file=sys.stderr)
    return "\n\n".join(tables(results))
