"""The standard takes fewer types in many ops than cotan does. What is saved must be valid all the same."""

import operator

import cotan
import numpy as np
import onnx
import pytest

TYPES = ["bool", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f16", "bf16", "f64"]
UNARY = """neg abs sign relu argmax argmin cumsum sort argsort sum prod mean reduce_max reduce_min floor ceil round
exp log sqrt sin cos tan atan tanh erf sigmoid gelu elu softplus leaky_relu hard_sigmoid softmax"""
BINARY = [cotan.maximum, cotan.minimum, cotan.fmod, cotan.remainder, cotan.pow, cotan.equal, cotan.matmul]
BINARY += [operator.add, operator.sub, operator.mul, operator.truediv, operator.lt, operator.le, operator.xor]


def image(x):
    return cotan.reshape(x, [1, 1, 3, 3])


OPS = {name: getattr(cotan, name) for name in UNARY.split()}
OPS |= {op.__name__: lambda x, op=op: op(x, cotan.transpose(x)) for op in BINARY}
OPS |= {
    "pad": lambda x: cotan.pad(x, [1, 0], [0, 1]),
    "clip": lambda x: cotan.clip(x, 0, 1),
    "maxpool": lambda x: cotan.maxpool(image(x), 2),
    "avgpool": lambda x: cotan.avgpool(image(x), 2),
    "conv": lambda x: cotan.conv(image(x), image(x)),
    "conv_transpose": lambda x: cotan.conv_transpose(image(x), image(x)),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_is_saved_validly_in_every_type_that_it_takes(name):
    saved = 0
    for dtype in TYPES:
        graph = cotan.Graph()
        try:
            graph.set_outputs([OPS[name](graph.input("x", [3, 3], dtype))])
        except cotan.Error:
            continue
        model = cotan.to_onnx(graph)
        onnx.checker.check_model(onnx.load_from_string(model), full_check=True)
        feeds = {"x": cotan.Tensor(np.array([[1, 0, 3], [2, 1, 0], [0, 5, 1]], "f")).cast(dtype)}
        (found,) = cotan.load_onnx(model).run_on("reference", feeds)
        (expected,) = cotan.Session("reference").compile(graph).run(feeds)
        assert found.dtype == expected.dtype
        tolerance = 1e-2 if dtype.endswith("f16") else 1e-7  # the standard keeps attributes in f32
        np.testing.assert_allclose(found.cast("f64"), expected.cast("f64"), tolerance, err_msg=dtype)
        saved += 1
    assert saved >= 3
