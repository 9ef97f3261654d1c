"""Generates text with GPT-2 and a key-value cache.

    pip install torch transformers onnx
    python examples/generate.py "The meaning of life is"

PyTorch only exports the model, the first time. Generating needs cotan and the tokenizer.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cotan
import numpy as np

CACHE = Path(os.environ.get("COTAN_CACHE", Path.home() / ".cache" / "cotan"))


def export(name: str) -> Path:
    """An ONNX file that takes the keys and values of the past tokens, and gives them back with the new ones."""
    path = CACHE / f"{name.replace('/', '-')}-with-past" / "model.onnx"
    if path.exists():
        return path
    import torch
    import transformers

    class WithPast(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")

        def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
            cache = transformers.DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
            return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    module = WithPast().eval()
    config = module.model.config
    entries = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    axes = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "position_ids": {1: "new"}}
    axes |= {f"past_key_values.{entry}": {2: "past"} for entry in entries}
    outputs = {"logits": {1: "new"}} | {f"present.{entry}": {2: "total"} for entry in entries}
    example = [torch.ones(1, length, dtype=torch.int64) for length in (2, 5, 2)]
    example += [torch.zeros(1, config.n_head, 3, config.n_embd // config.n_head) for _ in entries]

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    names = {"input_names": list(axes), "output_names": list(outputs), "dynamic_axes": axes | outputs}
    torch.onnx.export(module, tuple(example), partial, dynamo=False, **names)
    return partial.rename(path)


def generate(model: cotan.Func, prompt: list[int], count: int, device: str = "auto") -> Iterator[int]:
    """Gives the `count` likeliest next tokens, one at a time.

    A cache that grew would have a new shape, and be compiled anew, for every token. This one starts with `count` masked
    places and drops one in each step, so there are two programs: one for the prompt and one for all the rest.
    """

    def choose_next(graph: cotan.Graph) -> list[cotan.Value]:
        logits, *present = model.call(graph)
        return [cotan.argmax(logits[:, -1:]), *(entry[:, :, 1:] for entry in present)]

    step = cotan.Func("choose_next", choose_next)
    past: dict[str, Any] = {
        entry.name: cotan.Tensor.zeros([count if isinstance(size, str) else size for size in entry.shape], entry.dtype)
        for entry in model.inputs()
        if entry.name.startswith("past_key_values.")
    }
    ids: Any = np.array([prompt])
    mask = np.array([[0] * count + [1] * len(prompt)])
    positions = np.arange(len(prompt))[None]
    for _ in range(count):
        ids, *present = step.run_on(
            device, {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **past}
        )
        yield int(ids)
        past = dict(zip(past, present, strict=True))  # the cache stays on the device
        mask = np.append(mask[:, 1:], [[1]], axis=1)
        positions = positions[:, -1:] + 1


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates text with GPT-2 and a key-value cache.")
    parser.add_argument("prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 model on Hugging Face, or its folder")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()

    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    prompt = tokenizer.encode(arguments.prompt) or [tokenizer.bos_token_id]
    model = cotan.load_onnx(export(arguments.model))
    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)  # a character may span several tokens
    streamer.put(np.array(prompt))
    for token in generate(model, prompt, arguments.tokens, arguments.device):
        if token == tokenizer.eos_token_id:
            break
        streamer.put(np.array([token]))
    streamer.end()


if __name__ == "__main__":
    main()
