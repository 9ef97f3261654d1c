"""Runs the onnx package's node cases through cotan.onnx_backend. As a program, it rewrites docs/onnx.md's table."""

import re
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cotan.onnx_backend
import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

DOCS = Path(__file__).parents[2] / "docs/onnx.md"
START, END = "<!-- generated from here -->\n", "<!-- to here -->\n"

# The stored outputs of these cases contradict the standard. cotan is held to another runtime's instead, and they are
# not counted as passed.
DISPUTED = {
    # It counts the overhang of ceil_mode as padding.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": onnxruntime.InferenceSession,
    # Rounding noise past the tolerance, where the answer is 0.
    "test_dft_inverse": onnxruntime.InferenceSession,
}
# These store what NumPy's generator drew, which the standard does not ask for. They are not counted as passed either.
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")


@dataclass
class Result:
    case: str
    op: str
    status: str  # "passed", "refused", "disputed", "random" or "wrong"
    detail: str = ""


@cache
def node_cases() -> dict[str, TestCase]:
    """The package computes them as it imports their modules."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def as_numpy(value: object) -> object:
    if isinstance(value, list):
        return [as_numpy(each) for each in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def by_name(infos: list[onnx.ValueInfoProto], values: list) -> dict:
    """Arrays, lists of them for sequences, and None for empty optional values."""
    return {info.name: as_numpy(value) for info, value in zip(infos, values, strict=True)}


def check_value(got: object, want: object, rtol: float, atol: float) -> None:
    """As the onnx package's own runner does."""
    if not isinstance(want, np.ndarray):
        assert type(got) is type(want), f"{type(got)}"
        assert len(got or []) == len(want or []), f"a sequence of {len(got)}"
        for own, wanted in zip(got or [], want or [], strict=True):
            check_value(own, wanted, rtol, atol)
        return
    dtype = np.dtype(object) if want.dtype.kind == "U" else want.dtype
    assert (got.dtype, got.shape) == (dtype, want.shape), f"{got.dtype}{got.shape}"
    if want.dtype.name == "bfloat16":
        np.testing.assert_allclose(got.astype("f"), want.astype("f"), max(rtol, 2**-6), atol)
    elif want.dtype.name.startswith("float") and want.dtype.itemsize == 1:
        np.testing.assert_array_equal(got.astype("f"), want.astype("f"))
    elif want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol, atol)
    else:
        np.testing.assert_array_equal(got, want)


def check_outputs(got: dict, expected: dict, rtol: float, atol: float) -> None:
    for name, want in expected.items():
        check_value(got[name], want, rtol, atol)


def check_draws(feeds: dict[str, np.ndarray], got: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> None:
    """The outputs must be ones that could have been drawn. test_onnx_random.py checks how often each is."""
    assert [(y.dtype, y.shape) for y in got.values()] == [(y.dtype, y.shape) for y in expected.values()]
    (x, *settings), (y, *mask) = feeds.values(), got.values()
    when_drawn = x / (1 - settings[0]) if settings else 1
    np.testing.assert_allclose(y, np.where(mask[0] if mask else y != 0, when_drawn, 0), 1e-6)


def op_of(case: TestCase) -> str:
    """A case that spells an op out in smaller ones counts for that op."""
    whole = node_cases().get(re.sub(r"_expanded.*", "", case.name), case)
    return str(whole.model.graph.node[-1].op_type)


def run_case(case: TestCase, device: str) -> Result:
    model, (inputs, outputs) = case.model, case.data_sets[0]
    try:
        prepared = cotan.onnx_backend.prepare(model, device)
        feeds, expected = by_name(model.graph.input, inputs), by_name(model.graph.output, outputs)
        got = dict(zip(expected, prepared.run(feeds), strict=True))
        if RANDOM.match(case.name):
            check_draws(feeds, got, expected)
            return Result(case.name, op_of(case), "random")
        for pattern, runtime in DISPUTED.items():
            if re.match(pattern, case.name):
                theirs = runtime(model.SerializeToString()).run(None, feeds)
                check_outputs(got, dict(zip(expected, theirs, strict=True)), case.rtol, atol=1e-4)
                return Result(case.name, op_of(case), "disputed")
        check_outputs(got, expected, case.rtol, case.atol)
    except cotan.Error as refusal:
        return Result(case.name, op_of(case), "refused", str(refusal))
    except AssertionError as fault:
        return Result(case.name, op_of(case), "wrong", " ".join(str(fault).split()))
    return Result(case.name, op_of(case), "passed")


def run_cases(device: str = "cpu") -> list[Result]:
    return [run_case(case, device) for _, case in sorted(node_cases().items())]


def support_table(results: list[Result]) -> str:
    by_op = defaultdict(list)
    for result in results:
        by_op[result.op].append(result.status == "passed")
    counts = Counter(result.status for result in results)
    groups = defaultdict(list)
    for op, outcomes in sorted(by_op.items()):
        if all(outcomes):
            groups["All"].append(op)
        else:
            groups["Some" if any(outcomes) else "None"].append(f"{op} ({sum(outcomes)} of {len(outcomes)})")
    rows = "".join(f"| {share} | {', '.join(groups[share])} |\n" for share in ("All", "Some", "None"))
    return (
        f"Of the {len(results):,} node cases of onnx {onnx.__version__}, {counts['passed']:,} pass on `cpu` "
        f"({counts['passed'] / len(results):.1%}), {counts['refused']} are refused,\n"
        f"{counts['disputed']} are disputed, {counts['random']} store random draws, "
        f"and {counts['wrong']} give a wrong answer.\n"
        f"\n| Cases that pass | Ops |\n|---|---|\n{rows}"
    )


def main() -> None:
    results = run_cases()
    for result in results:
        if result.status == "wrong":
            print(f"{result.case}: {result.detail}", file=sys.stderr)
    text = DOCS.read_text()
    DOCS.write_text(text[: text.index(START)] + START + support_table(results) + text[text.index(END) :])


if __name__ == "__main__":
    main()
