"""What cotan would train in a real export is what PyTorch trains in the module."""

import json
from collections import Counter

import pytest
import torch
import zoo


def sizes(shape):
    """An exporter may transpose a weight, or give it more axes."""
    return tuple(sorted(size for size in shape if size > 1))


@pytest.mark.parametrize("exporter", ["script", "dynamo"])
@pytest.mark.parametrize("name", ["resnet18", "minilm", "distilgpt2", "llama"])
def test_the_weights_are_pytorchs_parameters(cotan, name, exporter):
    network = zoo.module(name)
    network(*map(torch.from_numpy, zoo.inputs(name, length=4).values())).sum().backward()
    wanted = Counter(sizes(weight.shape) for weight in network.parameters() if weight.grad is not None)
    # Both exporters fold a batch norm into the convolution before it, which leaves a bias and no gain.
    wanted -= Counter(
        sizes(layer.weight.shape) for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)
    )
    shown = json.loads(cotan("inspect", zoo.onnx_file(name, exporter), "--json").stdout)["parameters"]
    assert Counter(sizes(entry["shape"]) for entry in shown if entry["trainable"]) == wanted
