"""Real models with loops or shapes that depend on their data, and inputs of any length: speech, and a detector."""

import os
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("COTAN_CACHE", Path.home() / ".cache" / "cotan"))
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
PUBLISHED = {
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": (KOKORO, "onnx/model.onnx"),
    "kokoro-int8": (KOKORO, "onnx/model_quantized.onnx"),
}
NAMES = [*PUBLISHED, "silero", "detector"]
RATE, FRAME, CONTEXT = 16000, 512, 64  # Silero's, in samples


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


def silero_file(name: str) -> Path:
    return Path(str(distribution("silero-vad").locate_file(f"silero_vad/data/{name}")))


def onnx_file(name: str) -> Path:
    if name == "silero":
        return silero_file("silero_vad_16k_sequence.onnx")
    if name in PUBLISHED:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*PUBLISHED[name]))
    path = CACHE / "faster-rcnn" / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        export_detector(path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def recording(frames: int) -> np.ndarray:
    """Frames of a second of vowels and a second of faint noise in turn, each with the end of the one before."""
    time = np.arange(4 * RATE) / RATE
    pitch = 120 + 25 * np.sin(2 * np.pi * 1.3 * time)
    phase, sweep = 2 * np.pi * np.cumsum(pitch) / RATE, np.sin(2 * np.pi * 2.5 * time)
    formants = 550 + 200 * sweep, 1500 - 500 * sweep, 2500
    voice = sum(np.sin(k * phase) / (1 + ((k * pitch - at) / 90) ** 2) for k in range(1, 30) for at in formants)
    speech = 0.1 * voice * np.sin(2 * np.pi * 2 * time) ** 2 * (time % 2 < 1)
    samples = np.resize(speech.astype(np.float32), CONTEXT + frames * FRAME)
    samples += 1e-3 * np.random.default_rng(0).standard_normal(len(samples), np.float32)
    return np.lib.stride_tricks.sliding_window_view(samples, CONTEXT + FRAME)[::FRAME].copy()


def inputs(name: str, length: int) -> dict[str, np.ndarray]:
    """`length` is the phonemes, the frames or the picture's width. Piper's noise is zero. Kokoro's voice is made up."""
    if name == "silero":
        return {"input": recording(length)} | {state: np.zeros((1, 1, 128), np.float32) for state in "hc"}
    random = np.random.default_rng(length)
    if name == "detector":
        return {"image": random.random((3, 240, length), np.float32)}
    phonemes = random.integers(14, 70, (1, length))
    if name == "piper":
        return {"input": phonemes, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}
    phonemes[0, [0, -1]] = 0
    style = 0.1 * np.random.default_rng(0).standard_normal((1, 256), np.float32)
    return {"input_ids": phonemes, "style": style, "speed": np.ones(1, np.float32)}
