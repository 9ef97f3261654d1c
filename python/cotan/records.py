"""The library's plain structs, as named tuples."""

from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex, overload

from cotan._core import (
    BlockFormat,
    Bottleneck,
    Decay,
    Device,
    DType,
    FitStatus,
    Func,
    Keep,
    Objective,
    OpKind,
    StepResult,
    StopReason,
    Tensor,
    Value,
    dequantize,
)

__all__ = [
    "AdaNormGradients",
    "AttentionGradients",
    "BatchNormResults",
    "Bounds",
    "ClassReport",
    "Cliff",
    "DeviceStatus",
    "Dim",
    "Eigensystem",
    "EncodedPair",
    "EpochReport",
    "EpochStart",
    "Evaluation",
    "FitProgress",
    "FitResult",
    "GgufFile",
    "GgufFloat",
    "GgufInt",
    "GgufTensor",
    "InputSpec",
    "LeastSquares",
    "LeftOut",
    "LossTerms",
    "Message",
    "Metrics",
    "Node",
    "Param",
    "ParamSpec",
    "PeakBandwidth",
    "PeakProduct",
    "Peaks",
    "Plan",
    "PlanStep",
    "Prediction",
    "Progress",
    "QrFactors",
    "QuantizationReport",
    "QuantizedLayer",
    "QuantizedOutput",
    "Recipe",
    "Reply",
    "Results",
    "Sampling",
    "SignedLogarithm",
    "StepBound",
    "StepReport",
    "SvdFactors",
    "TargetReport",
    "TensorFile",
    "TensorType",
    "TopK",
    "TrainedParam",
    "TuningReport",
    "UnsupportedOp",
    "Worker",
]


class Dim(str):
    """The name of a dynamic axis; a plain string serves too. Axes that share one must agree, and "" is anonymous."""

    __slots__ = ()


class Results(list[Tensor]):
    """A run's outputs, in order. They can also be read by name, as in `results["logits"]`."""

    __slots__ = ("names",)

    def __init__(self, tensors: Iterable[Tensor] = (), names: Iterable[str] = ()) -> None:
        super().__init__(tensors)
        self.names = tuple(names)

    @overload
    def __getitem__(self, key: SupportsIndex | str, /) -> Tensor: ...
    @overload
    def __getitem__(self, key: slice, /) -> list[Tensor]: ...
    def __getitem__(self, key: SupportsIndex | str | slice, /) -> Tensor | list[Tensor]:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self.names:
            raise KeyError(f"there is no output {key!r}; there are {list(self.names)}")
        return super().__getitem__(self.names.index(key))


class TensorType(NamedTuple):
    """A static shape and an element type."""

    shape: tuple[int, ...]
    dtype: DType


class InputSpec(NamedTuple):
    """An input as a model declares it."""

    name: str
    shape: tuple[int | Dim, ...]
    dtype: DType
    is_optional: bool


class Node(NamedTuple):
    """One op in a graph. Its name comes from the user's model, and may be empty or shared."""

    kind: OpKind
    name: str
    operands: list[Value]
    results: list[Value]


class Param(NamedTuple):
    """A parameter of a graph. `tensor` is read-only, or None until one is bound. `note` may say why it is frozen."""

    value: Value
    tensor: Tensor | None
    trainable: bool
    aliases: list[str]
    note: str


class BatchNormResults(NamedTuple):
    """What `batch_norm_training` gives."""

    y: Value
    mean: Value
    variance: Value


class AdaNormGradients(NamedTuple):
    """What `ada_layer_norm_backward` gives."""

    dx: Value
    dscale: Value
    dshift: Value


class SignedLogarithm(NamedTuple):
    """A determinant, as `slogdet` gives it."""

    sign: Value
    logabsdet: Value


class QrFactors(NamedTuple):
    """Orthonormal columns, and an upper triangle with no negative element on its diagonal."""

    Q: Value
    R: Value


class Eigensystem(NamedTuple):
    """Rising eigenvalues, and their vectors in columns."""

    eigenvalues: Value
    eigenvectors: Value


class SvdFactors(NamedTuple):
    """Left vectors in columns, falling singular values, and right vectors in rows."""

    U: Value
    S: Value
    Vh: Value


class LeastSquares(NamedTuple):
    """What `lstsq` gives. `residuals` has the sum of squares that is left for each right side."""

    solution: Value
    residuals: Value
    rank: Value
    singular_values: Value


class AttentionGradients(NamedTuple):
    """What `attention_backward` gives."""

    dq: Value
    dk: Value
    dv: Value
    dbias: Value | None


class PlanStep(NamedTuple):
    """One kernel, and the names of the model's nodes that it computes. Only `profile` sets the times.

    `flops` are those in its products, and `bytes` the fewest that it must read and write.
    """

    kernel: str
    nodes: list[str]
    operands: list[TensorType]
    results: list[TensorType]
    start_seconds: float
    seconds: float
    flops: float = 0.0
    bytes: int = 0


class ParamSpec(NamedTuple):
    """A parameter as a `Func` declares it."""

    name: str
    type: TensorType
    trainable: bool
    aliases: list[str]
    note: str


class Plan(NamedTuple):
    """What a compiled graph does, its working memory for one run, and what it computed once from the parameters."""

    steps: list[PlanStep]
    arena_bytes: int
    hoisted_bytes: int


class PeakProduct(NamedTuple):
    """A device's best rate in a matmul. `I8` stands for all 8-bit integers."""

    dtype: DType
    flops_per_second: float


class PeakBandwidth(NamedTuple):
    """A device's best rate when it reads and writes so many bytes in all. Few stay in a cache."""

    bytes: int
    bytes_per_second: float


class Peaks(NamedTuple):
    """What `measure_peaks` gives. `launch_seconds` is the time of a step with next to nothing to do."""

    launch_seconds: float
    products: list[PeakProduct]
    bandwidths: list[PeakBandwidth]


class StepBound(NamedTuple):
    """A launch, and then the longer of a step's arithmetic and its traffic."""

    seconds: float
    bottleneck: Bottleneck


class Cliff(NamedTuple):
    """The indices of steps with one kernel and the same types, which together take longer than their bounds."""

    steps: list[int]
    seconds: float
    bound_seconds: float


class Bounds(NamedTuple):
    """Each step's bound, the cliffs by the time that they lose, and the totals of the steps that were timed."""

    steps: list[StepBound]
    cliffs: list[Cliff]
    seconds: float
    bound_seconds: float


class DeviceStatus(NamedTuple):
    """`detail` is the hardware, or why it is unavailable and what to install. An emulated GPU runs on the CPU."""

    device: Device
    available: bool
    detail: str
    emulated: bool


class UnsupportedOp(NamedTuple):
    """A node that a device cannot run. `node` is an index into `Graph.nodes()`."""

    node: int
    kind: OpKind
    name: str
    reason: str


class TensorFile(NamedTuple):
    """What an npz, safetensors or GGUF file holds."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]


class GgufInt(int):
    """An integer of GGUF's metadata, which remembers the type that it is stored as."""

    dtype: DType


class GgufFloat(float):
    """A float of GGUF's metadata, which remembers the type that it is stored as."""

    dtype: DType


class GgufTensor(NamedTuple):
    """A tensor as a GGUF file stores it. With a `format`, `data` is its bytes."""

    data: Tensor
    format: BlockFormat | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the numbers. The last axis is the row, which a GGUF file lists first."""
        if self.format is None:
            return tuple(self.data.shape)
        *leading, row = self.data.shape
        return (*leading, dequantize(Tensor.zeros([0, row], DType.U8), self.format).shape[-1])

    def numbers(self) -> Tensor:
        """`data`, or the f32 numbers that it stands for."""
        return self.data if self.format is None else dequantize(self.data, self.format)


class GgufFile(NamedTuple):
    """What a GGUF file holds, in its order. A list of numbers in the metadata is a `Tensor`."""

    tensors: dict[str, GgufTensor]
    metadata: dict[str, Any]


class QuantizedLayer(NamedTuple):
    """A node that has a matrix of weights. If `format` is empty it was left as it is, for `reason`."""

    node: str
    op: str
    shape: tuple[int, ...]
    format: str
    reason: str


class QuantizedOutput(NamedTuple):
    """An output against the float model's. The relative error is the norm of the differences over that one's norm."""

    name: str
    relative_error: float
    largest_difference: float
    cosine: float


class QuantizationReport(NamedTuple):
    """What `quantize_onnx` did. `calibrated_rows` is 0 unless the activations' ranges are fixed."""

    layers: list[QuantizedLayer]
    outputs: list[QuantizedOutput]
    calibrated_rows: int
    measured_rows: int
    bytes_before: int
    bytes_after: int


class LossTerms(NamedTuple):
    """A batch's loss as scalars that add up across batches: the loss is sum / count, the accuracy correct / count."""

    sum: Value
    count: Value  # type: ignore[assignment]  # hides the method of tuple
    correct: Value | None = None


class Metrics(NamedTuple):
    """What `Trainer.evaluate` gives. Only some losses have an accuracy."""

    loss: float
    accuracy: float | None


class EpochStart(NamedTuple):
    """Where a pass over a `BatchSource` begins. A resumed run has already taken `skip` of its batches."""

    epoch: int
    seed: int
    shuffle: bool
    skip: int


class Progress(NamedTuple):
    """Where `Trainer.fit` is. Epochs and steps count from 1, and steps run on over all epochs."""

    epoch: int
    step: int
    total_steps: int
    samples: int
    lr: float
    result: StepResult


class FitProgress(NamedTuple):
    """Where `lbfgs` or `levenberg_marquardt` is."""

    values: dict[str, Tensor]
    loss: float
    """For residuals, half the sum of their squares."""
    steps: int
    evaluations: int
    """Runs of the model with its derivatives."""


class FitResult(NamedTuple):
    """Where `lbfgs` or `levenberg_marquardt` ended, and why. `model` has the fitted parameters."""

    model: Func
    values: dict[str, Tensor]
    loss: float
    status: FitStatus
    steps: int
    evaluations: int

    @property
    def converged(self) -> bool:
        return self.status in (FitStatus.SmallGradient, FitStatus.SmallStep, FitStatus.SmallDecrease)


class TopK(NamedTuple):
    values: Value
    indices: Value


class TrainedParam(NamedTuple):
    """A parameter that the optimizer updates."""

    name: str
    type: TensorType
    aliases: list[str]


class LeftOut(NamedTuple):
    """A parameter, or a named number in a model's file, that the optimizer does not update."""

    name: str
    reason: str


class Message(NamedTuple):
    """A turn of a conversation. The role is "system", "user" or "assistant"."""

    role: str
    content: str


class EncodedPair(NamedTuple):
    """Two texts as one input, and the `token_type_ids` of its tokens."""

    tokens: list[int]
    types: list[int]


class Prediction(NamedTuple):
    """The likeliest label with its probability, or else values: numbers in their own units, or an embedding."""

    label: str
    probability: float
    values: list[float]
    """Where several labels may hold at once, the probabilities of all of them."""


class ClassReport(NamedTuple):
    """A class's figures. They are None where it was never predicted, or never occurs."""

    label: str
    examples: int
    precision: float | None
    recall: float | None


class TargetReport(NamedTuple):
    """The errors in a column of numbers, in its own units."""

    name: str
    mean_absolute_error: float
    root_mean_square_error: float


class Evaluation(NamedTuple):
    """A model's figures on some examples."""

    loss: float
    accuracy: float | None
    classes: list[ClassReport]
    targets: list[TargetReport]


class Worker(NamedTuple):
    """One device's part in a run."""

    rank: int
    device: Device
    share: float
    """Of each batch, from 0 to 1."""
    uses_nccl: bool


class Sampling(NamedTuple):
    """How a token is chosen. A temperature of 0 takes the likeliest, and a `top_k` of 0 keeps all."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float


class Reply(NamedTuple):
    """`tokens` are the new ones, with any end token. `reused_tokens` of the prompt's were in the cache already."""

    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    reason: StopReason
    reused_tokens: int
    prompt_seconds: float
    reply_seconds: float


class Recipe(NamedTuple):
    """The settings that `train` was given, or chose. A `decay` of None is a constant rate."""

    epochs: int
    batch: int
    optimizer: str
    lr: float
    lr_for: dict[str, float]
    weight_decay: float
    warmup_steps: int
    decay: Decay | None
    clip_norm: float
    eval_split: float
    keep: Keep


class StepReport(NamedTuple):
    """A step of `train`. Epochs and steps count from 1, and the speed is that of the epoch so far."""

    epoch: int
    step: int
    total_steps: int
    lr: float
    loss: float
    skipped: bool
    samples_per_second: float


class EpochReport(NamedTuple):
    """An epoch of `train`."""

    epoch: int
    loss: float
    samples_per_second: float
    held_out: Metrics | None


class TuningReport(NamedTuple):
    """What `train` chose, and what came of it. A resumed run has only its own steps and epochs."""

    objective: Objective | None
    """None with tensors."""
    examples: int
    held_out: int
    new_params: list[str]
    recipe: Recipe
    before: Metrics | None
    losses: list[float]
    skipped_steps: int
    epochs: list[EpochReport]
    is_finished: bool
    kept_epoch: int
    after: Evaluation | None
    """Of the kept epoch, on the held-out data, or where there is none on some of the training examples."""
    is_worse: bool
