"""Optimum's exports of encoder-decoder models, and the loop in which people decode with them."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cotan
import numpy as np
from staged_models import CACHE

Arrays = dict[str, Any]
Run = Callable[[Arrays], Arrays]

MODELS = {
    "t5": ("google-t5/t5-small", "text2text-generation-with-past"),
    "whisper": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}
PROMPTS = {"t5": [0], "whisper": [50258, 50259, 50359, 50363]}
FILES = ["encoder_model.onnx", "decoder_model_merged.onnx"]
EXPORTER = Path(__file__).parents[1] / ".venv/optimum"  # from `tools/setup optimum`
EXPORT = """import sys
from optimum.exporters.onnx import main_export
main_export(sys.argv[1], sys.argv[3], task=sys.argv[2], do_validation=False)"""


def files(name: str) -> list[Path]:
    """The encoder and the merged decoder."""
    folder = CACHE / f"optimum-{name}"
    if not (folder / FILES[-1]).exists():
        environment = os.environ | {"PYTHONPATH": str(EXPORTER)}
        subprocess.run([sys.executable, "-c", EXPORT, *MODELS[name], folder], env=environment, check=True)
    return [folder / file for file in FILES]


def in_onnx_runtime(session: Any) -> Run:
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def in_cotan(path: Path, session: cotan.Session) -> Run:
    func = cotan.load_onnx(path)
    names = func.outputs()
    return lambda feeds: dict(zip(names, map(np.asarray, func.run_on(session, feeds)), strict=True))


def decode(models: Sequence[Run], inputs: Sequence[Any], source: Arrays, prompt: list[int], count: int) -> Any:
    """The logits of `count` greedy steps. `inputs` are the decoder's, as ONNX Runtime lists them.

    As in Optimum, the first call sends empty caches, whose axis has the name of the encoder's length.
    """
    encoder, decoder = models
    feeds = {"encoder_hidden_states": encoder(source)["last_hidden_state"], "input_ids": np.array([prompt])}
    if "attention_mask" in source:
        feeds["encoder_attention_mask"] = source["attention_mask"]
    for entry in inputs:
        if entry.name.startswith("past_key_values"):
            feeds[entry.name] = np.zeros((1, entry.shape[1], 0, entry.shape[3]), np.float32)
    rows = []
    for step in range(count):
        outputs = decoder(feeds | {"use_cache_branch": np.array([step > 0])})
        rows.append(outputs.pop("logits")[0, -1])
        feeds["input_ids"] = np.array([[rows[-1].argmax()]])
        for name, present in outputs.items():
            if step == 0 or ".decoder." in name:
                feeds[name.replace("present", "past_key_values")] = present
    return np.stack(rows)
