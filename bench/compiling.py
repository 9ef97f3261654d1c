"""Times what a new shape costs a transformer: its first call less its second, on tiny inputs.

PYTHONPATH=build/python .venv/peers/bin/python bench/compiling.py
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import cotan
import numpy as np
from huggingface_hub import hf_hub_download

SHAPES = [(rows, length) for length in range(2, 12) for rows in (1, 2)]
Feeds = dict[str, np.ndarray]


def seconds(call: Callable[[], object]) -> float:
    start = time.thread_time()
    call()
    return time.thread_time() - start


def added_milliseconds(call: Callable[[Feeds], object], labelled: bool) -> float:
    """The median over the shapes, but for the first, which packs the weights."""
    added = []
    for shape in SHAPES:
        feeds = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], np.ones(shape, np.int64))
        once = partial(call, feeds | {"labels": np.zeros(shape[0], np.int64)} if labelled else feeds)
        added.append(seconds(once) - seconds(once))
    return 1e3 * statistics.median(added[1:])


def main() -> None:
    model = cotan.load_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    infer = partial(model.run_on, cotan.Session("cpu", threads=1))
    loss = cotan.cross_entropy_loss("labels")
    trainer = cotan.Trainer(
        cotan.with_new_head(model, 2, pooling="mean"), loss, cotan.AdamW(lr=1e-5), device="cpu", threads=1
    )
    print("| A new shape of MiniLM | ms |\n|---|--:|")
    print(f"| Inference | {added_milliseconds(infer, labelled=False):.1f} |")
    print(f"| An AdamW step | {added_milliseconds(trainer.step, labelled=True):.1f} |")


if __name__ == "__main__":
    main()
