"""Times long attention in bf16 on an NVIDIA GPU beside PyTorch's `scaled_dot_product_attention`, and prints that table.

python bench/gpu/attention.py --build build [padded packed ...] [--shapes 4x2048x12x64]

A shape is rows, length, heads and depth. "Differs" is the largest difference from PyTorch's output, or from its
gradient by the queries, over the largest value. Under dropout the two draw differently.
"""

import argparse
import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from gpu_jobs import Job, Outcome, Side, add_options, run_benchmark, run_jobs
from gpu_tables import print_head, print_row
from gpu_torch import fetch
from gpu_workloads import DEVICE, padding
from torch import Tensor
from torch.nn import functional

FORMS = ["plain", "causal", "padded", "packed", "scattered", "biased", "dropout"]
SHAPES = ["4x2048x12x64", "2x4096x16x128"]
SIDES = ["cotan", "torch"]
TEXT_LENGTH = 300  # in a packed row
TOLERANCE = 5e-2


@dataclass(frozen=True)
class Layer:
    form: str
    shape: str
    has_gradients: bool

    @property
    def dropout(self) -> float:
        return 0.1 if self.form == "dropout" else 0

    def seeded(self) -> dict[str, Tensor]:
        rows, length, heads, depth = map(int, self.shape.split("x"))
        torch.manual_seed(0)
        draw = partial(torch.randn, dtype=torch.bfloat16, device=DEVICE)
        tensors = {name: draw(rows, length, heads, depth) for name in ["q", "k", "v", "d_output"]}
        texts = torch.arange(length) // TEXT_LENGTH
        match self.form:
            case "padded":
                tensors["mask"] = padding(rows, length)().bool()[:, None, None]
            case "packed":
                tensors["mask"] = (texts == texts[:, None]).tril().repeat(rows, 1, 1, 1)
            case "scattered":
                tensors["mask"] = torch.rand(rows, 1, length, length) < 0.5
            case "biased":
                tensors["bias"] = draw(1, heads, length, length)
        return {name: each.to(DEVICE) for name, each in tensors.items() if self.has_gradients or name != "d_output"}


def prepare_cotan(layer: Layer) -> Side:
    import cotan  # once the build is on the path

    feeds = layer.seeded()
    bias = feeds.pop("bias", None)  # which is a model's own, and so is not copied for each run

    def build(graph: cotan.Graph) -> cotan.Value:
        x = {name: graph.input(name, each.shape, each.dtype) for name, each in feeds.items() if name != "d_output"}
        key = graph.constant(np.array([1, 2], np.uint32)) if layer.dropout else None
        return cotan.attention(
            x["q"],
            x["k"],
            x["v"],
            "bshd",
            causal=layer.form == "causal",
            mask=x.get("mask"),
            bias=None if bias is None else graph.param("bias", bias.cpu()),
            dropout=layer.dropout,
            dropout_key=key,
        )

    graph = cotan.Func("attention", build).graph()
    compiled = cotan.Session(DEVICE).compile(cotan.grad_with_loss(graph, list("qkv")) if layer.has_gradients else graph)
    return Side(
        lambda: compiled.run(feeds), lambda results: fetch(torch.from_dlpack(results[int(layer.has_gradients)]))
    )


def prepare_torch(layer: Layer) -> Side:
    x = layer.seeded()
    inputs = [x[name].requires_grad_(layer.has_gradients) for name in "qkv"]
    mask, is_causal = x.get("mask", x.get("bias")), layer.form == "causal"

    def call() -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in inputs)
        y = functional.scaled_dot_product_attention(q, k, v, mask, layer.dropout, is_causal).transpose(1, 2)
        return torch.autograd.grad(y, inputs, x["d_output"])[0] if layer.has_gradients else y

    return Side(call, fetch)


def compare(options: argparse.Namespace) -> list[str]:
    layers = [Layer(*each) for each in itertools.product(options.forms, options.shapes, [False, True])]
    prepare = {"cotan": prepare_cotan, "torch": prepare_torch}
    jobs = [Job(str(layer), side, partial(prepare[side], layer)) for layer in layers for side in options.sides]
    outcomes = {(job.workload, job.side): outcome for job, outcome in run_jobs(jobs, options.jobs, options.seconds)}
    faults = [f"{side} failed on {layer}" for (layer, side), outcome in outcomes.items() if not outcome]
    print_head(["Form", "Shape", "Gradients", "cotan, ms", "PyTorch", "Ratio", "Differs"])
    for layer in layers:
        ours, theirs = (outcomes.get((str(layer), side)) or Outcome() for side in SIDES)
        difference = np.abs(ours.results - theirs.results).max() / np.abs(theirs.results).max()
        times = f"{ours.seconds * 1e3:.3g}", f"{theirs.seconds * 1e3:.3g}", f"{theirs.seconds / ours.seconds:.2f}"
        print_row([layer.form, layer.shape, layer.has_gradients, *times, "" if layer.dropout else f"{difference:.0e}"])
        if len(options.sides) > 1 and not layer.dropout and not difference <= TOLERANCE:
            faults.append(f"the results of {layer} differ")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("forms", nargs="*", default=FORMS, metavar="FORM", help=", ".join(FORMS))
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    add_options(parser, SIDES)
    run_benchmark(parser, compare)


if __name__ == "__main__":
    main()
