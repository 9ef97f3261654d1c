"""What Transformers computes for the tiny models, in a few numbers each, so that `make test` needs no PyTorch.

    .venv/peers/bin/python tests/python/transformers_digest.py [CASE...]

rewrites transformers_digest.txt. It has a paragraph for each case, with a line for the output and for the gradients
of each kind of module: their norm, and their products with two seeded normal vectors. Any wrong element moves both.
"""

import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from tiny_encoders import ENCODERS
from tiny_models import DECODERS, seeded, write_folder

CASES = DECODERS | ENCODERS
DIGEST = Path(__file__).with_suffix(".txt")
TOLERANCE = 3e-5  # of the norm; f32's rounding moves a product by up to a fifth of this


def counted(output, feeds):
    """1 for the elements of an output that mean something, and 0 for those of padding."""
    mask = feeds.get("attention_mask")
    return mask[..., None].astype(np.float32) if mask is not None and output.ndim == 3 else np.float32(1)


def cotangent_for(name, output, feeds):
    return seeded(name, "cotangent").standard_normal(output.shape).astype(np.float32) * counted(output, feeds)


def run_in_transformers(name, folder):
    """The output, and the gradient of each parameter under its name in the file."""
    import torch
    import transformers

    case, feeds = CASES[name], CASES[name].feeds(name)
    opener = getattr(transformers, case.auto_class)
    model = opener.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    output = getattr(model(**{key: torch.from_numpy(value) for key, value in feeds.items()}), case.output)
    output.backward(torch.from_numpy(cotangent_for(name, output, feeds)))
    # Transformers renames tensors as it loads them, so they are known by their values.
    by_value = {param.detach().numpy().tobytes(): param.grad for param in model.parameters()}
    results = {case.output: output.detach().numpy() * counted(output, feeds)}
    for key, values in case.tensors().items():
        parts = [values] if values.tobytes() in by_value else np.split(values, 2)  # a gate, and what it gates
        gradients = [(part, by_value[part.tobytes()]) for part in parts]
        results[key] = np.concatenate([np.zeros_like(part) if it is None else it.numpy() for part, it in gradients])
    return results


def run_in_cotan(name, folder, device="cpu"):
    """The same. A gradient has its parameter's type, so those of 16-bit weights are taken in f64."""
    import cotan

    case, feeds = CASES[name], CASES[name].feeds(name)
    model, params = cotan.load_model(folder).with_outputs(case.output), list(case.tensors())
    session = cotan.Session(device, threads=1)
    output = np.asarray(model.run_on(session, feeds)[0])
    if case.dtype != "F32":
        session = cotan.Session("cpu", threads=1, policy="f64")
    cotangent = cotangent_for(name, output, feeds)
    gradients = model.grad(params).run_on(session, feeds | {"d_output": cotangent})
    return {case.output: output * counted(output, feeds)} | dict(zip(params, map(np.asarray, gradients), strict=True))


def summarize(results):
    """Three numbers for each kind of result, which is the last part of its module's name."""
    kinds = defaultdict(list)
    for key, values in sorted(results.items()):
        kinds[re.sub(r"\.(weight|bias|gamma|beta)$", "", key).split(".")[-1]].append(values.ravel())
    summary = {}
    for kind, parts in kinds.items():
        values = np.concatenate(parts).astype(np.float64)
        summary[kind] = [np.linalg.norm(values), *seeded(kind).standard_normal((2, values.size)) @ values]
    return summary


def read_digest():
    digest = {}
    for paragraph in DIGEST.read_text().split("\n\n")[:-1]:
        name, *lines = paragraph.splitlines()
        digest[name] = {kind: list(map(float, numbers)) for kind, *numbers in map(str.split, lines)}
    return digest


def assert_as_recorded(name, results):
    recorded, summary = read_digest()[name], summarize(results)
    assert summary.keys() == recorded.keys()
    for kind, numbers in recorded.items():
        np.testing.assert_allclose(summary[kind], numbers, 0, TOLERANCE * numbers[0], err_msg=f"{name}: {kind}")


def record(names):
    digest = read_digest()
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            digest[name] = summarize(run_in_transformers(name, write_folder(CASES[name], Path(folder))))
    with DIGEST.open("w") as file:
        for name in CASES:
            print(name, file=file)
            for kind, numbers in digest[name].items():
                print(f"  {kind}", *(f"{number:.7g}" for number in numbers), file=file)
            print(file=file)


if __name__ == "__main__":
    record(sys.argv[1:] or CASES)
