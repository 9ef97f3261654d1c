"""Times models whose shapes depend on their data against ONNX Runtime, on new lengths and on the same again.

PYTHONPATH=build/python:tools .venv/peers/bin/python bench/computed_shapes.py piper 60 120 240
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import cotan
import onnxruntime
import staged_models


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=staged_models.NAMES)
    parser.add_argument("lengths", type=int, nargs="+", help="phonemes, frames or widths; the first only warms up")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    path, settings = staged_models.onnx_file(options.model), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, when it is cotan's turn
    peer, model = onnxruntime.InferenceSession(path, settings), cotan.load_onnx(path)
    session = cotan.Session("cpu", threads=options.threads)
    print("| Length | cotan, new (ms) | cotan, again | ONNX Runtime, new | Speed-up, new |\n|--:|--:|--:|--:|--:|")
    for turn, length in enumerate(options.lengths):
        feeds = staged_models.inputs(options.model, length)
        ours, theirs = partial(model.run_on, session, feeds), partial(peer.run, None, feeds)
        new, other, again = milliseconds(ours), milliseconds(theirs), milliseconds(ours)
        if turn > 0:
            print(f"| {length} | {new:.1f} | {again:.1f} | {other:.1f} | {other / new:.2f} |")


if __name__ == "__main__":
    main()
