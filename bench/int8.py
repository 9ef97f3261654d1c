"""The 8-bit models: the files that ONNX Runtime's quantizer makes of them, and how far a result is from the float one.

Transformers are quantized dynamically, and image models statically: as QDQ, per channel, with u8 activations. Words
after an image model's name change that, as in resnet50-operators-tensor-s8. OpenVINO does not read the operator
form, so leave it out with --sides.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

PUBLISHED = {"minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")}
VARIANTS = {"operators", "tensor", "s8"}
CALIBRATION_SAMPLES = 4
# One code that rounds the other way changes many after it, so two correct runtimes differ by about this much.
ERROR_MARGIN = 1.1


def write_model(name: str, path: Path) -> None:
    import zoo
    from huggingface_hub import hf_hub_download
    from onnxruntime import quantization

    model, *variants = name.split("-")
    if unknown := set(variants) - VARIANTS:
        raise SystemExit(f"{', '.join(unknown)} is unknown; the variants are {', '.join(sorted(VARIANTS))}")

    class Samples(quantization.CalibrationDataReader):
        batches = (zoo.inputs(model, seed=1 + seed) for seed in range(CALIBRATION_SAMPLES))

        def get_next(self) -> zoo.Arrays | None:
            return next(self.batches, None)

    if model in PUBLISHED:
        shutil.copyfile(hf_hub_download(*PUBLISHED[model]), path)
    elif zoo.MODELS[model].inputs != zoo.IMAGE:
        quantization.quantize_dynamic(zoo.onnx_file(model), path)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            prepared = Path(scratch, "prepared.onnx")
            quantization.quant_pre_process(zoo.onnx_file(model), prepared, skip_symbolic_shape=True)
            quantization.quantize_static(
                prepared,
                path,
                Samples(),
                quantization.QuantFormat["QOperator" if "operators" in variants else "QDQ"],
                per_channel="tensor" not in variants,
                activation_type=quantization.QuantType["QInt8" if "s8" in variants else "QUInt8"],
            )


def float_result(name: str, inputs: dict[str, np.ndarray]) -> np.ndarray:
    import onnxruntime
    import zoo

    return np.asarray(onnxruntime.InferenceSession(zoo.onnx_file(name.partition("-")[0])).run(None, inputs)[0])


def error(result: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
