from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence
)
import enum
import os
import pathlib
import threading
from typing import Any, overload

import numpy
import numpy.typing

import cotan.records


class ErrorKind(enum.Enum):
    """What an `Error` is about."""

    InvalidArgument = 0

    BadFile = 1

    Unsupported = 2

    Device = 3

    OutOfMemory = 4

    Internal = 5

    Stopped = 6

def version() -> str:
    """Such as "0.1.0"."""

class DType(enum.Enum):
    """
    An element type. Its name, such as "f32", or NumPy's or PyTorch's type serves as well.
    """

    F32 = 0

    F16 = 1

    BF16 = 2

    F64 = 3

    Bool = 4

    I8 = 5

    I16 = 6

    I32 = 7

    I64 = 8

    U8 = 9

    U16 = 10

    U32 = 11

    U64 = 12

class DeviceKind(enum.Enum):
    """A `Device` without its index."""

    Cpu = 0

    Reference = 1

    Cuda = 2

    Gpu = 3

    Metal = 4

    Mlx = 5

    Ane = 6

    Auto = 7

class PrecisionPolicy(enum.Enum):
    """
    The widths that a model computes in. Also "f32", "tf32", "mixed", "mixed-bf16" or "f64".
    """

    AlwaysF32 = 0

    Tf32 = 1

    AutoMixed = 2

    AutoMixedBf16 = 3

    F64 = 4

class ComputeUnits(enum.Enum):
    """
    The parts of an Apple chip that Core ML may use. `Auto` is the CPU and GPU for an f32 program, and the CPU and Neural Engine for an f16 or mixed one.
    """

    Auto = 0

    CpuOnly = 1

    CpuAndGpu = 2

    CpuAndNeuralEngine = 3

    All = 4

class Device:
    """Where a graph runs and a tensor lives. Its name serves as well."""

    def __init__(self, name: str) -> None:
        """From a name such as "cpu" or "cuda:1"."""

    @property
    def kind(self) -> DeviceKind: ...

    @property
    def index(self) -> int: ...

    def with_index(self, index: int) -> Device:
        """Another card of the same kind."""

    def __eq__(self, arg: object, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __str__(self) -> str: ...

    def __repr__(self) -> str: ...

    def __reduce__(self) -> tuple: ...

    Cpu: Device = ...

    Reference: Device = ...

    Cuda: Device = ...

    Gpu: Device = ...

    Metal: Device = ...

    Mlx: Device = ...

    Ane: Device = ...

    Auto: Device = ...

class Tensor:
    """
    Dense, row-major data on the host or a device. `numpy.asarray` and any `from_dlpack` share its memory. Threads may read it at once; a write needs it to itself.
    """

    def __init__(self, data: numpy.typing.ArrayLike, dtype: DType | numpy.typing.DTypeLike | None = None) -> None:
        """
        Shares the memory of a dense NumPy array or DLPack tensor, and copies anything else. Python floats are f32.
        """

    @staticmethod
    def empty(shape: Sequence[int], dtype: DType | numpy.typing.DTypeLike = DType.F32) -> Tensor:
        """Uninitialised host memory."""

    @staticmethod
    def zeros(shape: Sequence[int], dtype: DType | numpy.typing.DTypeLike = DType.F32) -> Tensor:
        """Zeros in host memory."""

    @staticmethod
    def full(shape: Sequence[int], value: float, dtype: DType | numpy.typing.DTypeLike = DType.F32) -> Tensor:
        """Every element is `value`."""

    @staticmethod
    def normal(shape: Sequence[int], seed: int, deviation: float = 1.0, dtype: DType | numpy.typing.DTypeLike = DType.F32) -> Tensor:
        """
        Normally distributed floats. A seed gives the same numbers in every release.
        """

    def __array__(self, dtype: object | None = None, copy: bool | None = None) -> numpy.typing.NDArray[Any]: ...

    def __dlpack__(self, *, stream: int | None = None, max_version: object | None = None, dl_device: object | None = None, copy: bool | None = None) -> object: ...

    def __dlpack_device__(self) -> tuple: ...

    def __float__(self) -> float: ...

    def __int__(self) -> int: ...

    def __bool__(self) -> bool: ...

    def __repr__(self) -> str: ...

    def __reduce__(self) -> tuple: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def device(self) -> Device: ...

    @property
    def element_count(self) -> int: ...

    @property
    def byte_count(self) -> int: ...

    @property
    def is_writable(self) -> bool: ...

    def tolist(self) -> Any:
        """Nested lists of Python numbers."""

    def item(self) -> Any:
        """The value of a tensor that has one element."""

    def reshape(self, shape: Sequence[int]) -> Tensor:
        """The same data under a shape with as many elements."""

    def rows(self, begin: int, end: int) -> Tensor:
        """Entries `begin` to `end` of the first axis, sharing the data."""

    def cast(self, dtype: DType | numpy.typing.DTypeLike) -> Tensor:
        """
        A host tensor converted as the `cast` op does, or the same data if it has the type.
        """

    def to(self, device: Device | str) -> Tensor:
        """A copy on `device`, or the same data if it is there."""

    def clone(self) -> Tensor:
        """A writable copy."""

    def frozen(self) -> Tensor:
        """
        A read-only tensor whose data can never change, so that models share it instead of copying it.
        """

    def numpy(self) -> numpy.typing.NDArray[Any]:
        """
        The same memory as a NumPy array, or a copy if it is on a device. bf16 needs the package ml_dtypes.
        """

class OpKind(enum.Enum):
    """The kinds of node that a graph can hold."""

    Input = 0

    Parameter = 1

    Constant = 2

    Fill = 3

    Iota = 4

    Neg = 5

    Abs = 6

    Sign = 7

    Exp = 8

    Expm1 = 9

    Log = 10

    Log1p = 11

    Sqrt = 12

    Rsqrt = 13

    Sin = 14

    Cos = 15

    Tan = 16

    Atan = 17

    Tanh = 18

    Sigmoid = 19

    Erf = 20

    Floor = 21

    Ceil = 22

    Round = 23

    Not = 24

    Add = 25

    Sub = 26

    Mul = 27

    Div = 28

    Rem = 29

    Pow = 30

    Max = 31

    Min = 32

    And = 33

    Or = 34

    Xor = 35

    ShiftLeft = 36

    ShiftRight = 37

    Equal = 38

    Less = 39

    LessEqual = 40

    Select = 41

    Cast = 42

    ReduceSum = 43

    ReduceProd = 44

    ReduceMax = 45

    ReduceMin = 46

    ArgMax = 47

    ArgMin = 48

    CumSum = 49

    ArgSort = 50

    Reshape = 51

    Transpose = 52

    Broadcast = 53

    Slice = 54

    Reverse = 55

    Pad = 56

    Concat = 57

    Gather = 58

    Scatter = 59

    MatMul = 60

    Conv = 61

    ConvBackwardInput = 62

    ConvBackwardWeight = 63

    WindowSum = 64

    WindowArgMax = 65

    StopGradient = 66

    Barrier = 67

    Lu = 68

    LuSolve = 69

    Det = 70

    SolveTriangular = 71

    Cholesky = 72

    Qr = 73

    Eigh = 74

    Svd = 75

    Scan = 76

    WhileLoop = 77

    Cond = 78

    Guard = 79

    Relu = 80

    ReluBackward = 81

    Activation = 82

    ActivationBackward = 83

    Softmax = 84

    SoftmaxBackward = 85

    SoftmaxCrossEntropy = 86

    SoftmaxCrossEntropyBackward = 87

    LinearCrossEntropy = 88

    LinearCrossEntropyBackward = 89

    LayerNorm = 90

    LayerNormBackward = 91

    RmsNorm = 92

    RmsNormBackward = 93

    GroupNorm = 94

    GroupNormBackward = 95

    BatchNorm = 96

    BatchNormBackward = 97

    AdaLayerNorm = 98

    AdaLayerNormBackward = 99

    MaxPool = 100

    MaxPoolBackward = 101

    Attention = 102

    AttentionBackward = 103

    Rotary = 104

    RandomBits = 105

    CustomGradient = 106

    StraightThrough = 107

    AllReduce = 108

    Quantize = 109

    Dequantize = 110

    DynamicQuantize = 111

    IntegerMatMul = 112

    IntegerConv = 113

    DecodeWeights = 114

    QuantizedMatMul = 115

    QuantizedMatMulBackward = 116

    QuantizedGather = 117

    CachedAttention = 118

    Sample = 119

    Recurrent = 120

    RecurrentBackward = 121

    NonMaxSuppression = 122

    TreeEnsemble = 123

    Fourier = 124

class Value:
    """
    A handle to one result in a graph. Its operators and indexing append ops to that graph.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def rank(self) -> int: ...

    @property
    def T(self) -> Value:
        """The value with its axes in reverse order."""

    @property
    def mT(self) -> Value:
        """The value with its last two axes swapped."""

    @property
    def kind(self) -> OpKind:
        """The op that computes it."""

    @property
    def name(self) -> str:
        """Its node's name, which may be empty."""

    @property
    def graph(self) -> Graph: ...

    def __getitem__(self, index: object | None) -> Value: ...

    def __bool__(self) -> bool: ...

    def __hash__(self) -> int: ...

    def __repr__(self) -> str: ...

    def __add__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __radd__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __sub__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __rsub__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __mul__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __rmul__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __truediv__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __rtruediv__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __mod__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __rmod__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __pow__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __rpow__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __and__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __rand__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __or__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __ror__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __xor__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __rxor__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __lshift__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __rlshift__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __rshift__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __rrshift__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __matmul__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __rmatmul__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __eq__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __ne__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __lt__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __le__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __gt__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __ge__(self, arg: Value | numpy.typing.ArrayLike, /) -> Value: ...

    def __neg__(self) -> Value: ...

    def __abs__(self) -> Value: ...

    def __invert__(self) -> Value: ...

    __array_ufunc__: None = None

class Graph:
    """A program with static shapes. One thread may build it at a time."""

    def __init__(self, name: str = 'graph') -> None: ...

    def input(self, name: str, shape: Sequence[int | str | None], dtype: DType | numpy.typing.DTypeLike = DType.F32, *, fill: float | None = None) -> Value:
        """
        In a `Func`'s builder, an axis that is a name or None takes its size from the call.
        With `fill` the input is optional: every element has that value when it is not fed.
        """

    def param(self, name: str, shape_or_value: Sequence[int] | numpy.typing.ArrayLike, dtype: DType | numpy.typing.DTypeLike | None = None, *, trainable: bool = True, aliases: str | Sequence[str] = (), note: str = '') -> Value:
        """
        Declares a parameter by its shape, a tuple or list, or by an array that is copied as its first value.
        """

    def constant(self, value: numpy.typing.ArrayLike) -> Value:
        """
        A copy of the array, as part of the graph. A Python number or list is bare: it takes the type of the
        tensor that it meets, or is cast to.
        """

    def full(self, shape: Sequence[int], value: float, dtype: DType | numpy.typing.DTypeLike = DType.F32) -> Value:
        """Every element is `value`."""

    def iota(self, shape: Sequence[int], axis: int = 0, dtype: DType | numpy.typing.DTypeLike = DType.I64) -> Value:
        """Each element is its position along `axis`."""

    def set_outputs(self, values: Sequence[Value]) -> None:
        """Replaces the outputs. They are called `output0` and on."""

    def add_output(self, name: str, value: Value) -> None:
        """Appends an output with a name of its own."""

    def update(self, param: Value, value: Value) -> None:
        """
        Writes `value` to `param` at the end of each run. Within a run every reader sees the old value.
        """

    def bind(self, param: Value | str, value: numpy.typing.ArrayLike) -> None:
        """Gives a parameter a copy of `value`."""

    def label(self, name: str, value: Value) -> None:
        """Lets `find` and `Func.with_outputs` reach an inner value."""

    @property
    def name(self) -> str: ...

    def inputs(self) -> dict[str, Value]:
        """The inputs by name, in order."""

    def outputs(self) -> dict[str, Value]:
        """The outputs by name, in order."""

    def updates(self) -> dict[str, Value]:
        """The new value of each parameter that a run updates, by name."""

    def params(self) -> dict[str, cotan.records.Param]:
        """The parameters by name, in order."""

    def nodes(self) -> list[cotan.records.Node]:
        """Every node, in dependency order."""

    def find(self, name: str) -> Value | None:
        """The input, parameter, output or label of that name, or else None."""

    def __copy__(self) -> Graph: ...

    def __str__(self) -> str: ...

    def __repr__(self) -> str: ...

def to_dot(graph: Graph) -> str:
    """The graph in Graphviz's language."""

def verify(graph: Graph) -> None:
    """Raises unless every node agrees with its op's rules."""

def count_flops(graph: Graph) -> float:
    """
    The operations in the matmuls, convolutions and attention that the outputs need.
    """

class NameScope:
    """
    In its `with` block, new nodes get a name that errors and profiles show.
    """

    def __init__(self, graph: Graph, name: str) -> None: ...

    def __enter__(self) -> None: ...

    def __exit__(self, *raised: object) -> None: ...

def grad_with_loss(graph: Graph, wrt: Value | str | Sequence[Value | str], *, output: str = '') -> Graph:
    """
    The graph's outputs, then `grad.NAME` for each of `wrt`. It differentiates `output`, or the first.
    Adds the input `d_output`, the cotangent, which is all ones when not fed.
    """

def hvp(graph: Graph, wrt: Value | str | Sequence[Value | str], *, output: str = '') -> Graph:
    """
    The outputs of `grad_with_loss`, then `tangent.grad.NAME`: the Hessian times the inputs `tangent.NAME`.
    """

def jacobian(graph: Graph, wrt: Value | str | Sequence[Value | str], *, output: str = '') -> Graph:
    """
    The graph's outputs, then `grad.NAME` with the axes of the output followed by those of NAME.
    """

def jvp(graph: Graph, wrt: Value | str | Sequence[Value | str]) -> Graph:
    """
    The graph's outputs, then their tangents. Adds an input `tangent.NAME` for each of `wrt`.
    """

def vmap(graph: Graph, mapped: Value | str | Sequence[Value | str], size: int) -> Graph:
    """
    Gives the inputs and parameters in `mapped`, and every output, a new first axis.
    """

def decompose_backward_ops_except(graph: Graph, keep: Sequence[OpKind] = ()) -> Graph:
    """
    Rewrites every backward op whose kind is not in `keep` into primitives.
    """

def custom_gradient(result: Value, operands: Sequence[Value], rule: Callable[[list[Value], Value, Value], Sequence[Value | None]]) -> Value:
    """
    `result`, but differentiated by `rule(operands, result, dy)`, which gives a gradient for each operand.
    """

def known_value(value: Value) -> Tensor:
    """
    Computes `value` now, for a builder that needs it as a shape or a branch.
    In a `Func`, inputs that hold sizes or flags join the signature. Any other data ends a stage here.
    """

def stop_gradient(x: Value) -> Value:
    """`x`, with no derivative."""

def neg(x: Value) -> Value:
    """-x."""

def abs(x: Value) -> Value:
    """|x|. The derivative at 0 is 0."""

def sign(x: Value) -> Value:
    """-1, 0 or 1."""

def exp(x: Value) -> Value:
    """e to the power x."""

def expm1(x: Value) -> Value:
    """exp(x) - 1, accurate near 0."""

def log(x: Value) -> Value:
    """The natural logarithm."""

def log1p(x: Value) -> Value:
    """log(1 + x), accurate near 0."""

def sqrt(x: Value) -> Value:
    """The square root. The derivative at 0 is 0."""

def rsqrt(x: Value) -> Value:
    """1 / sqrt(x)."""

def reciprocal(x: Value) -> Value:
    """1 / x."""

def sin(x: Value) -> Value:
    """The sine of radians."""

def cos(x: Value) -> Value:
    """The cosine of radians."""

def tan(x: Value) -> Value:
    """The tangent of radians."""

def atan(x: Value) -> Value:
    """The inverse of `tan`."""

def tanh(x: Value) -> Value:
    """The hyperbolic tangent."""

def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x))."""

def erf(x: Value) -> Value:
    """The error function."""

def floor(x: Value) -> Value:
    """Rounds down."""

def ceil(x: Value) -> Value:
    """Rounds up."""

def round(x: Value) -> Value:
    """Rounds to the nearest whole number, and halves to the even one."""

def is_nan(x: Value) -> Value:
    """True for NaN."""

def is_finite(x: Value) -> Value:
    """False for NaN and the infinities."""

def fmod(a: Value | numpy.typing.ArrayLike, b: Value | numpy.typing.ArrayLike) -> Value:
    """The remainder, with the sign of `a`."""

def remainder(a: Value | numpy.typing.ArrayLike, b: Value | numpy.typing.ArrayLike) -> Value:
    """The remainder, with the sign of `b`, as `a % b`."""

def pow(a: Value | numpy.typing.ArrayLike, b: Value | numpy.typing.ArrayLike) -> Value:
    """`a ** b`."""

def maximum(a: Value | numpy.typing.ArrayLike, b: Value | numpy.typing.ArrayLike) -> Value:
    """The larger. NaN is passed on, and a tie shares the gradient."""

def minimum(a: Value | numpy.typing.ArrayLike, b: Value | numpy.typing.ArrayLike) -> Value:
    """The smaller. NaN is passed on, and a tie shares the gradient."""

def equal(a: Value | numpy.typing.ArrayLike, b: Value | numpy.typing.ArrayLike) -> Value:
    """`a == b`."""

def not_equal(a: Value | numpy.typing.ArrayLike, b: Value | numpy.typing.ArrayLike) -> Value:
    """`a != b`."""

def matmul(a: Value | numpy.typing.ArrayLike, b: Value | numpy.typing.ArrayLike) -> Value:
    """NumPy's matmul, as `a @ b`."""

def where(condition: Value | numpy.typing.ArrayLike, if_true: Value | numpy.typing.ArrayLike, if_false: Value | numpy.typing.ArrayLike) -> Value:
    """Chooses by element. Two numbers give a bare value."""

def full_like(x: Value, value: float) -> Value:
    """`value`, with the shape and type of `x`."""

def cast(x: Value, dtype: DType | numpy.typing.DTypeLike) -> Value:
    """
    Floats become integers by truncating and saturating, with 0 for NaN. Integers wrap. Nonzero is true.
    """

def sum(x: Value, axes: int | Sequence[int] | None = None, *, keep_dims: bool = False) -> Value:
    """The sum over `axes`, or over everything."""

def mean(x: Value, axes: int | Sequence[int] | None = None, *, keep_dims: bool = False) -> Value:
    """The mean over `axes`, or over everything."""

def prod(x: Value, axes: int | Sequence[int] | None = None, *, keep_dims: bool = False) -> Value:
    """The product over `axes`, or over everything."""

def reduce_max(x: Value, axes: int | Sequence[int] | None = None, *, keep_dims: bool = False) -> Value:
    """The maximum over `axes`, or over everything. Ties share the gradient."""

def reduce_min(x: Value, axes: int | Sequence[int] | None = None, *, keep_dims: bool = False) -> Value:
    """The minimum over `axes`, or over everything. Ties share the gradient."""

def argmax(x: Value, axis: int = -1, *, keep_dims: bool = False) -> Value:
    """The i64 position of the first maximum, or of the first NaN."""

def argmin(x: Value, axis: int = -1, *, keep_dims: bool = False) -> Value:
    """The i64 position of the first minimum, or of the first NaN."""

def sort(x: Value, axis: int = -1, *, descending: bool = False) -> Value:
    """A stable sort, with NaN as the largest value."""

def argsort(x: Value, axis: int = -1, *, descending: bool = False) -> Value:
    """The i64 positions that `sort` would take its elements from."""

def cumsum(x: Value, axis: int = -1) -> Value:
    """The running sum."""

def reshape(x: Value, sizes: int | Sequence[int]) -> Value:
    """The same elements under another shape. One size may be -1."""

def squeeze(x: Value, axes: int | Sequence[int]) -> Value:
    """Removes axes of size 1."""

def unsqueeze(x: Value, axes: int | Sequence[int]) -> Value:
    """Adds axes of size 1, at these positions in the result."""

def reverse(x: Value, axes: int | Sequence[int]) -> Value:
    """Reverses the order along these axes."""

def tile(x: Value, repeats: int | Sequence[int]) -> Value:
    """Repeats `x` along each axis."""

def broadcast_to(x: Value, shape: int | Sequence[int]) -> Value:
    """Repeats `x` as NumPy's broadcasting would."""

def reshape_like(x: Value, like: Value) -> Value:
    """`x` under the shape of `like`."""

def flatten(x: Value, first_axis: int = 0) -> Value:
    """Merges the axes from `first_axis` on."""

def transpose(x: Value, order: Sequence[int] | None = None) -> Value:
    """
    Axis i of the result is axis `order[i]` of `x`. By default, swaps the last two.
    """

def move_axis(x: Value, source: int, destination: int) -> Value:
    """Moves one axis, keeping the others' order."""

def slice(x: Value, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Value:
    """`start:stop:step` along one axis."""

def concat(parts: Sequence[Value | numpy.typing.ArrayLike], axis: int = 0) -> Value:
    """Joins along an axis that the parts have."""

def stack(parts: Sequence[Value | numpy.typing.ArrayLike], axis: int = 0) -> Value:
    """Joins along a new axis."""

def split(x: Value, sizes: Sequence[int], axis: int = 0) -> list[Value]:
    """Cuts into parts whose sizes add up to the axis."""

class PadMode(enum.Enum):
    """What `pad` fills with."""

    Constant = 0

    Edge = 1

    Reflect = 2

    Wrap = 3

def pad(x: Value, before: Sequence[int], after: Sequence[int], *, mode: PadMode | str = PadMode.Constant, value: float = 0) -> Value:
    """
    `before` and `after` have an entry for each axis. A negative one crops.
    """

def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    """Replaces `axis` by the axes of `indices`, as an embedding lookup does."""

def gather_along(x: Value, indices: Value, axis: int) -> Value:
    """NumPy's `take_along_axis`."""

class ScatterMode(enum.Enum):
    """How `scatter_along` combines. With `Replace` the last update wins."""

    Replace = 0

    Add = 1

    Mul = 2

    Max = 3

    Min = 4

def scatter_along(x: Value, indices: Value, updates: Value, axis: int, mode: ScatterMode | str = ScatterMode.Replace) -> Value:
    """
    `x`, with `updates` combined into the places that `gather_along` would read.
    """

def one_hot(indices: Value, classes: int, dtype: DType | numpy.typing.DTypeLike = DType.F32) -> Value:
    """Adds a last axis. An index outside [0, classes) gives zeros."""

def fold_in(key: Value, data: Value | float) -> Value:
    """
    A key, u32[2], that is independent of `key` and of those for other values of the integer `data`.
    """

def random_bits(key: Value, shape: Sequence[int]) -> Value:
    """
    Random u32, a pure function of the key and the position, and the same on every device.
    """

def random_uniform(key: Value, shape: Sequence[int], dtype: DType | numpy.typing.DTypeLike = DType.F32) -> Value:
    """Uniform in [0, 1)."""

def random_normal(key: Value, shape: Sequence[int], dtype: DType | numpy.typing.DTypeLike = DType.F32) -> Value:
    """Normal, with mean 0 and deviation 1."""

def asin(x: Value) -> Value:
    """The inverse of `sin`."""

def acos(x: Value) -> Value:
    """The inverse of `cos`."""

def sinh(x: Value) -> Value:
    """The hyperbolic sine."""

def cosh(x: Value) -> Value:
    """The hyperbolic cosine."""

def asinh(x: Value) -> Value:
    """The inverse of `sinh`."""

def acosh(x: Value) -> Value:
    """The inverse of `cosh`."""

def atanh(x: Value) -> Value:
    """The inverse of `tanh`."""

def lgamma(x: Value) -> Value:
    """log |gamma(x)|."""

def atan2(y: Value | numpy.typing.ArrayLike, x: Value | numpy.typing.ArrayLike) -> Value:
    """
    The angle of the point (x, y), from -pi to pi. Its derivatives at the origin are 0.
    """

def logsumexp(a: Value | numpy.typing.ArrayLike, axis: int | Sequence[int] | None = None, b: Value | numpy.typing.ArrayLike | None = None, keepdims: bool = False) -> Value:
    """
    log(sum(b * exp(a))), over `axis` or over everything, with no overflow on the way.
    """

def einsum(subscripts: str, *operands: Value | numpy.typing.ArrayLike) -> Value:
    """
    NumPy's einsum. It multiplies pairs of operands, in the order that takes least work.
    """

def top_k(x: Value, k: int, axis: int = -1, *, largest: bool = True) -> cotan.records.TopK:
    """
    The `k` largest, from the largest down, and their i64 positions. NaN is largest of all.
    """

class SearchSide(enum.Enum):
    """Which side of equal elements `searchsorted` gives."""

    Left = 0

    Right = 1

def searchsorted(a: Value | numpy.typing.ArrayLike, v: Value | numpy.typing.ArrayLike, side: SearchSide | str = SearchSide.Left, sorter: Value | numpy.typing.ArrayLike | None = None) -> Value:
    """The i64 place that each of `v` would take in the sorted vector `a`."""

def interp(x: Value | numpy.typing.ArrayLike, xp: Value | numpy.typing.ArrayLike, fp: Value | numpy.typing.ArrayLike, left: Value | numpy.typing.ArrayLike | None = None, right: Value | numpy.typing.ArrayLike | None = None, period: float | None = None) -> Value:
    """The lines that join the points (xp, fp), at `x`. `xp` must not fall."""

def is_bare(x: Value) -> bool:
    """Whether it would take the type of a tensor that it met."""

def bare_constant(graph: Graph, numbers: numpy.typing.ArrayLike) -> Value:
    """
    A constant that takes the type of the tensor that it meets, as a list does.
    """

class Activation(enum.Enum):
    """The functions that `activation` applies."""

    Relu = 0

    Gelu = 1

    GeluTanh = 2

    Silu = 3

    Sigmoid = 4

    Tanh = 5

    Exp = 6

    Log = 7

    Sqrt = 8

    Rsqrt = 9

    Neg = 10

    Abs = 11

    Reciprocal = 12

    Sin = 13

    Cos = 14

    Tan = 15

    Atan = 16

    Erf = 17

    Round = 18

    Floor = 19

    Ceil = 20

    Sign = 21

    Softplus = 22

    Elu = 23

    LeakyRelu = 24

    HardSwish = 25

    HardSigmoid = 26

    Mish = 27

    Softsign = 28

    LogSigmoid = 29

    Clip = 30

def activation(kind: Activation | str, x: Value, *, alpha: float | None = None, beta: float | None = None) -> Value:
    """
    Any activation. `Elu` and `LeakyRelu` take alpha, and `HardSigmoid` and `Clip` take beta too.
    """

def activation_backward(kind: Activation | str, x: Value, dy: Value, *, alpha: float | None = None, beta: float | None = None) -> Value:
    """The gradient of `activation` for `x`."""

def relu(x: Value) -> Value:
    """max(x, 0). NaN is passed on, and the derivative at 0 is 0."""

def gelu(x: Value) -> Value:
    """GELU, in its exact form with erf."""

def gelu_tanh(x: Value) -> Value:
    """GELU, approximated with tanh."""

def silu(x: Value) -> Value:
    """x * sigmoid(x)."""

def softplus(x: Value) -> Value:
    """log(1 + exp(x))."""

def hard_swish(x: Value) -> Value:
    """x * hard_sigmoid(x)."""

def hard_sigmoid(x: Value) -> Value:
    """clip(x / 6 + 0.5, 0, 1)."""

def mish(x: Value) -> Value:
    """x * tanh(softplus(x))."""

def softsign(x: Value) -> Value:
    """x / (1 + |x|)."""

def log_sigmoid(x: Value) -> Value:
    """log(sigmoid(x))."""

def relu_backward(x: Value, dy: Value) -> Value:
    """The gradient of `relu` for `x`."""

def elu(x: Value, alpha: float = 1.0) -> Value:
    """x, or alpha * (exp(x) - 1) below 0."""

def leaky_relu(x: Value, alpha: float = 0.01) -> Value:
    """x, or alpha * x below 0."""

def clip(x: Value, low: float, high: float) -> Value:
    """Bounds `x`. The derivative at either bound is 0."""

def dropout(x: Value, rate: float, key: Value) -> Value:
    """
    Zeroes each element with probability `rate`, and scales the rest by 1 / (1 - rate).
    """

def softmax(x: Value, axis: int = -1) -> Value:
    """exp(x), scaled to sum to 1 along `axis`."""

def log_softmax(x: Value, axis: int = -1) -> Value:
    """log(softmax(x)), without its underflow."""

def softmax_cross_entropy_with_logits(logits: Value, labels: Value, *, ignore_index: int = -100) -> Value:
    """
    A loss for each label, from logits [..., C] and labels [...]. The ignore index gives zero.
    """

def softmax_cross_entropy_backward(logits: Value, labels: Value, dy: Value, *, ignore_index: int = -100) -> Value:
    """The gradient of that loss for the logits."""

def layer_norm(x: Value, gamma: Value | None = None, beta: Value | None = None, *, axis: int = -1, eps: float = 1e-05) -> Value:
    """
    Gives the axes from `axis` on mean 0 and variance 1, then scales and shifts.
    """

def layer_norm_backward_input(x: Value, gamma: Value | None, dy: Value, *, axis: int = -1, eps: float = 1e-05) -> Value:
    """The gradient of `layer_norm` for its input."""

def layer_norm_backward_gamma(x: Value, gamma: Value | None, dy: Value, *, axis: int = -1, eps: float = 1e-05) -> Value:
    """The gradient of `layer_norm` for its gamma."""

def layer_norm_backward_beta(x: Value, gamma: Value | None, dy: Value, *, axis: int = -1, eps: float = 1e-05) -> Value:
    """The gradient of `layer_norm` for its beta."""

def rms_norm(x: Value, gamma: Value | None = None, beta: Value | None = None, *, axis: int = -1, eps: float = 1e-05) -> Value:
    """
    Gives the axes from `axis` on a mean square of 1, then scales and shifts.
    """

def rms_norm_backward_input(x: Value, gamma: Value | None, dy: Value, *, axis: int = -1, eps: float = 1e-05) -> Value:
    """The gradient of `rms_norm` for its input."""

def rms_norm_backward_gamma(x: Value, gamma: Value | None, dy: Value, *, axis: int = -1, eps: float = 1e-05) -> Value:
    """The gradient of `rms_norm` for its gamma."""

def rms_norm_backward_beta(x: Value, gamma: Value | None, dy: Value, *, axis: int = -1, eps: float = 1e-05) -> Value:
    """The gradient of `rms_norm` for its beta."""

def group_norm(x: Value, gamma: Value | None = None, beta: Value | None = None, *, groups: int = 1, eps: float = 1e-05) -> Value:
    """
    Normalises [N, C, ...] for each sample and group of channels. Gamma and beta are [C].
    """

def group_norm_backward_input(x: Value, gamma: Value | None, dy: Value, *, groups: int = 1, eps: float = 1e-05) -> Value:
    """The gradient of `group_norm` for its input."""

def group_norm_backward_gamma(x: Value, gamma: Value | None, dy: Value, *, groups: int = 1, eps: float = 1e-05) -> Value:
    """The gradient of `group_norm` for its gamma."""

def group_norm_backward_beta(x: Value, gamma: Value | None, dy: Value, *, groups: int = 1, eps: float = 1e-05) -> Value:
    """The gradient of `group_norm` for its beta."""

def batch_norm(x: Value, gamma: Value | None, beta: Value | None, mean: Value, variance: Value, *, eps: float = 1e-05) -> Value:
    """Normalises [N, C, ...] with given statistics. All else is [C]."""

def batch_norm_training(x: Value, gamma: Value | None = None, beta: Value | None = None, *, eps: float = 1e-05) -> cotan.records.BatchNormResults:
    """Normalises `x` with its own statistics, and gives those too."""

class AdaNormKind(enum.Enum):
    """The norm inside `ada_layer_norm`."""

    LayerNorm = 0

    RmsNorm = 1

def ada_layer_norm(x: Value, scale: Value, shift: Value, *, kind: AdaNormKind | str = AdaNormKind.LayerNorm, eps: float = 1e-05) -> Value:
    """norm(x) * (1 + scale) + shift, over the last axis."""

def ada_layer_norm_backward(x: Value, scale: Value, shift: Value, dy: Value, *, kind: AdaNormKind | str = AdaNormKind.LayerNorm, eps: float = 1e-05) -> cotan.records.AdaNormGradients:
    """The three gradients of `ada_layer_norm`."""

def ada_layer_norm_backward_packed(x: Value, scale: Value, shift: Value, dy: Value, *, kind: AdaNormKind | str = AdaNormKind.LayerNorm, eps: float = 1e-05) -> Value:
    """Those gradients, flattened and joined."""

def conv(x: Value, w: Value, bias: Value | None = None, *, stride: int | Sequence[int] = 1, padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, groups: int = 1) -> Value:
    """
    Convolves [N, C, ...], with one to three spatial axes, by weights [C_out, C / groups, ...].
    An option is one number or one for each axis. Padding may also be all befores, then all afters.
    """

def conv2d(x: Value, w: Value, bias: Value | None = None, *, stride: int | Sequence[int] = 1, padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, groups: int = 1) -> Value:
    """`conv`, for exactly two spatial axes."""

def conv2d_backward_input(x: Value, w: Value, dy: Value | None, *, stride: int | Sequence[int] = 1, padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, groups: int = 1) -> Value:
    """The gradient of `conv2d` for `x`."""

def conv2d_backward_weight(x: Value, w: Value, dy: Value | None, *, stride: int | Sequence[int] = 1, padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, groups: int = 1) -> Value:
    """The gradient of `conv2d` for `w`."""

def conv_transpose(x: Value, w: Value, bias: Value | None = None, *, stride: int | Sequence[int] = 1, padding: int | Sequence[int] = 0, output_padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, groups: int = 1) -> Value:
    """The adjoint of `conv`. Weights are [C_in, C_out / groups, ...]."""

class ResizeMode(enum.Enum):
    """How `resize` interpolates."""

    Nearest = 0

    Linear = 1

def resize(x: Value, sizes: int | Sequence[int], *, mode: ResizeMode | str = ResizeMode.Linear, align_corners: bool = False) -> Value:
    """Gives the last axes of `x` these sizes."""

def maxpool(x: Value, window: int | Sequence[int], *, stride: int | Sequence[int] | None = None, padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, ceil_mode: bool = False, count_padding: bool = False) -> Value:
    """
    The maximum of each window of [N, C, ...]. The stride is the window's size by default.
    """

def maxpool2d(x: Value, window: int | Sequence[int], *, stride: int | Sequence[int] | None = None, padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, ceil_mode: bool = False, count_padding: bool = False) -> Value:
    """`maxpool`, for exactly two spatial axes."""

def maxpool_indices(x: Value, window: int | Sequence[int], *, stride: int | Sequence[int] | None = None, padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, ceil_mode: bool = False, count_padding: bool = False) -> Value:
    """Each winner's i32 position in its channel's flattened spatial axes."""

def avgpool(x: Value, window: int | Sequence[int], *, stride: int | Sequence[int] | None = None, padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, ceil_mode: bool = False, count_padding: bool = False) -> Value:
    """
    The mean of each window of [N, C, ...]. With `count_padding` it counts padded positions.
    """

def avgpool2d(x: Value, window: int | Sequence[int], *, stride: int | Sequence[int] | None = None, padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, ceil_mode: bool = False, count_padding: bool = False) -> Value:
    """`avgpool`, for exactly two spatial axes."""

def maxpool2d_backward(x: Value, dy: Value, window: int | Sequence[int], *, stride: int | Sequence[int] | None = None, padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, ceil_mode: bool = False) -> Value:
    """
    The gradient of `maxpool2d`. The first maximum in row-major order takes it whole.
    """

class AttentionLayout(enum.Enum):
    """The order of batch, heads, sequence and depth."""

    BHSD = 0

    BSHD = 1

def attention(q: Value, k: Value, v: Value, layout: AttentionLayout | str, *, scale: float | None = None, causal: bool = False, window: int | None = None, query_offset: int | None = None, mask: Value | None = None, bias: Value | None = None, dropout: float = 0.0, dropout_key: Value | None = None) -> Value:
    """
    softmax(scale * q k^T + bias) v. Fewer key heads than query heads is grouped-query attention.
    `mask` is bool and False hides a key; it and `bias` broadcast to [B, H, queries, keys].
    `query_offset` is the first query's position among the keys. By default the last query is at the last key.
    """

def attention_backward(q: Value, k: Value, v: Value, dy: Value, layout: AttentionLayout | str, *, scale: float | None = None, causal: bool = False, window: int | None = None, query_offset: int | None = None, mask: Value | None = None, bias: Value | None = None, dropout: float = 0.0, dropout_key: Value | None = None) -> cotan.records.AttentionGradients:
    """The gradients of `attention`."""

def rotary_embedding(x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Value:
    """
    Rotates pairs in the last axis: its two halves, or neighbours. `cos` and `sin` are half as long there.
    """

class FourierNorm(enum.Enum):
    """
    Which direction of a Fourier transform is divided by n. `Ortho` shares it.
    """

    Backward = 0

    Ortho = 1

    Forward = 2

def fft(x: Value, n: int | None = None, axis: int = -1, norm: FourierNorm | str | None = None) -> Value:
    """
    NumPy's `fft`. A complex number is a last axis of 2, which `axis` does not count: in [B, N, 2], both
    -1 and 1 name the axis of N. That axis is cut, or padded with zeros, to `n`.
    """

def ifft(x: Value, n: int | None = None, axis: int = -1, norm: FourierNorm | str | None = None) -> Value:
    """The inverse of `fft`."""

def rfft(x: Value, n: int | None = None, axis: int = -1, norm: FourierNorm | str | None = None) -> Value:
    """Like `fft`, for real numbers: [..., n] becomes [..., n // 2 + 1, 2]."""

def irfft(x: Value, n: int | None = None, axis: int = -1, norm: FourierNorm | str | None = None) -> Value:
    """
    The inverse of `rfft`. Unless told, `n` is 2 * (bins - 1). The imaginary part of bin 0 is ignored,
    and for an even `n` that of bin n / 2.
    """

def stft(x: Value, frame_length: int, frame_step: int, window: Value | numpy.typing.ArrayLike | None = None, axis: int = -1, norm: FourierNorm | str | None = None) -> Value:
    """
    The `rfft` of each whole frame of a real signal, times `window`. The signal is not padded: [..., samples]
    becomes [..., 1 + (samples - frame_length) // frame_step, frame_length // 2 + 1, 2].
    """

def solve(a: Value | numpy.typing.ArrayLike, b: Value | numpy.typing.ArrayLike) -> Value:
    """
    The x for which a @ x is b, or NaN where `a` is singular. `b` is a vector if it has one axis.
    """

def inv(a: Value) -> Value:
    """The inverse of each matrix, or NaN where it is singular."""

def solve_triangular(a: Value | numpy.typing.ArrayLike, b: Value | numpy.typing.ArrayLike, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False) -> Value:
    """
    Solves with one triangle of `a`, or with its transpose if `trans` is 1 or "T".
    `b` holds vectors if it has one axis, or one fewer than `a`.
    """

def det(a: Value) -> Value:
    """The determinant of each matrix."""

def slogdet(a: Value) -> cotan.records.SignedLogarithm:
    """
    The determinant's sign, and the logarithm of its size. A singular matrix gives 0 and minus infinity.
    """

def lstsq(a: Value | numpy.typing.ArrayLike, b: Value | numpy.typing.ArrayLike, rcond: float | None = None) -> cotan.records.LeastSquares:
    """
    The shortest x that brings a @ x nearest to b, with the residuals, the rank and the singular values.
    Values up to `rcond` times the largest count as zero.
    """

def cholesky(a: Value, *, upper: bool = False, symmetrize_input: bool = True) -> Value:
    """
    The lower triangle L for which `a` is L @ L.T, or its transpose. It is NaN unless `a` is positive definite.
    Without `symmetrize_input`, only the same triangle of `a` is read.
    """

def qr(a: Value, mode: str = 'reduced') -> Any:
    """
    Gives `QrFactors`, whose Q is square if `mode` is "complete". With "r", gives R alone.
    """

def eigh(a: Value, UPLO: str | None = None, symmetrize_input: bool = True) -> cotan.records.Eigensystem:
    """
    The eigenvalues and vectors of symmetric matrices. `UPLO` names the one triangle to read, "L" or "U".
    The first of each vector's largest elements is positive. Vectors that nothing reads are not computed.
    """

def svd(a: Value, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """
    Gives `SvdFactors`, whose U and Vh are square with `full_matrices`. Without `compute_uv`, gives S alone.
    """

def lstm(x: Value, weights: Sequence[Value], *, reverse_weights: Sequence[Value] = [], hidden: Value | None = None, cell: Value | None = None, lengths: Value | None = None, batch_first: bool = False) -> tuple[Value, Value, Value]:
    """
    One layer on x [T, B, I]. Gives y [T, B, D * H], and the last `hidden` and `cell`, each [D, B, H].
    `weights` are PyTorch's weight_ih and weight_hh, and optionally bias_ih and bias_hh. `reverse_weights` add a
    second direction. From its entry in `lengths` on, a row's state stands still and its y is zero.
    """

def gru(x: Value, weights: Sequence[Value], *, reverse_weights: Sequence[Value] = [], hidden: Value | None = None, lengths: Value | None = None, batch_first: bool = False) -> tuple[Value, Value]:
    """Like `lstm`, for a GRU. Gives y and the last `hidden`."""

def rnn(x: Value, weights: Sequence[Value], *, reverse_weights: Sequence[Value] = [], hidden: Value | None = None, lengths: Value | None = None, batch_first: bool = False) -> tuple[Value, Value]:
    """
    Like `lstm`, for a plain layer with tanh. Gives y and the last `hidden`.
    """

def scan(step: Callable[..., Any], init: Any | None, xs: Any | None = None, length: int | None = None, *, reverse: bool = False, checkpoint_every: int = 0) -> Any:
    """
    Calls `step(carry, x)`, which returns `(carry, y)`, for each place along the first axis of `xs`.
    Returns the last carry and the stacked `y`s. Each is a Value, None, or a tuple, list or dict of those.
    With `checkpoint_every`, a gradient keeps only one carry in so many, and computes the others again.
    """

def while_loop(condition: Callable[..., Any], body: Callable[..., Any], init: Any, *, max_steps: int | None = None, checkpoint_every: int = 0) -> Any:
    """
    Replaces the carry by `body(carry)` while `condition(carry)` holds, and returns the last.
    It ends after `max_steps` at the latest. A gradient needs that bound.
    """

def cond(predicate: Value, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """
    Runs only `if_true(*operands)` or `if_false(*operands)`, as the predicate says.
    """

class StopScope:
    """
    Within its `with` block, this thread's runs raise an `Error` of the kind `Stopped` soon after
    the event is set, or the function returns true. They have then updated no parameter.
    """

    def __init__(self, stop: threading.Event | Callable[[], bool]) -> None: ...

    def __enter__(self) -> None: ...

    def __exit__(self, *raised: object) -> None: ...

class BlockFormat(enum.Enum):
    """
    GGUF's ways of storing a row of floats: in blocks of 32 or 256, each with its own scales.
    A quantized tensor is its bytes: u8, whose last axis counts a row's bytes.
    """

    Q8_0 = 0

    Q4_0 = 1

    Q4_1 = 2

    Q5_0 = 3

    Q5_1 = 4

    Q2_K = 5

    Q3_K = 6

    Q4_K = 7

    Q5_K = 8

    Q6_K = 9

    IQ4_NL = 10

    IQ4_XS = 11

def quantize(weights: numpy.typing.ArrayLike, format: BlockFormat | str) -> Tensor:
    """The bytes for finite floats, whose last axis must be whole blocks."""

@overload
def dequantize(bytes: Value, format: BlockFormat | str, dtype: DType | numpy.typing.DTypeLike = DType.F32) -> Value:
    """The floats that the bytes stand for, in a graph."""

@overload
def dequantize(bytes: numpy.typing.ArrayLike, format: BlockFormat | str) -> Tensor:
    """The f32 numbers that the bytes stand for."""

def quantized_matmul(x: Value, bytes: Value, format: BlockFormat | str) -> Value:
    """
    x [..., K] times the transpose of the [N, K] matrix that the bytes stand for, with a gradient by x.
    A device may round x to 8 bits in each block, but not in training or under `PrecisionPolicy.F64`.
    """

def quantized_gather(bytes: Value, indices: Value, format: BlockFormat | str, dtype: DType | numpy.typing.DTypeLike = DType.F32) -> Value:
    """
    Those rows of the matrix that the bytes stand for, as an embedding takes them.
    """

def devices() -> list[cotan.records.DeviceStatus]:
    """Every kind of device: its hardware, or why it is unavailable."""

def is_available(device: Device | str) -> bool:
    """Whether this machine can run on the device."""

def supports(device: Device | str, kind: OpKind | str) -> bool:
    """
    Whether the device can run nodes of this kind, if need be by decomposing them. It needs no hardware.
    """

def supports_graph(device: Device | str, graph: Graph, policy: PrecisionPolicy | str = PrecisionPolicy.AlwaysF32) -> bool:
    """Whether compiling would succeed on a machine that has the device."""

def first_unsupported_op(device: Device | str, graph: Graph, policy: PrecisionPolicy | str = PrecisionPolicy.AlwaysF32) -> cotan.records.UnsupportedOp | None:
    """The first node that the device cannot run and why, or None."""

class CompiledGraph:
    """
    A graph that is ready to run, with its parameters. Threads may call it at once.
    """

    def set_param(self, name: Value | str, value: numpy.typing.ArrayLike) -> None:
        """Gives a parameter a copy of `value`."""

    def param(self, name: Value | str) -> Tensor:
        """A read-only snapshot of a parameter."""

    def run(self, feeds: Mapping[str, numpy.typing.ArrayLike] | None = None, *, out: Sequence[numpy.typing.ArrayLike] | None = None) -> cotan.records.Results:
        """
        The outputs, in order and by name. With `out` they are written to those arrays, which must be dense and
        overlap nothing, and they have no names.
        """

    @property
    def device(self) -> Device: ...

    def output_names(self) -> list[str]:
        """The outputs' names, in order."""

    def output_types(self) -> list[cotan.records.TensorType]:
        """The outputs' shapes and types, in order."""

    def plan(self) -> cotan.records.Plan:
        """What a run does, step by step."""

    def profile(self, feeds: Mapping[str, numpy.typing.ArrayLike] | None = None) -> cotan.records.Plan:
        """Runs once, and gives the plan with the time of each step."""

    def __repr__(self) -> str: ...

class Session:
    """A device and the options for compiling. Threads may share it."""

    def __init__(self, device: Device | str = 'auto', *, policy: PrecisionPolicy | str = PrecisionPolicy.AlwaysF32, threads: int = 0, compute_units: ComputeUnits | str = ComputeUnits.Auto) -> None:
        """0 threads uses every core that the process may."""

    def with_policy(self, policy: PrecisionPolicy | str) -> Session:
        """A copy with another precision policy."""

    def with_threads(self, threads: int) -> Session:
        """A copy with another number of threads."""

    def with_compute_units(self, units: ComputeUnits | str) -> Session:
        """A copy with other compute units, which only `Ane` heeds."""

    @property
    def device(self) -> Device: ...

    @property
    def policy(self) -> PrecisionPolicy: ...

    @property
    def threads(self) -> int: ...

    @property
    def compute_units(self) -> ComputeUnits: ...

    def compile(self, graph: Graph) -> CompiledGraph:
        """
        Raises if the device is unavailable or cannot run the graph. It never falls back to another device.
        """

    def __reduce__(self) -> tuple: ...

    def __repr__(self) -> str: ...

class Func:
    """
    A model: a graph for each input signature, and values for its parameters.
    It is immutable and safe to share between threads, and compiles once for each signature.
    """

    def __init__(self, name: str, builder: Callable[[Graph], Value | Sequence[Value] | dict[str, Value] | None]) -> None:
        """
        `builder` takes a `Graph` and returns the outputs, or sets them itself.
        It is called for each new signature, later and on the thread that runs the model.
        """

    def with_param(self, name: str, value: numpy.typing.ArrayLike) -> Func:
        """
        The model with a copy of `value`. It shares compiled code with this one.
        """

    def with_params(self, values: Mapping[str, numpy.typing.ArrayLike]) -> Func:
        """`with_param`, for several at once."""

    def with_outputs(self, names: str | Sequence[str]) -> Func:
        """
        Cuts the model at these outputs or labelled values. An ONNX model labels all its tensors.
        """

    def with_prefix(self, prefix: str) -> Func:
        """
        Puts this before each parameter's name, so that two models with the same names can be called in one graph.
        """

    def with_supplied_inputs(self) -> Func:
        """
        For `graph` and `call`: supplies a language model's mask, positions and empty caches, as `run` does.
        """

    @property
    def name(self) -> str: ...

    def inputs(self) -> list[cotan.records.InputSpec]:
        """The inputs that the builder declares."""

    def outputs(self) -> list[str]:
        """The names of its outputs, in order."""

    def params(self) -> list[cotan.records.ParamSpec]:
        """Its parameters' names and types."""

    def graph(self, feeds: Mapping[str, Any] | None = None, axes: Mapping[str, int] = {}) -> Graph:
        """
        The graph for these feeds, with the parameters bound. Inputs may be left out where `axes` sizes them.
        """

    def run(self, feeds: Mapping[str, Any] | None = None, *, out: Sequence[numpy.typing.ArrayLike] | None = None) -> cotan.records.Results:
        """
        `run_on` the fastest available device. Without `out`, a model that this refuses runs on the CPU.
        """

    def run_on(self, session: Session | Device | str, feeds: Mapping[str, Any] | None = None, *, out: Sequence[numpy.typing.ArrayLike] | None = None) -> cotan.records.Results:
        """
        The outputs, in order and by name. With `out` they are written to those arrays, which must be dense and
        overlap nothing, and they have no names.
        """

    def run_sharded(self, workers: Sequence[Session | Device | str], feeds: Mapping[str, Any], *, shares: Sequence[float] = (), inputs: str | Sequence[str] = ()) -> cotan.records.Results:
        """
        Divides the rows among the workers, by `shares` or by speed, runs them at once and joins the outputs.
        It divides `inputs`, or else all whose first axis is the first dynamic one.
        """

    def call(self, graph: Graph, arguments: Mapping[str, Value] = {}) -> list[Value]:
        """
        Builds the model inside `graph`, sharing parameters by name. An input with no argument becomes the graph's.
        """

    def __repr__(self) -> str: ...

    def __copy__(self) -> Func: ...

    def __deepcopy__(self, arg: object, /) -> Func: ...

    def grad(self, wrt: Value | str | Sequence[Value | str], *, output: str = '') -> Func:
        """
        The gradients of `output`, or of the first, for these inputs and parameters.
        The input `d_output` is the cotangent, which is all ones when not fed.
        """

    def value_and_grad(self, wrt: Value | str | Sequence[Value | str], *, output: str = '') -> Func:
        """The outputs, then the gradients that `grad` gives."""

    def hvp(self, wrt: Value | str | Sequence[Value | str], *, output: str = '') -> Func:
        """
        The outputs of `value_and_grad`, then the Hessian times the inputs `tangent.NAME`.
        """

    def jacobian(self, wrt: Value | str | Sequence[Value | str], *, output: str = '') -> Func:
        """The outputs, then a Jacobian for each of `wrt`."""

    def jvp(self, wrt: Value | str | Sequence[Value | str]) -> Func:
        """The outputs, then their tangents for the inputs `tangent.NAME`."""

    def vmap(self, inputs: Value | str | Sequence[Value | str]) -> Func:
        """Gives these inputs and every output a new first axis."""

def clear_cache() -> None:
    """Forgets what every `Func` has compiled. Running calls finish."""

def set_cache_limit(bytes: int) -> None:
    """Bounds that cache, 1 GiB by default."""

def cache_bytes() -> int:
    """The size of that cache."""

class Bottleneck(enum.Enum):
    """The largest part of a step's bound."""

    Launch = 0

    Arithmetic = 1

    Memory = 2

def measure_peaks(session: Session | Device | str, plan: cotan.records.Plan) -> cotan.records.Peaks:
    """
    Times matmuls, copies and sums on the session's device, in the types and up to the sizes that the plan has.
    """

def find_bounds(profile: cotan.records.Plan, peaks: cotan.records.Peaks) -> cotan.records.Bounds:
    """
    How long each step had to take, and the steps that lose most time against that.
    """

def nonzero(x: Value) -> Value:
    """
    The coordinates of the elements that are not zero, in row-major order: int64 [count, rank].
    """

def static_graph(model: Func, feeds: Mapping[str, numpy.typing.ArrayLike] | None = None) -> Graph | None:
    """
    As `Func.graph`, but None if the graph would hold only for data like these. It runs no stage.
    """

def profile(model: Func, session: Session | Device | str, feeds: Mapping[str, numpy.typing.ArrayLike] | None = None) -> cotan.records.Plan:
    """Runs once, and gives the steps of all stages, with their times."""

class PortKind(enum.Enum):
    """What a `Port` is."""

    Tensor = 0

    Sequence = 1

    Maps = 2

class Port:
    """
    An input, output or labelled value that is more than the tensors that carry it.
    """

    def __init__(self, name: str, kind: PortKind | str = PortKind.Tensor, *, is_optional: bool = False, has_strings: bool = False, keys: Sequence[int] | Sequence[str] = ()) -> None: ...

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> PortKind: ...

    @property
    def is_optional(self) -> bool: ...

    @property
    def has_strings(self) -> bool: ...

    @property
    def keys(self) -> list[int] | list[str]:
        """Of maps, column by column."""

class Boundary:
    """What a model takes and gives that is no plain tensor."""

    def __init__(self, ports: Sequence[Port] = (), *, is_tabular: bool = False) -> None: ...

    @property
    def ports(self) -> list[Port]: ...

    @property
    def is_tabular(self) -> bool:
        """Whether the CPU may run its rows in blocks of a few sizes."""

def boundary_of(model: Func) -> Boundary:
    """Its strings, sequences, optionals and maps, which `run` converts."""

def with_boundary(model: Func, boundary: Boundary) -> Func:
    """
    The model with another boundary. With an empty one, `run` takes and gives the bare tensors.
    """

def from_strings(strings: numpy.typing.ArrayLike) -> Tensor:
    """
    The tensor that carries strings: u8 with one more axis, of UTF-8 and then zeros.
    """

def to_strings(bytes: numpy.typing.ArrayLike) -> numpy.typing.NDArray[numpy.object_]:
    """The strings that such a tensor carries."""

def from_sequence(name: str, tensors: Sequence[numpy.typing.ArrayLike]) -> dict[str, Tensor]:
    """The feeds that carry a sequence: `NAME.0`, `NAME.1` and so on."""

def to_sequence(results: cotan.records.Results, name: str) -> list[Tensor] | None:
    """
    A sequence from the tensors that carry it, as a `CompiledGraph` gives them.
    """

def load_feeds(model: Func, path: str | os.PathLike[str], input: str = '') -> dict[str, Tensor]:
    """
    As `load_tensors`, or with `input` as `load_npy`, but it reads NumPy's strings for the inputs that take them.
    """

def save_results(model: Func, results: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Writes outputs by name, as `cotan run --output` does."""

class FitStatus(enum.Enum):
    """Why a fit ended. The first three are convergence."""

    SmallGradient = 0

    SmallStep = 1

    SmallDecrease = 2

    OutOfSteps = 3

    Stalled = 4

    NotFinite = 5

    Stopped = 6

def lbfgs(func: Func, feeds: Mapping[str, Any] | None = None, *, wrt: Value | str | Sequence[Value | str] = (), output: str = '', session: Session | Device | str = 'auto', max_steps: int = 1000, gradient_tolerance: float = 0.0, step_tolerance: float | None = None, loss_tolerance: float | None = None, on_step: Callable[[cotan.records.FitProgress], object] | None = None, should_stop: Callable[[], object] | None = None) -> cotan.records.FitResult:
    """
    Minimises an output of one element, over the trainable parameters or the parameters and inputs in
    `wrt`. The tolerances for a step and its decrease are relative, and follow the model's float type.
    """

def levenberg_marquardt(func: Func, feeds: Mapping[str, Any] | None = None, *, wrt: Value | str | Sequence[Value | str] = (), output: str = '', session: Session | Device | str = 'auto', max_steps: int = 1000, gradient_tolerance: float = 0.0, step_tolerance: float | None = None, loss_tolerance: float | None = None, on_step: Callable[[cotan.records.FitProgress], object] | None = None, should_stop: Callable[[], object] | None = None) -> cotan.records.FitResult:
    """
    Minimises half the sum of the squares of an output, the residuals. Its arguments are those of `lbfgs`.
    """

def load_onnx(source: str | os.PathLike[str] | bytes | bytearray | memoryview, *, trainable: str | Sequence[str] = (), map_files: bool = False, outputs: str | Sequence[str] = ()) -> Func:
    """
    Opens a path, or the bytes of a model. Dynamic axes stay dynamic, and float weights become parameters.
    `trainable` names stored tensors that must become parameters. Mapped files must not change while it lives.
    `outputs` cuts it at these tensors, after which it may have ops that cotan lacks.
    """

@overload
def save_onnx(model: Func, path: str | os.PathLike[str]) -> None: ...

@overload
def save_onnx(model: Graph, path: str | os.PathLike[str]) -> None:
    """Writes the model with its parameters' values, whole or not at all."""

@overload
def to_onnx(model: Func) -> bytes: ...

@overload
def to_onnx(model: Graph) -> bytes:
    """The bytes that `save_onnx` would write."""

class Quantization(enum.Enum):
    """
    What `quantize_onnx` stores weights as: bytes by channel, or `MatMulNBits`.
    """

    Int8 = 0

    Q8_0 = 1

    Q4_0 = 2

def quantize_onnx(model: str | os.PathLike[str], output: str | os.PathLike[str], quantization: Quantization | str, *, data: Mapping[str, numpy.typing.ArrayLike] | str | os.PathLike[str] = {}, inputs: Mapping[str, numpy.typing.ArrayLike] = {}, session: Session | Device | str = ...) -> cotan.records.QuantizationReport:
    """
    Writes the ONNX file with its weights in 8 or 4 bits. `data` calibrates int8, which is otherwise dynamic:
    it has a sample in each row, or is a path for `load_calibration_data`.
    The outputs' error is measured on `inputs`, or else on `data`.
    """

def load_calibration_data(path: str | os.PathLike[str], model: Pipeline, *, text: str | Sequence[str] = (), features: str | Sequence[str] = (), target: str | Sequence[str] = (), max_length: int | None = None, encoding: str = '') -> dict[str, Tensor]:
    """
    `data` for `quantize_onnx`, from all that `train` reads. Of raw data it takes up to 128 examples,
    in equal numbers from each class, or 32 for a decoder. Remarks on the data are warnings.
    """

def save_coreml(graph: Graph, path: str | os.PathLike[str], *, policy: PrecisionPolicy | str = PrecisionPolicy.AlwaysF32, inputs: str | Sequence[str] = ()) -> None:
    """
    Writes a Core ML package, whole or not at all. A parameter that the graph updates or differentiates, that has
    no value or that `inputs` names is an input, and the rest are stored. An update is the output `new.NAME`.
    """

def load_tensors(source: str | os.PathLike[str] | bytes | bytearray | memoryview, *, map_files: bool = False) -> cotan.records.TensorFile:
    """
    Reads npz, safetensors or GGUF, from a path or bytes, as read-only tensors. GGUF's quantized tensors become
    the f32 numbers that they stand for, and its metadata becomes text; `load_gguf` keeps both as they are.
    """

def load_npy(source: str | os.PathLike[str] | bytes | bytearray | memoryview, *, map_files: bool = False) -> Tensor:
    """Reads npy, from a path or bytes, as a read-only tensor."""

def save_tensors(tensors: Mapping[str, numpy.typing.ArrayLike], path: str | os.PathLike[str], *, metadata: Mapping[str, str] = {}) -> None:
    """
    Writes .npz, .safetensors or .gguf, as the path says, whole or not at all. npz holds no metadata or bf16.
    """

def save_npy(tensor: numpy.typing.ArrayLike, path: str | os.PathLike[str]) -> None:
    """Writes npy, whole or not at all."""

def to_safetensors(tensors: Mapping[str, numpy.typing.ArrayLike], *, metadata: Mapping[str, str] = {}) -> bytes:
    """The bytes of a safetensors file."""

def to_npz(tensors: Mapping[str, numpy.typing.ArrayLike]) -> bytes:
    """The bytes of an npz file."""

def to_npy(tensor: numpy.typing.ArrayLike) -> bytes:
    """The bytes of an npy file."""

class FileKind(enum.Enum):
    """What a file holds. A save replaces only its own kind."""

    Model = 0

    Checkpoint = 1

    Tensors = 2

    Weights = 3

    Results = 4

    GgufModel = 5

def check_output(path: str | os.PathLike[str], kind: FileKind, *, names: str | Sequence[str] = (), least_bytes: int = 0) -> None:
    """
    Raises if such a file could not be saved at `path`, or might not replace what is there.
    Weights and results replace unmarked tensors only if `names` has all of theirs.
    """

def save_tensors_as(kind: FileKind, tensors: Mapping[str, numpy.typing.ArrayLike], path: str | os.PathLike[str], *, metadata: Mapping[str, str] = {}) -> None:
    """
    `save_tensors`, with the mark of `FileKind.Weights` or `FileKind.Results`.
    """

def external_data_of(model: str | os.PathLike[str]) -> list[pathlib.Path]:
    """The files that hold a model's external data."""

def load_gguf(source: str | os.PathLike[str] | bytes | bytearray | memoryview, *, map_files: bool = False) -> cotan.records.GgufFile:
    """
    Reads a path, with any other parts of a split file, or bytes. Quantized tensors stay as they are stored.
    """

def save_gguf(tensors: Mapping[str, cotan.records.GgufTensor | numpy.typing.ArrayLike], path: str | os.PathLike[str], *, metadata: Mapping[str, object] = {}) -> None:
    """
    Writes it whole or not at all, in parts if the name ends as -00001-of-00003.gguf does. In the metadata, NumPy's
    numbers and loaded ones keep their types. Python's own become f32, and u32 or in a list i32 where they fit.
    """

def to_gguf(tensors: Mapping[str, cotan.records.GgufTensor | numpy.typing.ArrayLike], *, metadata: Mapping[str, object] = {}) -> bytes:
    """The bytes of a GGUF file."""

def gguf_parts(path: str | os.PathLike[str]) -> list[pathlib.Path]:
    """
    The paths that a name stands for: those of all the parts, or just itself.
    """

def quantize_gguf(tensors: Mapping[str, cotan.records.GgufTensor | numpy.typing.ArrayLike], format: BlockFormat | str, *, metadata: Mapping[str, object] = {}) -> cotan.records.GgufFile:
    """
    Stores the matrices in `format`, or in one with shorter blocks where their rows need that, if it makes them
    smaller. In a model, the small tables that llama.cpp needs as floats stay, and "q4_k_m" is its mix of formats.
    """

class Tokenizer:
    """
    Text to tokens and back. It is immutable and safe to share between threads.
    """

    def encode(self, text: str, *, add_special_tokens: bool = True, parse_special_tokens: bool = False) -> list[int]:
        """
        The tokens of the whole text. The likes of "[SEP]" in it stay text, unless `parse_special_tokens`.
        """

    def encode_pair(self, first: str, second: str, *, add_special_tokens: bool = True, parse_special_tokens: bool = False) -> cotan.records.EncodedPair:
        """Two texts as one input, for a model that compares them."""

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """
        Bytes that are no whole character become U+FFFD. Tokens past the vocabulary have no text.
        """

    @property
    def size(self) -> int:
        """One more than the largest token."""

    def spelling(self, token: int) -> str:
        """As the vocabulary spells it."""

    def find(self, spelling: str) -> int | None:
        """The token that the vocabulary spells so, if any."""

    def special(self, role: str) -> int | None:
        """
        The token that has this role, if any: "bos", "eos", "pad", "unk", "sep", "cls" or "mask".
        """

    @property
    def chat_template(self) -> str | None:
        """The Jinja source, or None for a model that was not taught to converse."""

    def with_chat_template(self, source: str) -> Tokenizer:
        """The same tokenizer with another template."""

    def render_chat(self, messages: Sequence[cotan.records.Message | Mapping[str, str]], *, add_generation_prompt: bool = True, variables: Mapping[str, object] | None = None) -> str:
        """
        The conversation as the model reads it. `variables` are for the template.
        """

    def encode_chat(self, messages: Sequence[cotan.records.Message | Mapping[str, str]], *, add_generation_prompt: bool = True, variables: Mapping[str, object] | None = None) -> list[int]:
        """
        The tokens of `render_chat`. Only the template's own text gives special tokens.
        """

class TextStream:
    """
    Decodes tokens as they come, in whole characters. Joined, they are what `decode` gives.
    """

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool = True, context: Sequence[int] = []) -> None:
        """
        The text continues that of `context`, which decides such things as a space in front.
        """

    def push(self, token: int) -> str:
        """What this token settles, which may be nothing."""

    def finish(self) -> str:
        """What was still held back."""

def load_tokenizer(path: str | os.PathLike[str]) -> Tokenizer:
    """
    From a model's folder, a tokenizer.json, a GGUF file, an ONNX file beside a tokenizer, or hf:OWNER/NAME.
    """

class PictureFilter(enum.Enum):
    """How a picture is resized, as in Pillow."""

    Nearest = 0

    Bilinear = 1

    Bicubic = 2

    Lanczos = 3

class PictureSettings:
    """
    What a model does to a picture: resize, cut out the middle, and normalise.
    """

    def __init__(self, height: int = 224, width: int = 224, *, shortest_edge: int | None = None, stretched: Sequence[int] | None = None, filter: PictureFilter | str = PictureFilter.Bilinear, scale: float = 0.00392156862745098, mean: Sequence[float] = [0.0, 0.0, 0.0], deviation: Sequence[float] = [1.0, 1.0, 1.0]) -> None:
        """
        A picture is stretched to `height` and `width`, or they are cut out of it once it has been resized to
        `shortest_edge` or to `stretched`. A channel then becomes `(level * scale - mean) / deviation`.
        """

    @staticmethod
    def parse(json: str) -> PictureSettings:
        """
        Reads the text of a preprocessor_config.json, as Transformers does. A setting that cotan lacks raises.
        """

    def json(self) -> str:
        """What `parse` reads, and Transformers too."""

    @property
    def height(self) -> int: ...

    @property
    def width(self) -> int: ...

    @property
    def shortest_edge(self) -> int | None: ...

    @property
    def stretched(self) -> list[int] | None: ...

    @property
    def filter(self) -> PictureFilter: ...

    @property
    def scale(self) -> float: ...

    @property
    def mean(self) -> list[float]: ...

    @property
    def deviation(self) -> list[float]: ...

    def __eq__(self, arg: object, /) -> bool: ...

def load_picture(path: str | os.PathLike[str]) -> Tensor:
    """
    A JPEG or PNG file as u8 [height, width, 3], in RGB, turned as its EXIF data says, and lying on white.
    """

def prepare_picture(picture: numpy.typing.ArrayLike, settings: PictureSettings, seed: int | None = None) -> Tensor:
    """
    A model's input, f32 [3, height, width]. With a seed it takes a random crop instead, and may flip that.
    """

class TableFormat(enum.Enum):
    """What a `Table` was read from."""

    Delimited = 0

    JsonLines = 1

    Text = 2

class Table:
    """Rows of named cells, of which only the places are in memory."""

    @property
    def path(self) -> pathlib.Path:
        """Its file."""

    @property
    def format(self) -> TableFormat:
        """What that holds."""

    @property
    def remarks(self) -> list[str]:
        """The lines that were passed over, such as a title or a row of totals."""

    @property
    def columns(self) -> list[str]:
        """Their names. One that has values but no name is called ""."""

    @property
    def size(self) -> int:
        """The number of rows."""

    @property
    def fingerprint(self) -> str:
        """A hash of the contents."""

    def __len__(self) -> int: ...

    def find(self, column: str) -> int | None:
        """
        Its index, if any. Letter case and spaces count only where they tell two columns apart.
        """

    def column(self, name: str) -> int:
        """The same, or an error that lists the columns."""

    def row(self, index: int) -> list[str]:
        """
        A cell for each column. Of JSON, a string is its text, null is empty, and anything else is its JSON.
        """

    def place(self, index: int) -> str:
        """Such as "reviews.csv, line 12"."""

    @staticmethod
    def is_number(cell: str) -> bool:
        """Whether a cell is a number under some decimal mark."""

    def number(self, cell: str, index: int, column: int) -> float:
        """A cell of that row as a number, by this file's decimal mark."""

    def messages(self, cell: str, index: int) -> list[cotan.records.Message]:
        """A cell of that row as a conversation."""

def load_table(path: str | os.PathLike[str], *, encoding: str = '', expected: str | Sequence[str] = []) -> Table:
    """
    Reads CSV, TSV, JSON Lines or a text. The `expected` columns tell the header from a title above it.
    """

def is_table_file(path: str | os.PathLike[str]) -> bool:
    """Whether its extension is one that `load_table` reads."""

def load_model(path: str | os.PathLike[str], *, adapter: str | os.PathLike[str] | None = None, trainable: str | Sequence[str] = (), map_files: bool = False, ignored_settings: str | Sequence[str] = (), outputs: str | Sequence[str] = ()) -> Func:
    """
    Opens an ONNX file, a GGUF file, a folder of Hugging Face or of ONNX Runtime GenAI, or "hf:OWNER/NAME".
    A family or a setting that cotan lacks is refused by name, unless it is among `ignored_settings`.
    `adapter` has LoRA's updates for it: a folder in PEFT's layout, or a GGUF file.
    `outputs` cuts it at these tensors, as in `load_onnx`.
    """

def model_family(folder: str | os.PathLike[str]) -> str:
    """
    The family of a Hugging Face folder, such as "llama", from its config.json alone.
    It raises as `load_model` would for a family, a quantization or a setting's value.
    """

def is_training(graph: Graph) -> bool:
    """Whether a builder is being run for a `Trainer`'s step."""

def random_key(graph: Graph, name: str) -> Value:
    """
    A key for the random ops that depends on the trainer's seed, the batch's number and `name`.
    """

def noise_key(graph: Graph, name: str) -> Value:
    """
    A key for noise that is drawn in evaluation too. It follows the optional input `random/seed`, and is
    fresh in a run that is given none.
    """

def dropout_layer(x: Value, rate: float, name: str) -> Value:
    """Dropout in training, and `x` in evaluation."""

@overload
def batch_norm_layer(x: Value, name: str, *, eps: float = 1e-05, momentum: float = 0.1, frozen: bool = False) -> Value:
    """
    Batch norm with new parameters under `name`, whose running statistics follow the batches in training.
    """

@overload
def batch_norm_layer(x: Value, gamma: Value, beta: Value, mean: Value, variance: Value, *, eps: float = 1e-05, momentum: float = 0.1, frozen: bool = False) -> Value:
    """The same with parameters of your own."""

class Pooling(enum.Enum):
    """How a new head makes one row of features for each sample."""

    Mean = 1

    First = 2

class LossKind(enum.Enum):
    """What a loss trains a model to predict."""

    Other = 0

    Classes = 1

    Binary = 2

    Regression = 3

def with_new_head(model: Func, classes: int, *, pooling: Pooling | str | None = None, seed: int = 0, loss: LossKind | str | None = None, mask: str | None = None, padding_mask: str | None = None, channel_axis: int | None = None) -> Func:
    """
    Replaces the linear layer that gives the model's scores, or appends one. The other outputs are dropped.
    `loss` settles its activation, which otherwise a `Trainer` does.
    `mask`, `padding_mask` and `channel_axis` are for where the graph and the inputs' names do not tell.
    """

class Loss:
    """What a `Trainer` minimises. `name` stands for it in checkpoints."""

    @overload
    def __init__(self, name: str, function: Callable[[Graph, list[Value]], Value]) -> None:
        """
        The mean of `function(graph, outputs)`, which declares its targets as inputs of the graph.
        """

    @overload
    def __init__(self, name: str, *, terms: Callable[[Graph, list[Value]], cotan.records.LossTerms]) -> None:
        """
        A loss that gives its own sum and count, so that it can leave labels out and report an accuracy.
        """

    @property
    def name(self) -> str: ...

    def __repr__(self) -> str: ...

class Scores(enum.Enum):
    """What a classifier's output holds."""

    Logits = 0

    Probabilities = 1

    LogProbabilities = 2

def cross_entropy_loss(target: str, *, ignore_index: int = -100, label_smoothing: float = 0.0, scores: Scores | str | None = None, class_axis: int | None = None, shift: bool | None = None) -> Loss:
    """
    The batch's entry `target` holds class numbers, or probabilities in the output's shape.
    `scores`, `class_axis` and `shift` are for where the graph and the data do not tell.
    """

def next_token_loss(target: str, *, ignore_index: int = -100, label_smoothing: float = 0.0, scores: Scores | str | None = None, class_axis: int | None = None, shift: bool | None = None) -> Loss:
    """
    Position i of the output predicts position i + 1 of the batch's entry `target`, or of its `labels`.
    """

def mse_loss(target: str) -> Loss:
    """Mean squared error against the batch's entry `target`."""

def bce_loss(target: str, *, scores: Scores | str | None = None) -> Loss:
    """Binary cross-entropy against the batch's entry `target`."""

def contrastive_loss(*, group: int = 2, scale: float = 20.0) -> Loss:
    """
    Draws each anchor's embedding towards its match's, and away from all the batch's other candidates.
    The output's rows come in groups: an anchor, its match, and then any texts that do not match it.
    """

class ParamStep:
    """One parameter in one step, as an optimizer's rule sees it."""

    @property
    def name(self) -> str: ...

    @property
    def param(self) -> Value: ...

    @property
    def gradient(self) -> Value:
        """Averaged and clipped."""

    @property
    def lr(self) -> Value:
        """A scalar, with the schedule applied."""

    @property
    def count(self) -> Value:
        """A scalar: 1 in the first update."""

    def state(self, slot: str) -> Value:
        """What the rule last kept under `slot`: at first, zeros."""

    def keep(self, slot: str, value: Value) -> Value:
        """Keeps `value` for the next step, and gives it back."""

    def weight_decay(self, usual: float) -> float:
        """
        What `Optimizer.with_weight_decay` has set for this parameter, or else `usual`.
        """

    def __repr__(self) -> str: ...

class Optimizer:
    """A rule for updating parameters, written in ops."""

    def __init__(self, name: str, lr: float, rule: Callable[[ParamStep], Value]) -> None:
        """
        `rule(step)` gives a parameter's next value. `name` stands for it and its settings in checkpoints.
        """

    def with_lr(self, pattern: str, rate: float) -> Optimizer:
        """
        Gives the parameters that match a rate of their own, which follows the schedule. The last match holds.
        """

    def with_weight_decay(self, pattern: str, decay: float) -> Optimizer:
        """Gives the parameters that match a weight decay of their own."""

    @property
    def name(self) -> str: ...

    @property
    def lr(self) -> float: ...

    def __repr__(self) -> str: ...

def SGD(lr: float = 0.01, *, momentum: float = 0.0, nesterov: bool = False, weight_decay: float = 0.0) -> Optimizer:
    """Stochastic gradient descent. Weight decay is added to the gradient."""

def Adam(lr: float = 0.0001, *, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-08, weight_decay: float = 0.0) -> Optimizer:
    """Adam. Weight decay is added to the gradient."""

def AdamW(lr: float = 0.0001, *, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-08, weight_decay: float = 0.01) -> Optimizer:
    """Adam with decoupled weight decay."""

def Lion(lr: float = 1e-05, *, beta1: float = 0.9, beta2: float = 0.99, weight_decay: float = 0.0) -> Optimizer:
    """Steps by the sign of the momentum."""

def Muon(lr: float = 0.0001, *, momentum: float = 0.95, weight_decay: float = 0.01, adamw_for: str | Sequence[str] = ()) -> Optimizer:
    """
    Orthogonalised momentum for matrices, and AdamW for the rest and for `adamw_for`.
    """

class Decay(enum.Enum):
    """How the learning rate falls."""

    Cosine = 1

    Linear = 2

    Step = 3

class Schedule:
    """A factor on the learning rate: a linear warm-up, and then a decay."""

    def __init__(self, *, warmup_steps: int = 0, decay: Decay | str | None = None, decay_steps: int = 0, decay_to: float = 0.0) -> None:
        """
        In `Trainer.fit`, 0 `decay_steps` is the rest of the run. With `Step`, both describe one stair.
        """

    def factor(self, step: int) -> float:
        """The factor at a step. The first step is 0."""

    def __repr__(self) -> str: ...

class BatchSource:
    """
    Batches that are made while a `Trainer` runs. Iterating gives those of a first epoch.
    """

    def __init__(self, start: Callable[[cotan.records.EpochStart], Iterable[Mapping[str, numpy.typing.ArrayLike]]], *, count: int | None = None, identity: Mapping[str, str] = {}) -> None:
        """
        `start(EpochStart)` gives an epoch's batches, less those to `skip`. `count` is how many an epoch has.
        `identity` has whatever decides the batches, by name: a checkpoint with other entries is refused.
        """

    @property
    def count(self) -> int | None: ...

    @property
    def identity(self) -> dict[str, str]: ...

    def start(self, epoch: int = 1, *, seed: int = 0, shuffle: bool = True, skip: int = 0) -> Iterator[dict[str, Tensor]]:
        """The batches of one epoch."""

    def __iter__(self) -> Iterator[dict[str, Tensor]]: ...

    def __repr__(self) -> str: ...

class StepResult:
    """What a step found. Only asking waits for the step."""

    def loss(self) -> float:
        """The mean over the batches of this update so far."""

    def skipped(self) -> bool:
        """Whether no weight changed, since something was not finite."""

    def __repr__(self) -> str: ...

class Trainer:
    """
    Forward pass, backward pass and optimizer, compiled as one program. Calls from several threads take turns.
    """

    def __init__(self, model: Func, loss: Loss, optimizer: Optimizer, *, device: Device | str = 'auto', policy: PrecisionPolicy | str = PrecisionPolicy.AlwaysF32, threads: int = 0, seed: int = 0, schedule: Schedule | None = None, clip_norm: float = 0.0, accumulate: int = 1, train_only: str | Sequence[str] = (), freeze: str | Sequence[str] = (), unfreeze: str | Sequence[str] = (), lora_rank: int = 0, lora_alpha: float | None = None, update_statistics: bool = False, recompute: bool = False, memory_limit: int = 0, devices: Sequence[Device | str] = (), shares: Sequence[float] = (), across_ranks: bool = True, local_statistics: bool = False) -> None:
        """
        `train_only`, `freeze` and `unfreeze` are patterns for parameters' names, with `*` and `?`.
        `accumulate` is the number of batches for each update. A `clip_norm` or `lora_rank` of 0 is off.
        A step recomputes activations if it would not fit in `memory_limit` bytes, or in what the device has free.
        Each batch is divided among `devices`, and under `mpirun` among the ranks, by `shares` or by speed.
        """

    def step(self, batch: Mapping[str, numpy.typing.ArrayLike]) -> StepResult:
        """One step. `batch` has the model's inputs and the loss's targets."""

    def prepare(self, batch: Mapping[str, numpy.typing.ArrayLike]) -> cotan.records.Plan:
        """Compiles for batches like this one, and takes no step."""

    def profile(self, batch: Mapping[str, numpy.typing.ArrayLike]) -> cotan.records.Plan:
        """Takes a step, and gives the plan with the time of each part."""

    def step_graph(self, batch: Mapping[str, numpy.typing.ArrayLike]) -> Graph:
        """The graph of one worker's update, bound to the present values."""

    def fit(self, data: Mapping[str, numpy.typing.ArrayLike] | BatchSource | Iterable[Mapping[str, numpy.typing.ArrayLike]] | Callable[[int], Iterable[Mapping[str, numpy.typing.ArrayLike]]], *, epochs: int = 1, batch: int | None = None, shuffle: bool = True, checkpoint: str | os.PathLike[str] | None = None, checkpoint_seconds: float = 180.0, stop: threading.Event | None = None, on_step: Callable[[cotan.records.Progress], object] | None = None, on_epoch: Callable[[cotan.records.Progress], object] | None = None, rate_epoch: Callable[[cotan.records.Progress], float | None] | None = None) -> bool:
        """
        Steps through `data`: arrays with a row for each sample, 32 at a time unless `batch` says otherwise, or batches
        in their own order, from a list, a `DataLoader`, a function of the epoch or a `BatchSource`. False if `stop` was set.
        It resumes from the folder `checkpoint`, and saves there after each epoch, by the clock, and when it is
        stopped or interrupted. A checkpoint that cannot be saved, or that has every epoch done, is a RuntimeWarning.
        The run ends with the weights of the epoch for which `rate_epoch` gave the lowest number.
        """

    def evaluate(self, data: Mapping[str, numpy.typing.ArrayLike] | BatchSource | Iterable[Mapping[str, numpy.typing.ArrayLike]] | Callable[[int], Iterable[Mapping[str, numpy.typing.ArrayLike]]], *, batch: int | None = None) -> cotan.records.Metrics:
        """
        The mean over all rows of `data`, which is as for `fit`, in evaluation mode.
        """

    def set_lr(self, lr: float) -> None:
        """Replaces the optimizer's learning rate. Nothing is compiled again."""

    def model(self) -> Func:
        """A snapshot: the model with `weights()`."""

    def weights(self) -> dict[str, Tensor]:
        """
        The model's parameters that training changes, with LoRA's updates merged in where they can be.
        """

    def trained(self) -> list[cotan.records.TrainedParam]:
        """What the optimizer updates. Empty until a batch has been seen."""

    def left_out(self) -> list[cotan.records.LeftOut]:
        """
        What the optimizer does not update, and why. Empty until a batch has been seen.
        """

    def workers(self) -> list[cotan.records.Worker]:
        """
        Those of all ranks. Shares that are to be measured are equal until a batch has been seen.
        """

    def ratings(self) -> list[float]:
        """What `rate_epoch` gave for each epoch of the latest run, or NaN."""

    @property
    def recomputes(self) -> bool:
        """
        Whether some step computes activations again, as it was told to or in order to fit.
        """

    @property
    def device(self) -> Device: ...

    @property
    def steps(self) -> int:
        """The updates so far."""

    def __repr__(self) -> str: ...

    @overload
    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """
        Writes all that training has changed, as safetensors, whole or not at all.
        """

    @overload
    def save_checkpoint(self) -> bytes:
        """Gives the same as bytes."""

    def load_checkpoint(self, source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> None:
        """
        Reads a path or bytes. It refuses a checkpoint of another model or other settings.
        """

    def adapter(self) -> LoraAdapter:
        """LoRA's updates alone, with whatever was trained in full beside them."""

def this_rank() -> int:
    """
    This process's number, from 0, among those that `mpirun` or `srun` started.
    """

def rank_count() -> int:
    """How many processes the launcher started, or 1."""

class LanguageModel:
    """
    A decoder with its tokenizer. It is immutable and safe to share between threads.
    All its `Generator`s share one copy of the weights on each device.
    """

    @property
    def func(self) -> Func:
        """What `load_model` gives."""

    @property
    def tokenizer(self) -> Tokenizer:
        """Raises if the model has none."""

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""

    @property
    def vocabulary(self) -> int:
        """How many logits it gives."""

    @property
    def sampling(self) -> cotan.records.Sampling:
        """What the model's generation config asks for."""

    @property
    def end_tokens(self) -> list[int]:
        """Those that end a reply."""

    def with_params(self, values: Mapping[str, numpy.typing.ArrayLike]) -> LanguageModel:
        """
        The model with copies of these values, such as what a `Trainer` has learnt.
        """

    def __repr__(self) -> str: ...

def load_language_model(path: str | os.PathLike[str], *, adapter: str | os.PathLike[str] | None = None, trainable: str | Sequence[str] = (), map_files: bool = False, ignored_settings: str | Sequence[str] = ()) -> LanguageModel:
    """
    Opens what `load_model` opens, if that is a decoder, with its tokenizer and its generation config.
    """

class StopReason(enum.Enum):
    """Why a reply ended."""

    EndToken = 0

    MaxTokens = 1

    ContextFull = 2

    Stopped = 3

class Generator:
    """
    One conversation, and its cache of keys and values.
    Use one for each thread: a call during another raises.
    """

    def __init__(self, model: LanguageModel, device: Session | Device | str = 'auto', *, system: str = '', variables: Mapping[str, object] | None = None, cache_type: DType | numpy.typing.DTypeLike | None = None, cache_tokens: int | None = None) -> None:
        """
        `variables` are for the chat template. The cache starts with room for `cache_tokens`, and doubles.
        """

    def reply(self, message: str, *, max_tokens: int | None = None, temperature: float | None = None, top_k: int | None = None, top_p: float | None = None, min_p: float | None = None, repetition_penalty: float | None = None, seed: int = 0, ignore_end_tokens: bool = False, parse_special_tokens: bool = False, on_text: Callable[[str], object] | None = None, should_stop: Callable[[], object] | None = None, on_profile: Callable[[cotan.records.Plan], object] | None = None) -> cotan.records.Reply:
        """
        Adds the user's turn and the model's answer to the conversation. Sampling that is left out is the model's.
        `on_text` gets the text as it comes. `should_stop` and Ctrl-C end the reply, which is kept.
        """

    def complete(self, text: str, *, max_tokens: int | None = None, temperature: float | None = None, top_k: int | None = None, top_p: float | None = None, min_p: float | None = None, repetition_penalty: float | None = None, seed: int = 0, ignore_end_tokens: bool = False, parse_special_tokens: bool = False, on_text: Callable[[str], object] | None = None, should_stop: Callable[[], object] | None = None, on_profile: Callable[[cotan.records.Plan], object] | None = None) -> cotan.records.Reply:
        """
        Continues a text, with no chat template. The conversation stays as it is.
        """

    def generate(self, prompt: Sequence[int], *, max_tokens: int | None = None, temperature: float | None = None, top_k: int | None = None, top_p: float | None = None, min_p: float | None = None, repetition_penalty: float | None = None, seed: int = 0, ignore_end_tokens: bool = False, parse_special_tokens: bool = False, on_text: Callable[[str], object] | None = None, should_stop: Callable[[], object] | None = None, on_profile: Callable[[cotan.records.Plan], object] | None = None) -> cotan.records.Reply:
        """
        Continues tokens. What they share with the last call's is not computed again.
        """

    def generate_batch(self, prompts: Sequence[Sequence[int]], *, max_tokens: int | None = None, temperature: float | None = None, top_k: int | None = None, top_p: float | None = None, min_p: float | None = None, repetition_penalty: float | None = None, seed: int = 0, ignore_end_tokens: bool = False, parse_special_tokens: bool = False, on_text: Callable[[str], object] | None = None, should_stop: Callable[[], object] | None = None, on_profile: Callable[[cotan.records.Plan], object] | None = None) -> list[cotan.records.Reply]:
        """Continues several lists of tokens together, each as it would be alone."""

    @property
    def messages(self) -> list[cotan.records.Message]:
        """A copy of the conversation."""

    def set_messages(self, messages: Sequence[cotan.records.Message | Mapping[str, str]]) -> None:
        """Replaces the conversation."""

def save_language_model(model: LanguageModel, path: str | os.PathLike[str], *, dtype: DType | numpy.typing.DTypeLike | None = None, quantize: str | None = None) -> list[str]:
    """
    Writes .gguf, .onnx or a folder, with the model's present parameters, tokenizer and generation config.
    `dtype` is that of float matrices, and `quantize`, for GGUF, is such as "q4_k_m". Gives remarks for the user.
    """

def check_saving_language_model(model: LanguageModel, path: str | os.PathLike[str], *, dtype: DType | numpy.typing.DTypeLike | None = None, quantize: str | None = None) -> None:
    """
    Raises what `save_language_model` would for this path and this kind of model, and writes nothing.
    """

def convert_model(model: str | os.PathLike[str], output: str | os.PathLike[str], *, dtype: DType | numpy.typing.DTypeLike | None = None, quantize: str | None = None, ignored_settings: str | Sequence[str] = (), adapter: str | os.PathLike[str] | None = None) -> list[str]:
    """
    As `save_language_model`, for whatever `load_model` opens. Only a decoder can become a GGUF file.
    `adapter` is merged into it.
    """

class Objective(enum.Enum):
    """What a model learns to give."""

    Classes = 0

    Numbers = 1

    Pairs = 2

    NextToken = 3

class NumberColumn:
    """A column, which the model sees as `(x - mean) / deviation`."""

    def __init__(self, name: str, mean: float = 0.0, deviation: float = 1.0) -> None: ...

    @property
    def name(self) -> str: ...

    @property
    def mean(self) -> float: ...

    @property
    def deviation(self) -> float: ...

    def __eq__(self, arg: object, /) -> bool: ...

    def __repr__(self) -> str: ...

class Preprocessing:
    """
    How raw data becomes a model's inputs, and what its outputs mean. It is saved with it.
    """

    def __init__(self, *, tokenizer: Tokenizer | None = None, max_length: int = 0, lowers_case: bool = False, pictures: PictureSettings | None = None, text_columns: str | Sequence[str] = (), number_columns: Sequence[NumberColumn] = (), objective: Objective | str | None = None, targets: Sequence[NumberColumn] = (), labels: Sequence[str] = (), is_multi_label: bool = False) -> None:
        """
        What is left out is settled by the data that the model is first trained on.
        """

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def max_length(self) -> int:
        """In tokens. Longer rows are cut. 0 is no limit."""

    @property
    def lowers_case(self) -> bool:
        """Before the tokenizer."""

    @property
    def pictures(self) -> PictureSettings | None: ...

    @property
    def text_columns(self) -> list[str]: ...

    @property
    def number_columns(self) -> list[NumberColumn]:
        """Those that feed a model without text."""

    @property
    def objective(self) -> Objective | None: ...

    @property
    def targets(self) -> list[NumberColumn]:
        """For classes there is one, and only its name counts."""

    @property
    def labels(self) -> list[str]:
        """By class."""

    @property
    def is_multi_label(self) -> bool:
        """Whether each label is a yes or no of its own."""

class Examples:
    """
    Checked data, which is read again for each batch. It is immutable and safe to share between threads.
    """

    def __len__(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def preprocessing(self) -> Preprocessing:
        """
        The model's, completed from the data: the objective, the columns and the labels.
        """

    @property
    def remarks(self) -> list[str]:
        """For the user, such as how many rows were cut for length."""

    @property
    def table(self) -> Table | None:
        """The table that they were read from, if any."""

    def split(self, share: float, seed: int = 0) -> tuple[Examples, Examples]:
        """
        These, less a share of them, and that share, which is empty if none can be spared.
        Classes keep their proportions and never lose their last example. Equal inputs stay on one side.
        """

    def batches(self, size: int = 16, *, augments: bool = False) -> BatchSource:
        """
        For `Trainer.fit`. Texts are grouped by length into a few shapes, and a decoder's are packed.
        Targets are under "labels". `augments` crops and flips pictures at random.
        """

    def order(self, size: int = 16, epoch: int = 1, *, seed: int = 0, shuffle: bool = True, skip: int = 0) -> list[list[int]]:
        """
        Which examples each of an epoch's batches has: in the order of its rows, unless they are packed.
        """

    def batch(self, examples: int | Sequence[int]) -> dict[str, Tensor]:
        """
        These examples as one batch, with a row for each, or for each text of a pair.
        """

    def place(self, example: int) -> str:
        """An example's file, and its line."""

    def __repr__(self) -> str: ...

def load_examples(path: str | os.PathLike[str], model: Pipeline, *, text: str | Sequence[str] = (), features: str | Sequence[str] = (), target: str | Sequence[str] = (), objective: Objective | str | None = None, max_length: int | None = None, encoding: str = '', has_targets: bool = True, is_for_evaluation: bool = False) -> Examples:
    """
    Reads a table, JSON Lines, a text file, or a folder of pictures with a subfolder for each class.
    `text`, `features` and `target` name columns. What is left out follows from the model and the data.
    For evaluation the model's objective, labels and statistics stand, and another label is an error.
    """

def examples_of_texts(texts: Sequence[str], model: Pipeline) -> Examples:
    """Texts to be answered."""

def examples_of_pictures(files: Sequence[str | os.PathLike[str]], model: Pipeline) -> Examples:
    """Pictures to be answered."""

class Pipeline:
    """
    A model with all that it needs to take raw data and give answers.
    It is immutable, and safe to share between threads.
    """

    def __init__(self, model: Func, preprocessing: Preprocessing | None = None) -> None:
        """For a model of your own."""

    def func(self) -> Func:
        """
        Its first output has the scores, the standardised numbers, or the embedding.
        """

    @property
    def preprocessing(self) -> Preprocessing: ...

    def is_decoder(self) -> bool:
        """Whether it predicts the next token of a text."""

    def language_model(self) -> LanguageModel:
        """For a `Generator`. Raises unless it is a decoder that generates."""

    def loss(self) -> Loss:
        """What its objective trains."""

    def suited_to(self, preprocessing: Preprocessing, *, seed: int = 0) -> Pipeline:
        """
        The model for that objective and those labels. It keeps its head if that suits them, and else gets a new one.
        """

    def new_params(self) -> list[str]:
        """The parameters that `suited_to` made up, until they are trained."""

    def with_params(self, values: Mapping[str, numpy.typing.ArrayLike]) -> Pipeline:
        """As `Func.with_params`."""

    def __repr__(self) -> str: ...

def load_pipeline(path: str | os.PathLike[str], *, adapter: str | os.PathLike[str] | None = None, trainable: str | Sequence[str] = (), map_files: bool = False, ignored_settings: str | Sequence[str] = ()) -> Pipeline:
    """
    Opens what `load_model` opens, with the tokenizer, the pictures' settings and the labels in it or beside it.
    """

def save_pipeline(pipeline: Pipeline, path: str | os.PathLike[str], *, dtype: DType | numpy.typing.DTypeLike | None = None, quantize: str | None = None) -> list[str]:
    """
    Writes .onnx, .gguf, or else a folder in Hugging Face's layout, with the preprocessing. Gives remarks.
    """

def check_saving(pipeline: Pipeline, path: str | os.PathLike[str]) -> None:
    """
    Raises what `save_pipeline` would for this kind of model and this path.
    """

@overload
def predict(model: Pipeline, examples: Examples, *, device: Session | Device | str = 'auto', batch: int = 32) -> list[cotan.records.Prediction]:
    """A label or values for each example, in their order."""

@overload
def predict(model: Pipeline, text: str, *, device: Session | Device | str = 'auto') -> cotan.records.Prediction:
    """The same for one text."""

def evaluate(model: Pipeline, examples: Examples, *, device: Session | Device | str = 'auto', batch: int = 32) -> cotan.records.Evaluation:
    """
    The loss and the accuracy, on examples that were loaded with `is_for_evaluation`.
    """

def save_predictions(model: Pipeline, examples: Examples, predictions: Sequence[cotan.records.Prediction], path: str | os.PathLike[str]) -> None:
    """
    Writes the examples' table, or their files, with the answers: .csv, .tsv or .jsonl. No cell is a formula.
    """

def check_predictions_file(path: str | os.PathLike[str]) -> None:
    """
    Raises if `save_predictions` could not write there. It replaces only earlier predictions.
    """

class LoraAdapter:
    """LoRA's updates: each weight W acts as W + (alpha / rank) B A."""

    def __init__(self, updates: Mapping[str, tuple[numpy.typing.ArrayLike, numpy.typing.ArrayLike]], *, alpha: float, trained: Mapping[str, numpy.typing.ArrayLike] | None = None) -> None: ...

    @property
    def updates(self) -> dict[str, tuple[Tensor, Tensor]]:
        """A [rank, in] and B [out, rank], by the name of the weight."""

    @property
    def alpha(self) -> float: ...

    @property
    def trained(self) -> dict[str, Tensor]:
        """The parameters that were trained in full, such as a new head."""

def save_adapter(adapter: LoraAdapter, model: Pipeline, path: str | os.PathLike[str]) -> None:
    """
    Writes a .gguf file for llama.cpp, or else a folder in PEFT's layout. `model` is the one that it was trained on.
    """

def check_saving_adapter(model: Pipeline, path: str | os.PathLike[str]) -> None:
    """
    Raises what `save_adapter` would for this kind of model and this path, and writes nothing.
    """

class Keep(enum.Enum):
    """Which epoch's weights a run ends with."""

    Best = 0

    Last = 1

class Tuning:
    """A run of `train`, with its trained weights."""

    def model(self) -> Pipeline:
        """The tuned model, for `save_pipeline` and `predict`."""

    def untrained(self) -> Pipeline:
        """The model with the job's head, as it was before training."""

    def adapter(self) -> LoraAdapter:
        """LoRA's updates, for `save_adapter` with `untrained()`."""

    @property
    def report(self) -> cotan.records.TuningReport:
        """What was chosen, and what came of it."""

    def __repr__(self) -> str: ...

def train(model: Pipeline, data: str | os.PathLike[str], *, text: str | Sequence[str] | None = None, features: str | Sequence[str] | None = None, target: str | Sequence[str] | None = None, max_length: int | None = None, encoding: str | None = None, eval: str | os.PathLike[str] | None = None, eval_split: float | None = None, keep: Keep | str | None = None, epochs: int | None = None, batch: int | None = None, optimizer: str | None = None, lr: float | None = None, lr_for: dict[str, float] | None = None, momentum: float | None = None, nesterov: bool | None = None, weight_decay: float | None = None, weight_decay_for: dict[str, float] | None = None, warmup_steps: int | None = None, decay: Decay | str | None = None, clip_norm: float | None = None, shuffle: bool | None = None, dropout: bool | None = None, augment: bool | None = None, loss: str | None = None, label_smoothing: float | None = None, scores: Scores | str | None = None, class_axis: int | None = None, shift: bool | None = None, new_head: int | None = None, pooling: Pooling | str | None = None, mask: str | None = None, padding_mask: str | None = None, channel_axis: int | None = None, device: Device | str | None = None, policy: PrecisionPolicy | str | None = None, threads: int | None = None, seed: int | None = None, accumulate: int | None = None, train_only: str | Sequence[str] | None = None, freeze: str | Sequence[str] | None = None, unfreeze: str | Sequence[str] | None = None, lora_rank: int | None = None, lora_alpha: float | None = None, update_statistics: bool | None = None, recompute: bool | None = None, memory_limit: int | None = None, devices: Sequence[Device | str] | None = None, shares: Sequence[float] | None = None, across_ranks: bool | None = None, local_statistics: bool | None = None, output: str | os.PathLike[str] | None = None, adapter_output: str | os.PathLike[str] | None = None, checkpoint: str | os.PathLike[str] | None = None, checkpoint_seconds: float | None = None, stop: threading.Event | None = None, on_remark: Callable[[str], object] | None = None, on_step: Callable[[cotan.records.StepReport], object] | None = None, on_epoch: Callable[[cotan.records.EpochReport], object] | None = None) -> Tuning:
    """
    Tunes the model on a table, JSON Lines, a text, a folder of pictures or tensors, as `cotan train` does.
    What is left out is the usual for the job. `decay` may be "constant". The outputs are tried before the
    first step, and saved unless `stop` is set. A run that ends worse than it began is a RuntimeWarning.
    """

def holds_tensors(data: str | os.PathLike[str]) -> bool:
    """
    Whether `train` takes this for a file of tensors, and not for raw data.
    """

def load_samples(path: str | os.PathLike[str], model: Func, *, also: str | Sequence[str] = ()) -> dict[str, Tensor]:
    """
    The entries of a file of tensors that the model takes, and those in `also`. A large file is mapped.
    """

def evaluate_tensors(model: Func, data: str | os.PathLike[str], **keywords: object) -> cotan.records.Metrics:
    """
    The loss on a file of tensors. It takes the keywords of `train` for the target, the loss, the batch and the device.
    """
