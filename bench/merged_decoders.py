"""Times decoding through Optimum's merged exports against ONNX Runtime, on lengths not seen before, compiling included.

PYTHONPATH=build/python:tools .venv/peers/bin/python bench/merged_decoders.py t5 16 32 64 128
"""

import argparse
import time

import cotan
import numpy as np
import onnxruntime
import optimum_models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=optimum_models.MODELS)
    parser.add_argument("lengths", type=int, nargs="+", help="tokens written, and for T5 also tokens read")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    files, settings = optimum_models.files(options.model), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    settings.log_severity_level = 3
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, when it is cotan's turn
    sessions = [onnxruntime.InferenceSession(path, settings) for path in files]
    theirs = [optimum_models.in_onnx_runtime(session) for session in sessions]
    ours = [optimum_models.in_cotan(path, cotan.Session("cpu", threads=options.threads)) for path in files]

    def milliseconds(side: list[optimum_models.Run], length: int) -> float:
        random = np.random.default_rng(length)
        if options.model == "t5":
            tokens = random.integers(5, 30000, (1, length))
            source = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        else:
            source = {"input_features": random.uniform(-1, 1, (1, 80, 3000)).astype(np.float32)}
        start = time.perf_counter()
        optimum_models.decode(side, sessions[1].get_inputs(), source, optimum_models.PROMPTS[options.model], length)
        return 1e3 * (time.perf_counter() - start)

    for side in (ours, theirs):
        milliseconds(side, 3)  # packs the weights
    print("| Length | cotan (ms) | ONNX Runtime | Speed-up |\n|--:|--:|--:|--:|")
    for length in options.lengths:
        new, other = milliseconds(ours, length), milliseconds(theirs, length)
        print(f"| {length} | {new:.0f} | {other:.0f} | {other / new:.2f} |")


if __name__ == "__main__":
    main()
