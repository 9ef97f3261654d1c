"""Writes what all sides of a GPU workload start from: a seeded batch, seeded weights, and the model as ONNX."""

import sys
from collections.abc import Callable

import torch
from gpu_modules import make_module
from gpu_networks import NETWORKS, WORKLOADS
from gpu_torch import VECTOR_SPREAD, TorchLayers
from safetensors.numpy import save_file
from torch import Tensor


class Module(torch.nn.Module):
    """A network as the exporter wants it: with its tensors registered, and in evaluation mode."""

    def __init__(self, network: Callable[..., Tensor], layers: TorchLayers) -> None:
        super().__init__()
        self.network = network
        self.names, self.norms = list(layers.parameters), list(layers.statistics)
        for name, tensor in layers.parameters.items():
            self.register_parameter(name.replace(".", "_"), torch.nn.Parameter(tensor))
        for name, (mean, variance) in layers.statistics.items():
            self.register_buffer(name.replace(".", "_") + "_mean", mean)
            self.register_buffer(name.replace(".", "_") + "_variance", variance)
        self.eval()

    def tensor(self, name: str) -> Tensor:
        return getattr(self, name.replace(".", "_"))

    def forward(self, *inputs: Tensor) -> Tensor:
        layers = TorchLayers({name: self.tensor(name) for name in self.names}, is_training=False)
        layers.statistics = {
            name: (self.tensor(f"{name}.mean"), self.tensor(f"{name}.variance")) for name in self.norms
        }
        return self.network(layers, *inputs)


def seeded(
    network: Callable[..., Tensor] | str, inputs: tuple[Tensor, ...]
) -> tuple[torch.nn.Module, dict[str, Tensor]]:
    """The module to export, and its weights by the names that the peers use."""
    torch.manual_seed(0)
    if callable(network):
        layers = TorchLayers({}, is_training=False)
        network(layers, *(tensor[:1] for tensor in inputs))
        return Module(network, layers), layers.parameters
    module = make_module(network).eval()
    for tensor in module.state_dict().values():
        if tensor.ndim == 1:
            tensor += VECTOR_SPREAD * torch.randn_like(tensor)
    return module, module.state_dict()


def main() -> None:
    workload, stem = sys.argv[1:]
    network = NETWORKS[workload]
    batch = network.batch()
    inputs = tuple(torch.from_numpy(batch[name]) for name in network.inputs)
    module, weights = seeded(network.forward, inputs)
    save_file(batch, f"{stem}-batch.safetensors")
    save_file({name: tensor.numpy() for name, tensor in weights.items()}, f"{stem}-weights.safetensors")
    if workload not in WORKLOADS:
        return
    # The exporter's optimiser would fold batch norms into the weights, and leave another model to train.
    folds = not network.labels or not any(buffer.ndim == 1 for buffer in module.buffers())
    torch.onnx.export(module, inputs, f"{stem}.onnx", input_names=list(network.inputs), optimize=folds, verbose=False)


if __name__ == "__main__":
    main()
