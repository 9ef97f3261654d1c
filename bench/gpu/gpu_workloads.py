"""The GPU workloads: a model of each kind of layer, with its batch. Those that take longest to compile come first."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import gpu_models as models
import timm
import torch
from torch import Tensor, nn

DEVICE = "cuda"
COMPARED_STEPS = 5
LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.01
VECTOR_SPREAD = 0.02  # as in a trained model no two vectors are equal, which an exporter would merge

Draw = Callable[[], Tensor]


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    inputs: dict[str, Draw]
    labels: Draw | None = None  # it trains if it has these: with cross-entropy, or for floats the squared error
    is_f32: bool = False

    def seeded(self) -> tuple[nn.Module, dict[str, Tensor], Tensor | None]:
        """The model, its inputs and its labels, which are the same in every process."""
        torch.manual_seed(0)
        model = self.model().eval()
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor += VECTOR_SPREAD * torch.randn_like(tensor)
        return model, {name: draw() for name, draw in self.inputs.items()}, self.labels() if self.labels else None


def floats(*shape: int) -> Draw:
    return lambda: torch.randn(shape)


def below(limit: int, *shape: int) -> Draw:
    return lambda: torch.randint(limit, shape)


def padding(rows: int, length: int) -> Draw:
    """From a quarter of each row to all of it is real."""
    return lambda: (torch.arange(length) < torch.randint(length // 4, length + 1, (rows, 1))).long()


def classifier(name: str, rows: int = 64) -> Workload:
    model = partial(timm.create_model, name, drop_path_rate=0.0)  # whose draws the sides could not agree on
    return Workload(model, {"x": floats(rows, 3, 224, 224)}, below(1000, rows))


def gpt(depth: int, width: int, heads: int, vocabulary: int, length: int) -> Workload:
    tokens = below(vocabulary, 8, length)
    return Workload(partial(models.Gpt, depth, width, heads, vocabulary, length), {"tokens": tokens}, tokens)


def bert(rows: int, length: int) -> Workload:
    inputs = {"tokens": below(30522, rows, length), "is_real": padding(rows, length)}
    return Workload(partial(models.Bert, length, 16), inputs, below(16, rows))


def tagger(kind: type[nn.LSTM | nn.GRU], rows: int) -> Workload:
    return Workload(partial(models.Tagger, kind, 512, 32), {"x": floats(rows, 100, 512)}, below(32, rows, 100))


def picture_to_picture(model: Callable[[], nn.Module], rows: int, side: int) -> Workload:
    return Workload(model, {"x": floats(rows, 3, side, side)}, floats(rows, 3, side, side))


def vocoder(rows: int, frames: int) -> Workload:
    return Workload(partial(models.vocoder, 80), {"x": floats(rows, 80, frames)}, floats(rows, 1, 256 * frames))


def inference(workload: Workload) -> Workload:
    return replace(workload, labels=None)


def f32(workload: Workload) -> Workload:
    return replace(workload, is_f32=True)


TABLE_ROWS = 1_000_000
WORKLOADS = {
    "mobilenetv3": classifier("mobilenetv3_large_100"),
    "efficientnet": classifier("efficientnet_b0"),
    "swin": classifier("swin_tiny_patch4_window7_224"),
    "convnext": classifier("convnext_tiny"),
    "resnet50": classifier("resnet50"),
    "resnext": classifier("resnext50_32x4d"),
    "unet": picture_to_picture(models.UNet, 16, 128),
    "dit": Workload(
        partial(models.Dit, 256, 16, 384), {"x": floats(64, 256, 16), "condition": floats(64, 384)}, floats(64, 256, 16)
    ),
    "gpt2": gpt(12, 768, 12, 50304, 1024),
    "bert": bert(32, 256),
    "cyclegan": picture_to_picture(models.cyclegan, 8, 256),
    "unet3d": Workload(partial(models.UNet3d, 4), {"x": floats(2, 1, 96, 96, 96)}, below(4, 2, 96, 96, 96)),
    "swin-inference": inference(classifier("swin_tiny_patch4_window7_224", 32)),
    "segmenter-f32": f32(
        Workload(partial(models.Segmenter, 21), {"x": floats(8, 3, 256, 256)}, below(21, 8, 256, 256))
    ),
    "gpt-f32": f32(gpt(6, 384, 6, 8192, 512)),
    "lstm": tagger(nn.LSTM, 64),
    "gru-f32-inference": f32(inference(tagger(nn.GRU, 16))),
    "vocoder": vocoder(16, 64),
    "gpt-mini": gpt(4, 256, 4, 256, 128),
    "mobilenetv3-f32-inference": f32(inference(classifier("mobilenetv3_large_100", 32))),
    "bert-f32-inference": f32(inference(bert(8, 384))),
    "cyclegan-f32-inference": f32(inference(picture_to_picture(models.cyclegan, 1, 256))),
    "resnet50-inference": inference(classifier("resnet50", 1)),
    "resnet50-f32-inference": f32(inference(classifier("resnet50", 1))),
    "recommender-f32": Workload(
        partial(models.Recommender, TABLE_ROWS),
        {"users": below(TABLE_ROWS, 4096), "items": below(TABLE_ROWS, 4096), "seen": below(TABLE_ROWS, 4096, 32)},
        below(2, 4096),
        is_f32=True,
    ),
    "minilm-inference": Workload(partial(models.Encoder, 6, 384, 12, 30522, 128), {"tokens": below(30522, 1, 128)}),
    "vocoder-inference": inference(vocoder(1, 512)),
    "mlp": Workload(partial(models.mlp, 784, 256, 10), {"x": floats(128, 784)}, below(10, 128)),
}
