"""Jobs whose shapes keep changing. Each is timed from opening the file to its last result, so compiling counts."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

Run = Callable[[dict[str, Any]], list[Any]]

CALLERS = 8
REQUESTS = 64
SHORTEST, LONGEST = 8, 512
STEPS = 128
PROMPT = [464, 1468, 45258, 6204, 379, 262, 5743, 286, 262, 42648, 11, 290, 790, 1755, 663, 28297]
LAYERS, HEADS, HEAD_DEPTH = 12, 12, 64


def callers_of(name: str) -> int:
    return CALLERS if name == "minilm-callers" else 1


def data_of(name: str) -> dict[str, np.ndarray]:
    if name != "minilm-callers":
        return {"prompt": np.array(PROMPT)}
    random = np.random.default_rng(0)
    return {"lengths": random.integers(SHORTEST, LONGEST + 1, REQUESTS), "ids": random.integers(1000, size=LONGEST)}


def embed(run: Run, data: dict[str, np.ndarray]) -> np.ndarray:
    """Gives the first token's embedding from each request."""

    def request(length: int) -> np.ndarray:
        ids = data["ids"][None, :length]
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return np.array(np.asarray(run(feeds)[0])[0, 0])

    with ThreadPoolExecutor(CALLERS) as pool:
        return np.stack(list(pool.map(request, data["lengths"])))


def decode(run: Run, data: dict[str, np.ndarray]) -> np.ndarray:
    """Greedy decoding with a cache that grows by a token in each step."""
    names = [f"past_key_values.{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    past = [np.zeros((1, HEADS, 0, HEAD_DEPTH), np.float32) for _ in names]
    tokens, seen = list(data["prompt"]), 0
    for _ in range(STEPS):
        feeds = {
            "input_ids": np.array([tokens[seen:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens))[None],
        }
        logits, *past = run(feeds | dict(zip(names, past, strict=True)))
        seen = len(tokens)
        tokens.append(np.asarray(logits)[0, -1].argmax())
    return np.array(tokens[-STEPS:])


def job(name: str, data: dict[str, np.ndarray], open_model: Callable[[], Run]) -> Callable[[], np.ndarray]:
    return lambda: (embed if name == "minilm-callers" else decode)(open_model(), data)
