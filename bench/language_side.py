"""One runtime with one language model, in a process of its own. language.py starts it.

It fills its cache, and answers with the seconds that it took from opening the file to the first token. After that
each line of input is "prompt", as the first must be, or "generation". The answer has tokens a second, and peak memory.
"""

import ctypes
import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from system import peak_bytes, resident_bytes

PROMPT_TOKENS, FIRST_PROMPT_TOKENS, STEPS = 128, 32, 6
SPARE_TOKENS = 256  # a cache has room for so many beyond the context
SMALLEST_VOCABULARY = 49152


class Cotan:
    module = "cotan"

    def __init__(self, cotan: Any, path: Path, threads: int, length: int, settings: list[str]) -> None:
        model = cotan.load_language_model(path, map_files=True)
        self.generator = cotan.Generator(model, device=cotan.Session("cpu", threads=threads), cache_tokens=length)

    def fill(self, tokens: list[int]) -> None:
        self.run(tokens, 0, 0)

    def run(self, tokens: list[int], kept: int, steps: int) -> tuple[float, float]:
        """Reads the tokens after the first `kept`, and takes greedy steps. Gives the seconds of each part."""
        start = time.perf_counter()
        reply = self.generator.generate(tokens, max_tokens=1 + steps, temperature=0, ignore_end_tokens=True)
        seconds = time.perf_counter() - start
        assert (reply.reused_tokens, len(reply.tokens)) == (kept, 1 + steps)
        return seconds - reply.reply_seconds, reply.reply_seconds


class LlamaCpp:
    """Through the C interface, with one call for a prompt and one for a token."""

    module = "llama_cpp"

    def __init__(self, llama: Any, path: Path, threads: int, length: int, settings: list[str]) -> None:
        self.llama = llama
        self.silence = llama.llama_log_callback(lambda *_: None)
        llama.llama_log_set(self.silence, None)
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        loading.n_gpu_layers = 0
        loading.load_mode = llama.LLAMA_LOAD_MODE_MMAP if "mmap" in settings else llama.LLAMA_LOAD_MODE_NONE
        model = llama.llama_model_load_from_file(bytes(path), loading)
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = length, threads, threads
        options.flash_attn_type = int("flash" in settings)
        self.context = llama.llama_init_from_model(model, options)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        # What a cache holds does not change the time, so a model's forms share one. Filling it takes half a minute.
        self.saved = path.with_name(f"{path.name.partition('-')[0]}-{length}-{options.flash_attn_type}.cache")

    def fill(self, tokens: list[int]) -> None:
        array, count = (ctypes.c_int32 * len(tokens))(*tokens), ctypes.c_size_t()
        self.rewind(0)
        place = (self.context, bytes(self.saved), 0, array, len(tokens))
        if not self.llama.llama_state_seq_load_file(*place, ctypes.byref(count)):
            self.decode(tokens)
            self.llama.llama_state_seq_save_file(*place)

    def rewind(self, kept: int) -> None:
        memory = self.llama.llama_get_memory(self.context)
        self.llama.llama_memory_seq_rm(memory, 0, kept, -1)
        assert self.llama.llama_memory_seq_pos_max(memory, 0) == kept - 1

    def decode(self, tokens: list[int]) -> int:
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if self.llama.llama_decode(self.context, self.llama.llama_batch_get_one(array, len(tokens))) != 0:
            sys.exit("llama_decode failed")
        return int(np.ctypeslib.as_array(self.llama.llama_get_logits_ith(self.context, -1), [self.vocabulary]).argmax())

    def run(self, tokens: list[int], kept: int, steps: int) -> tuple[float, float]:
        self.rewind(kept)
        start = time.perf_counter()
        token = self.decode(tokens[kept:])
        middle = time.perf_counter()
        for _ in range(steps):
            token = self.decode([token])
        return middle - start, time.perf_counter() - middle


class Genai:
    module = "onnxruntime_genai"

    def __init__(self, genai: Any, path: Path, threads: int, length: int, settings: list[str]) -> None:
        config = genai.Config(str(path))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = genai.Model(config)
        self.tokenizer = genai.Tokenizer(self.model)  # the other sides open theirs too
        options = genai.GeneratorParams(self.model)
        options.set_search_options(do_sample=False, min_length=length, max_length=length)
        self.generator = genai.Generator(self.model, options)

    def fill(self, tokens: list[int]) -> None:
        """In pieces, since the graph gives logits for every token."""
        for kept in range(0, len(tokens), PROMPT_TOKENS):
            self.run(tokens[: kept + PROMPT_TOKENS], kept, 0)

    def run(self, tokens: list[int], kept: int, steps: int) -> tuple[float, float]:
        self.generator.rewind_to(kept)
        start = time.perf_counter()
        self.generator.append_tokens(tokens[kept:])
        self.generator.generate_next_token()  # this first call only samples
        middle = time.perf_counter()
        for _ in range(steps):
            self.generator.generate_next_token()
        return middle - start, time.perf_counter() - middle


RUNTIMES: dict[str, type[Cotan | LlamaCpp | Genai]] = {"cotan": Cotan, "llama.cpp": LlamaCpp, "onnxruntime": Genai}


def main() -> None:
    (name, *settings), path, threads, context = sys.argv[1].split(), Path(sys.argv[2]), *map(int, sys.argv[3:])
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    library = importlib.import_module(RUNTIMES[name].module)
    tokens = np.random.default_rng(0).integers(0, SMALLEST_VOCABULARY // 2, context + PROMPT_TOKENS).tolist()
    idle_bytes = resident_bytes()

    def answer(**figures: float) -> None:
        print(json.dumps(figures | {"bytes": peak_bytes() - idle_bytes}), file=answers, flush=True)

    def run_from(kept: int, steps: int) -> tuple[float, float]:
        tokens[kept] += 1  # so that no more of the cache can be used again
        return runtime.run(tokens, kept, steps)

    start = time.perf_counter()
    runtime = RUNTIMES[name](library, path, threads, context + SPARE_TOKENS, settings)
    runtime.run([token + SMALLEST_VOCABULARY // 2 for token in tokens[:FIRST_PROMPT_TOKENS]], 0, 0)
    first_token = time.perf_counter() - start
    runtime.run(tokens[-1:], 0, 1)  # whatever is prepared for a single token is not timed
    if context:
        runtime.fill(tokens[:context])
    answer(first_token=first_token)

    for line in sys.stdin:
        if line.strip() == "prompt":
            answer(prompt=PROMPT_TOKENS / run_from(context, 0)[0])
        else:
            answer(generation=STEPS / run_from(len(tokens) - 1, STEPS)[1])


if __name__ == "__main__":
    main()
