"""Sharing tensors with PyTorch, and models inside its autograd."""

import io
import re
import weakref
from pathlib import Path

import cotan
import numpy as np
import pytest
import torch


@pytest.fixture
def network():
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(2, 4, 3), torch.nn.GELU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(4, 3))


@pytest.fixture
def imported(network):
    file = io.BytesIO()
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    torch.onnx.export(network, (torch.zeros(1, 2, 5, 5),), file, dynamo=False, input_names=["x"], dynamic_axes=axes)
    return cotan.load_onnx(file.getbuffer())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64])
def test_tensors_are_shared(dtype):
    original = torch.arange(6).reshape(2, 3).to(dtype).requires_grad_(dtype.is_floating_point)
    back = torch.from_dlpack(cotan.Tensor(original, dtype))
    assert (back.data_ptr(), back.dtype) == (original.data_ptr(), dtype)
    assert cotan.Tensor(original.T).tolist() == original.T.tolist()


def test_a_module_trains_as_the_original_does(network, imported):
    module = cotan.torch.as_module(imported)
    assert [name for name, _ in module.named_parameters()] == ["0/weight", "0/bias", "4/weight", "4/bias"]
    for step in range(3):
        data = torch.randn(step + 2, 2, 6, 7)
        found = []
        for model in network, module:
            x = data.clone().requires_grad_()
            loss = (model(x.transpose(2, 3)) ** 2).mean() + model(x).sum()
            model.zero_grad()
            loss.backward()
            found.append([loss, x.grad, *(parameter.grad for parameter in model.parameters())])
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad  # a write that PyTorch does not count
        torch.testing.assert_close(found[1], found[0])
    (saved,) = cotan.load_onnx(cotan.to_onnx(module.func())).run_on("cpu", {"x": data})
    torch.testing.assert_close(torch.from_dlpack(saved), network(data))


needs_cuda = pytest.mark.skipif(not (torch.cuda.is_available() and cotan.is_available("cuda")), reason="no CUDA card")


@needs_cuda
def test_cuda_tensors_go_in_and_out_without_a_copy():
    x = torch.randn(300, 500, device="cuda")
    assert torch.from_dlpack(cotan.Tensor(x)).data_ptr() == x.data_ptr()
    double = cotan.Func("double", lambda g: g.input("x", ["rows", "columns"]) * 2)
    for given in x, x.T, x[1:]:
        (y,) = double.run_on("cuda", {"x": given})
        shared = torch.from_dlpack(y)
        assert (shared.device, shared.data_ptr()) == (x.device, torch.from_dlpack(y).data_ptr())
        assert torch.equal(shared, given * 2)


@needs_cuda
def test_a_temporary_on_another_stream_is_read_before_it_is_reused():
    double = cotan.Func("double", lambda g: g.input("x", [1000]) * 2)
    for _ in range(3):
        double.run_on("cuda", {"x": torch.ones(1000, device="cuda")})
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.full([1000], 3.0, device="cuda")
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(10**9)  # holds up the run
        (y,) = double.run_on("cuda", {"x": x})
        del x
        torch.full([1000], -1.0, device="cuda")
    assert y.tolist() == [6] * 1000


@needs_cuda
@pytest.mark.parametrize("is_default", [True, False])
def test_a_run_keeps_its_place_in_the_current_stream(is_default):
    double = cotan.Func("double", lambda g: g.input("x", [1000]) * 2)
    x, y = torch.zeros(2, 1000, device="cuda")
    for _ in range(3):
        double.run_on("cuda", {"x": x}, out=[y])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream() if is_default else torch.cuda.Stream()):
        for value, late in (3, torch.cuda.current_stream()), (5, torch.cuda.default_stream()):
            with torch.cuda.stream(late):
                torch.cuda._sleep(10**8)
            x.fill_(value)
            results = double.run_on("cuda", {"x": x}, out=[y])
            x.fill_(-1)
            assert y.tolist() == results[0].tolist() == [2 * value] * 1000


@pytest.mark.parametrize("table", [getattr(torch.Tensor, "__dlpack_c_exchange_api__", None), None], ids=["new", "old"])
def test_a_tensor_is_borrowed_without_its_slow_protocol_and_given_back(table):
    class Watched(torch.Tensor):
        __dlpack_c_exchange_api__ = table

        def __dlpack__(self, **options):
            pytest.fail("__dlpack__ was called")

    memory = np.arange(6, dtype=np.float32).reshape(2, 3)
    watch = weakref.ref(memory)
    x = torch.from_numpy(memory).as_subclass(Watched)
    shared = cotan.Tensor(x)
    assert cotan.Tensor(x.T).tolist() == memory.T.tolist()
    del memory, x
    assert shared.tolist() == [[0, 1, 2], [3, 4, 5]] and watch() is not None
    del shared
    assert watch() is None


@needs_cuda
def test_a_module_runs_where_its_inputs_are(network, imported):
    module = cotan.torch.as_module(imported).cuda()
    data = torch.randn(3, 2, 6, 7)
    found = []
    for model, x in (network, data.clone()), (module, data.cuda()):
        y = model(x.requires_grad_())
        assert y.device == x.device
        y.square().sum().backward()
        found.append([tensor.cpu() for tensor in (y, x.grad, *(parameter.grad for parameter in model.parameters()))])
    torch.testing.assert_close(found[1], found[0])


def test_a_fixed_module_has_gradients_for_its_inputs_only(network, imported):
    module = cotan.torch.as_module(imported, "reference", trainable=False)
    x = torch.randn(2, 2, 5, 5, requires_grad=True)
    assert list(module.parameters()) == []
    torch.testing.assert_close(*(torch.autograd.grad(y.exp().sum(), x) for y in (module(x=x), network(x))))
    with pytest.raises(TypeError, match="inputs once: x"):
        module(x, x)


def test_every_float_output_is_differentiable():
    def builder(g):
        x, rows = g.input("x", ["n", 3], "f64"), g.input("rows", [2], "i64")
        return [cotan.sin(x), cotan.gather(x, rows) * g.input("scale", [], "f64"), cotan.argmax(x)]

    module = cotan.torch.as_module(cotan.Func("several", builder))
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    scale = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(module, (x, torch.tensor([3, 1]), scale))


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), scope)
    assert all(parameter.grad.abs().max() > 0 for parameter in scope["module"].parameters())
