"""A tiny language model that says what a test tells it to."""

import itertools

import numpy as np
import tiny_models

# The order of the bytes in the vocabulary of `tiny_models`.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTES = VISIBLE + [byte for byte in range(256) if byte not in VISIBLE]


def token_of(byte):
    return len(tiny_models.SPECIAL_TOKENS) + BYTES.index(ord(byte) if isinstance(byte, str) else byte)


def scripted_folder(folder, script, ends=False, config=None, files=None):
    """After each byte of the script comes the next, so only the last may be a repeat. A chat's prompt ends in "\\n"."""
    tokens = [token_of(byte) for byte in script.encode()] + [tiny_models.TOKENS["eos_token_id"]] * ends

    def follow_script(tensors):
        head = np.zeros_like(tensors["lm_head.weight"])
        for token, following in itertools.pairwise(tokens):
            head[following] += tensors["model.embed_tokens.weight"][token]
        silent = {name: 0 * tensor for name, tensor in tensors.items() if "o_proj" in name or "down_proj" in name}
        return silent | {"lm_head.weight": head, "model.norm.weight": np.ones_like(tensors["model.norm.weight"])}

    case = tiny_models.LLAMA.with_config(**{"max_position_embeddings": 1 << 20} | (config or {}))
    return tiny_models.write_folder(case.but(leftovers=follow_script, files=files or {}), folder, tokenizer=True)
