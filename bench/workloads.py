"""What is timed, and the files that every side reads for it. They are made once, in COTAN_CACHE."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import int8
import numpy as np
import serving
from networks import NETWORKS

Arrays = dict[str, np.ndarray]

FOLDER = Path(os.environ.get("COTAN_CACHE", Path.home() / ".cache" / "cotan")) / "bench"
TOKENS = 128


class Convolution(NamedTuple):
    batch: int
    channels_in: int
    channels_out: int
    height: int
    width: int
    side: int
    stride: int
    padding: int
    groups: int


CONVOLUTIONS = {
    "regular": Convolution(1, 4, 6, 6, 6, 3, 1, 1, 1),
    "depthwise-3x3": Convolution(1, 8, 8, 6, 6, 3, 1, 1, 8),
    "depthwise-s2": Convolution(1, 8, 8, 7, 7, 3, 2, 1, 8),
    "grouped-2": Convolution(2, 8, 8, 5, 5, 3, 1, 1, 2),
    "large-regular": Convolution(1, 64, 64, 64, 64, 3, 1, 1, 1),
    "large-depthwise": Convolution(1, 128, 128, 50, 50, 3, 1, 1, 128),
    "large-1x1": Convolution(1, 128, 64, 50, 50, 1, 1, 0, 1),
    "hires-3x3": Convolution(1, 8, 8, 800, 600, 3, 1, 1, 1),
    "hires-dw": Convolution(1, 8, 8, 800, 600, 3, 1, 1, 8),
    "hires-1x1": Convolution(1, 8, 8, 800, 600, 1, 1, 0, 1),
    "hires-1ch": Convolution(1, 1, 8, 800, 600, 1, 1, 0, 1),
}
MODELS = ["resnet18", "resnet50", "mobilenetv2", "minilm"]
LAYERS = [
    "regnet",  # narrow groups, with squeeze-and-excitation
    "seresnext",
    "densenet",  # many small layers, with concatenation and pooling
    "googlenet",
    "squeezenet",
    "shufflenet",  # channel shuffles
    "mobilenetv3",  # depthwise layers between two 1x1 ones
    "efficientnet",
    "convnext",  # large depthwise kernels, with layer norm
    "swin",  # shifted windows
    "yolo",  # splits and upsampling
    "unet",
    "lstm",
]
RUNTIMES = ["onnxruntime", "openvino"]


@dataclass(frozen=True)
class Table:
    title: str
    kind: str  # inference, int8, training, conv or serving
    names: list[str]  # for inference, a model of tools/zoo.py, perhaps with a hyphen and a number of tokens
    peers: list[str]
    batch: int = 1  # of inference
    threads: int | None = None  # by default, all that the run has
    round_share: float = 1  # of the usual time, for a long table


INFERENCE = Table("Inference", "inference", MODELS, [*RUNTIMES, "torch-compile", "torch"])
TRAINING = Table("One AdamW step", "training", list(NETWORKS), ["torch", "torch-compile", "jax"])
CONV = Table("Convolution", "conv", list(CONVOLUTIONS), [*RUNTIMES, "torch"])
TABLES = {
    "inference": INFERENCE,
    "layers": Table("Each kind of layer", "inference", LAYERS, RUNTIMES, round_share=0.5),
    "models": Table("Other transformers", "inference", ["vit", "distilbert-32", "distilbert-512"], RUNTIMES),
    "batch8": Table("Inference at batch 8", "inference", MODELS, RUNTIMES, batch=8),
    "int8": Table("8-bit inference", "int8", ["minilm", "distilbert", "resnet50", "mobilenetv2"], RUNTIMES),
    "serving": Table("Changing shapes", "serving", ["minilm-callers", "gpt2-growing"], RUNTIMES),
    "training": TRAINING,
    "conv": CONV,
    "inference1": replace(INFERENCE, title="Inference on one thread", peers=RUNTIMES, threads=1),
    "training1": replace(TRAINING, title="One AdamW step on one thread", threads=1),
    "conv1": replace(CONV, title="Convolution on one thread", threads=1),
}


def pattern(shape: tuple[int, ...], step: int, period: int, scale: float) -> np.ndarray:
    return ((np.arange(math.prod(shape)) * step % period - period // 2) * scale).astype(np.float32).reshape(shape)


def conv_weights(conv: Convolution) -> np.ndarray:
    return pattern((conv.channels_out, conv.channels_in // conv.groups, conv.side, conv.side), 5, 17, 0.03)


def write_convolution(conv: Convolution, path: Path) -> Arrays:
    import onnx

    x = pattern((conv.batch, conv.channels_in, conv.height, conv.width), 7, 23, 0.05)
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        conv (float{list(x.shape)} x) => (float[?, ?, ?, ?] y) {{
            y = Conv<strides = {[conv.stride] * 2}, pads = {[conv.padding] * 4}, group = {conv.groups}>(x, w)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(conv_weights(conv), "w"))
    onnx.save(model, path)
    return {"x": x}


@dataclass(frozen=True)
class Workload:
    table: str
    name: str

    def __str__(self) -> str:
        return f"{self.table}/{self.name}"

    @property
    def kind(self) -> str:
        return TABLES[self.table].kind

    @property
    def folder(self) -> Path:
        batch = TABLES[self.table].batch
        return FOLDER / self.kind / (self.name if batch == 1 else f"{self.name}-batch{batch}")

    @property
    def model(self) -> Path:
        return (self.folder / "model.onnx").resolve()

    @property
    def inputs(self) -> Path:
        return self.folder / "inputs.npz"

    @property
    def float_result(self) -> Path:
        return self.folder / "float_result.npy"

    def link_model(self) -> None:
        import zoo

        name, link = self.name.partition("-")[0], self.folder / "model.onnx"
        link.unlink(missing_ok=True)
        link.symlink_to(zoo.file_with_past("openai-community/gpt2") if name == "gpt2" else zoo.onnx_file(name))

    def write_files(self) -> None:
        if self.inputs.exists() and (self.kind == "training" or self.model.exists()):
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.kind == "conv":
            arrays = write_convolution(CONVOLUTIONS[self.name], self.model)
        elif self.kind == "training":
            import torch_side

            arrays = torch_side.training_data(self.name)
        elif self.kind == "serving":
            self.link_model()
            arrays = serving.data_of(self.name)
        elif self.kind == "int8":
            import zoo

            int8.write_model(self.name, self.model)
            arrays = zoo.inputs(self.name.partition("-")[0], length=TOKENS)
            np.save(self.float_result, int8.float_result(self.name, arrays))
        else:
            import zoo

            self.link_model()
            name, _, tokens = self.name.partition("-")
            arrays = zoo.inputs(name, TABLES[self.table].batch, int(tokens or TOKENS))
        staged = self.inputs.with_name("partial.npz")
        np.savez(staged, allow_pickle=False, **arrays)
        staged.rename(self.inputs)
