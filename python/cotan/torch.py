"""A cotan model as a `torch.nn.Module` that takes part in autograd. It needs PyTorch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from cotan import Error, _core
from cotan._core import Device, Func, Graph, Session, Tensor, Value

__all__ = ["FuncModule", "as_module"]

# Sizes to try for dynamic axes when looking for the parameters. A convolution may need a large image.
_TRIAL_SIZES = (1, 32, 224)


class _Backward(NamedTuple):
    """One derivative of the model: of the outputs that have a cotangent, for the names that need a gradient."""

    outputs: tuple[int, ...]
    wrt: tuple[str, ...]

    def of(self, func: Func) -> Func:
        def weighted_sum(graph: Graph) -> Value:
            outputs = func.call(graph)
            total = graph.full([], 0)
            for index in self.outputs:
                output = outputs[index]
                cotangent = graph.input(f"cotangent.{index}", output.shape, output.dtype)
                total = total + _core.cast(_core.sum(output * cotangent), total.dtype)
            return total

        return Func(func.name, weighted_sum).grad(self.wrt)


def _any_graph(func: Func, example: Mapping[str, Any] | None) -> Graph:
    if example is not None:
        return func.graph(example)
    axes = {axis for entry in func.inputs() for axis in entry.shape if isinstance(axis, str)}
    for size in _TRIAL_SIZES:
        try:
            return func.graph(axes=dict.fromkeys(axes, size))
        except Error as error:
            failure = error
    raise Error(f"{failure}; give as_module an `example` of the inputs", failure.kind)


class _Run(torch.autograd.Function):
    """`tensors` are the inputs, in the order of `names`, and then the module's parameters."""

    @staticmethod
    def forward(context: Any, module: "FuncModule", names: tuple[str, ...], *tensors: torch.Tensor) -> Any:
        inputs = tensors[: len(names)]
        context.module, context.names = module, names
        context.weights = module._snapshots()
        context.save_for_backward(*inputs)
        context.set_materialize_grads(False)
        context.devices = [tensor.device for tensor in tensors]
        context.home = context.devices[0] if tensors else torch.device("cpu")
        context.session = module.session or str(context.home)
        results = module._bound(None, context.weights).run_on(context.session, dict(zip(names, inputs, strict=True)))
        outputs = tuple(_to_torch(result, context.home) for result in results)
        context.mark_non_differentiable(*(output for output in outputs if not output.is_floating_point()))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        names = (*context.names, *context.weights)
        wrt = tuple(name for name, needed in zip(names, context.needs_input_grad[2:], strict=True) if needed)
        given = {index: cotangent for index, cotangent in enumerate(cotangents) if cotangent is not None}
        feeds = dict(zip(context.names, context.saved_tensors, strict=True))
        feeds |= {f"cotangent.{index}": cotangent for index, cotangent in given.items()}
        gradients = {}
        if given:
            func = context.module._bound(_Backward(tuple(given), wrt), context.weights)
            gradients = dict(zip(wrt, func.run_on(context.session, feeds), strict=True))
        places = zip(names, context.devices, strict=True)
        return None, None, *(_to_torch(gradients[name], place) if name in gradients else None for name, place in places)


def _to_torch(tensor: Tensor, device: torch.device) -> torch.Tensor:
    return torch.from_dlpack(tensor.to(str(device)))


class FuncModule(torch.nn.Module):
    """What `as_module` gives. It takes the model's inputs by position or name, and gives a tensor or a tuple."""

    def __init__(self, func: Func, session: Session | Device | str | None, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.session = session
        self._func = func
        self._input_names = [entry.name for entry in func.inputs() if not entry.is_optional]
        self._weights = dict(weights)
        self._funcs: dict[_Backward | None, tuple[Func, dict[str, Tensor]]] = {}
        self._attributes: dict[str, str] = {}
        for name, tensor in weights.items():
            attribute = name.replace(".", "/")  # PyTorch keeps dots for submodules
            while hasattr(self, attribute):
                attribute += "_"
            self._attributes[name] = attribute
            self.register_parameter(attribute, torch.nn.Parameter(torch.from_dlpack(tensor.to("cpu").clone())))

    def forward(self, *arguments: torch.Tensor, **named: torch.Tensor) -> Any:
        feeds = dict(zip(self._input_names, arguments, strict=False))
        if len(feeds) < len(arguments) or feeds.keys() & named.keys():
            raise TypeError(f"{self._func.name} takes each of these inputs once: {', '.join(self._input_names)}")
        feeds |= named
        parameters = (getattr(self, attribute) for attribute in self._attributes.values())
        outputs = _Run.apply(self, tuple(feeds), *map(torch.as_tensor, feeds.values()), *parameters)
        return outputs[0] if len(outputs) == 1 else outputs

    def func(self) -> Func:
        """The model with the parameters' present values, as `save_onnx` takes it."""
        return self._bound(None, self._snapshots())

    def extra_repr(self) -> str:
        return repr(self._func)

    def _snapshots(self) -> dict[str, Tensor]:
        """The parameters' values. They are compared, since PyTorch's version counter misses writes through `.data`."""
        for name, attribute in self._attributes.items():
            now, before = getattr(self, attribute).detach(), torch.from_dlpack(self._weights[name])
            if now.device != before.device or now.dtype != before.dtype or not torch.equal(now, before):
                self._weights[name] = Tensor(now).frozen()
        return dict(self._weights)

    def _bound(self, backward: _Backward | None, weights: dict[str, Tensor]) -> Func:
        """The model or a derivative, which keeps its compiled code and whatever it packed of unchanged weights."""
        func, bound = self._funcs.get(backward) or (backward.of(self._func) if backward else self._func, {})
        if changed := {name: tensor for name, tensor in weights.items() if bound.get(name) is not tensor}:
            func = func.with_params(changed)
        self._funcs[backward] = func, weights
        return func


def as_module(
    func: Func,
    session: Session | Device | str | None = None,
    *,
    trainable: bool = True,
    example: Mapping[str, Any] | None = None,
) -> FuncModule:
    """Wraps a model, so that gradients reach its float inputs and its trainable parameters.

    It runs where its inputs are, unless there is a `session`. The backward pass computes the forward pass again.
    Without `trainable` the module has no parameters, which saves a copy of the weights and a look at them in each call.
    `example` is inputs by name, for a model that cannot be built with made-up sizes for its dynamic axes.
    """
    params = _any_graph(func, example).params() if trainable else {}
    if unbound := [name for name, param in params.items() if param.tensor is None]:
        raise Error(f"as_module: the parameters {unbound} have no value; give them one with with_params")
    weights = {name: param.tensor for name, param in params.items() if param.trainable and param.tensor is not None}
    return FuncModule(func, session, weights)
