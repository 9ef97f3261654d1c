"""The real models that `make test-models` and `make bench` use: their PyTorch modules, inputs and ONNX files.

Files are downloaded or exported once, into COTAN_CACHE (~/.cache/cotan). To fetch some ahead of time:

    python tools/zoo.py resnet18 vit --exporter dynamo
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detector import Detector

CACHE = Path(os.environ.get("COTAN_CACHE", Path.home() / ".cache" / "cotan"))

# "script" is PyTorch's TorchScript exporter, and "eager" the same with attention spelled as the model's authors wrote
# it instead of as PyTorch's fused op. "hub" is a file that somebody else exported, with Optimum.
EXPORTERS = ("script", "eager", "dynamo", "hub")

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Input:
    """An axis is a size, "batch" or "length". Integer inputs are drawn below `limit`; a mask pads the last sample."""

    name: str
    shape: tuple[int | str, ...]
    limit: int | None = None


@dataclass(frozen=True)
class Model:
    load: Callable[[str], torch.nn.Module]  # from the name of an attention implementation
    inputs: tuple[Input, ...]
    output: str
    hub_file: tuple[str, str] | None = None


class Positional(torch.nn.Module):
    """Gives a Transformers model positional inputs and one output."""

    def __init__(self, model: torch.nn.Module, inputs: list[str], output: str) -> None:
        super().__init__()
        self.model, self.inputs, self.output = model, inputs, output

    def forward(self, *arguments: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.inputs, arguments, strict=True)))[self.output]


def from_timm(repository: str) -> Callable[[str], torch.nn.Module]:
    def load(_attention: str) -> torch.nn.Module:
        import timm

        return timm.create_model(f"hf_hub:{repository}", pretrained=True)

    return load


def from_transformers(kind: str, repository: str) -> Callable[[str], torch.nn.Module]:
    def load(attention: str) -> Any:
        import transformers

        model = getattr(transformers, kind).from_pretrained(repository, attn_implementation=attention)
        model.config.use_cache = False
        return model.float()

    return load


class UNet(torch.nn.Module):
    """Each level has two normed 3x3 convolutions on the way down, and two more on the way up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), classes: int = 2) -> None:
        super().__init__()
        nn, levels = torch.nn, list(pairwise(widths))[::-1]

        def normed(inputs: int, outputs: int) -> list[torch.nn.Module]:
            return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

        def block(inputs: int, outputs: int) -> torch.nn.Module:
            return nn.Sequential(*normed(inputs, outputs), *normed(outputs, outputs))

        self.down = nn.ModuleList(block(*pair) for pair in pairwise((3, *widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, stride=2) for narrow, wide in levels)
        self.up = nn.ModuleList(block(2 * narrow, narrow) for narrow, _ in levels)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> Any:
        skips: list[torch.Tensor] = []
        for block in self.down:
            skips.append(block(torch.nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)


class Tagger(torch.nn.Module):
    """Two bidirectional LSTM layers with seeded weights, and a class for each step."""

    def __init__(self, _attention: str, features: int = 128, width: int = 256, classes: int = 16) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.LSTM(features, width, num_layers=2, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(2 * width, classes)

    def forward(self, x: torch.Tensor) -> Any:
        return self.head(self.layers(x)[0])


def from_torchvision(name: str, **settings: bool) -> Any:
    import torchvision

    return torchvision.models.get_model(name, **settings)


def designed_in_timm(name: str, **settings: float) -> Any:
    import timm

    return timm.create_model(name, **settings)


def seeded(build: Callable[[], torch.nn.Module]) -> Callable[[str], torch.nn.Module]:
    """Random weights, with batch-norm statistics measured on noise so that activations keep their scale."""

    def load(_attention: str) -> torch.nn.Module:
        torch.manual_seed(0)
        model = build()
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = None
                torch.nn.init.normal_(layer.bias, std=0.1)
        with torch.no_grad():
            model.train()(torch.randn(4, 3, 224, 224))
        return model

    return load


def seeded_llama(attention: str) -> Any:
    """Random weights in a small Llama, which has rotary embedding, RMS norm and grouped-query attention."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=1000,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


IMAGE = (Input("pixel_values", ("batch", 3, 224, 224)),)
TEXT = (Input("input_ids", ("batch", "length"), 1000), Input("attention_mask", ("batch", "length"), 2))
SEGMENTS = Input("token_type_ids", ("batch", "length"), 2)
DECODER = Input("decoder_input_ids", ("batch", "length"), 1000)

MODELS = {
    "resnet18": Model(from_timm("timm/resnet18.a1_in1k"), IMAGE, "logits"),
    "resnet50": Model(from_timm("timm/resnet50.a1_in1k"), IMAGE, "logits"),
    "mobilenetv2": Model(seeded(lambda: from_torchvision("mobilenet_v2")), IMAGE, "logits"),
    "efficientnet": Model(seeded(lambda: from_torchvision("efficientnet_b0")), IMAGE, "logits"),
    "mobilenetv3": Model(seeded(lambda: from_torchvision("mobilenet_v3_large")), IMAGE, "logits"),
    "regnet": Model(seeded(lambda: from_torchvision("regnet_y_400mf")), IMAGE, "logits"),
    "seresnext": Model(seeded(lambda: designed_in_timm("seresnext26d_32x4d", zero_init_last=False)), IMAGE, "logits"),
    "densenet": Model(seeded(lambda: from_torchvision("densenet121")), IMAGE, "logits"),
    "googlenet": Model(
        seeded(lambda: from_torchvision("googlenet", aux_logits=False, init_weights=True)), IMAGE, "logits"
    ),
    "squeezenet": Model(seeded(lambda: from_torchvision("squeezenet1_1")), IMAGE, "logits"),
    "shufflenet": Model(seeded(lambda: from_torchvision("shufflenet_v2_x1_0")), IMAGE, "logits"),
    "convnext": Model(
        seeded(lambda: designed_in_timm("convnext_pico", conv_mlp=False, ls_init_value=0.5)), IMAGE, "logits"
    ),
    "swin": Model(seeded(lambda: designed_in_timm("swin_tiny_patch4_window7_224")), IMAGE, "logits"),
    "yolo": Model(seeded(Detector), (Input("pixel_values", ("batch", 3, 416, 416)),), "boxes"),
    "unet": Model(seeded(UNet), IMAGE, "logits"),
    "lstm": Model(Tagger, (Input("features", ("batch", "length", 128)),), "logits"),
    "vit": Model(from_transformers("AutoModelForImageClassification", "google/vit-base-patch16-224"), IMAGE, "logits"),
    "minilm": Model(
        from_transformers("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
        (*TEXT, SEGMENTS),
        "last_hidden_state",
        hub_file=("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    ),
    "distilbert": Model(
        from_transformers("AutoModel", "distilbert/distilbert-base-uncased"), TEXT, "last_hidden_state"
    ),
    "distilgpt2": Model(from_transformers("AutoModelForCausalLM", "distilbert/distilgpt2"), TEXT, "logits"),
    "t5": Model(from_transformers("AutoModelForSeq2SeqLM", "google-t5/t5-small"), (*TEXT, DECODER), "logits"),
    "whisper": Model(
        from_transformers("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"),
        (
            Input("input_features", ("batch", 80, 3000)),
            DECODER,
            Input("decoder_attention_mask", ("batch", "length"), 2),
        ),
        "logits",
    ),
    "llama": Model(seeded_llama, TEXT, "logits"),
}


def module(name: str, attention: str = "sdpa") -> torch.nn.Module:
    """The model in evaluation mode. It takes the inputs in the order of `inputs`, and gives one tensor."""
    model = MODELS[name]
    loaded = model.load(attention)
    if hasattr(loaded, "config"):
        loaded = Positional(loaded, [entry.name for entry in model.inputs], model.output)
    return loaded.eval()


def inputs(name: str, batch: int = 1, length: int = 16, seed: int = 0) -> Arrays:
    random = np.random.default_rng(seed)
    sizes = {"batch": batch, "length": length}
    arrays: Arrays = {}
    for entry in MODELS[name].inputs:
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in entry.shape]
        if entry.limit is None:
            arrays[entry.name] = random.standard_normal(shape, dtype=np.float32)
        elif entry.name.endswith("attention_mask"):
            arrays[entry.name] = np.ones(shape, np.int64)
            if batch > 1:
                arrays[entry.name][-1, length - length // 4 :] = 0
        else:
            arrays[entry.name] = random.integers(entry.limit, size=shape)
    return arrays


def export(name: str, exporter: str, path: Path) -> None:
    model = MODELS[name]
    network = module(name, "eager" if exporter == "eager" else "sdpa")
    example = tuple(torch.from_numpy(array) for array in inputs(name, batch=2, length=7).values())
    axes = {entry.name: {i: a for i, a in enumerate(entry.shape) if isinstance(a, str)} for entry in model.inputs}
    options: dict[str, Any] = {"input_names": list(axes), "output_names": [model.output]}
    if exporter == "dynamo":
        shapes = tuple(axes.values())
        options |= {"dynamo": True, "dynamic_shapes": (shapes,) if isinstance(network, Positional) else shapes}
    else:
        options |= {"dynamo": False, "dynamic_axes": axes | {model.output: {0: "batch"}}, "opset_version": 14}
    torch.onnx.export(network, example, path, **options)


class WithPast(torch.nn.Module):
    """Gives a language model its past keys and values as inputs, and gives them back with the new ones."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        import transformers

        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export_with_past(model: Any, path: Path) -> None:
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    entries = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    axes = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "position_ids": {1: "new"}}
    axes |= {f"past_key_values.{entry}": {2: "past"} for entry in entries}
    outputs = {"logits": {1: "new"}} | {f"present.{entry}": {2: "total"} for entry in entries}
    example = [torch.ones(1, length, dtype=torch.int64) for length in (2, 5, 2)]
    example += [torch.zeros(1, heads, 3, head_size) for _ in entries]
    names: dict[str, Any] = {"input_names": list(axes), "output_names": list(outputs), "dynamic_axes": axes | outputs}
    torch.onnx.export(WithPast(model).eval(), tuple(example), path, dynamo=False, **names)


def file_with_past(repository: str) -> Path:
    """A language model of Hugging Face, as an ONNX file with a key-value cache."""
    path = CACHE / f"{repository.replace('/', '-')}-with-past" / "model.onnx"
    if path.exists():
        return path
    import transformers

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, attn_implementation="eager")
    export_with_past(model, partial)
    return partial.rename(path)


def onnx_file(name: str, exporter: str | None = None) -> Path:
    """The model's ONNX file, with dynamic batch and length. By default it is the hub's, or else the "script" one."""
    hub_file = MODELS[name].hub_file
    exporter = exporter or ("hub" if hub_file else "script")
    path = CACHE / f"{name}-{exporter}" / "model.onnx"
    if path.exists():
        return path
    CACHE.mkdir(parents=True, exist_ok=True)
    # A folder is renamed into place whole, since an export may have external data and may be interrupted.
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        staged = Path(scratch, "staged")
        staged.mkdir()
        if exporter != "hub":
            export(name, exporter, staged / path.name)
        elif hub_file:
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(*hub_file), staged / path.name)
        else:
            raise ValueError(f"{name} has no ONNX file on the hub")
        staged.rename(path.parent)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--exporter", choices=EXPORTERS)
    options = parser.parse_args()
    for name in options.models:
        print(onnx_file(name, options.exporter), flush=True)


if __name__ == "__main__":
    main()
