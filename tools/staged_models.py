"""Real models whose shapes depend on their data, with inputs of any length: two speech synthesisers and a detector."""

import os
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("COTAN_CACHE", Path.home() / ".cache" / "cotan"))
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
PUBLISHED = {
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": (KOKORO, "onnx/model.onnx"),
    "kokoro-int8": (KOKORO, "onnx/model_quantized.onnx"),
}


def export_detector(path: Path) -> None:
    """Faster R-CNN with its suppression inside. Its seeded weights are scaled so that scores are not tied."""
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=5)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.backbone.train()(model.transform.normalize(torch.rand(2, 3, 320, 320)))
        model.rpn.head.cls_logits.weight *= 10
        model.roi_heads.box_predictor.cls_score.weight *= 10
    torch.onnx.export(
        model.eval(),
        ([torch.rand(3, 240, 320)],),
        path,
        dynamo=False,
        opset_version=17,
        input_names=["image"],
        output_names=["boxes", "labels", "scores"],
        dynamic_axes={"image": {1: "height", 2: "width"}}
        | {name: {0: "found"} for name in ("boxes", "labels", "scores")},
    )


def onnx_file(name: str) -> Path:
    if name in PUBLISHED:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*PUBLISHED[name]))
    path = CACHE / "faster-rcnn" / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        export_detector(path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def inputs(name: str, length: int) -> dict[str, np.ndarray]:
    """`length` is the phonemes, or the picture's width. Piper's noise is at zero. Kokoro's voice is made up."""
    random = np.random.default_rng(length)
    if name == "detector":
        return {"image": random.random((3, 240, length), np.float32)}
    phonemes = random.integers(14, 70, (1, length))
    if name == "piper":
        return {"input": phonemes, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}
    phonemes[0, [0, -1]] = 0
    style = 0.1 * np.random.default_rng(0).standard_normal((1, 256), np.float32)
    return {"input_ids": phonemes, "style": style, "speed": np.ones(1, np.float32)}
