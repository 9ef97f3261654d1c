"""The benchmarks' results as Markdown tables."""

import statistics
from collections.abc import Callable
from typing import Any

Side = dict[str, Any]
Row = dict[str, Side]

PEER_NAMES = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "torch": "PyTorch eager",
    "torch-compile": "torch.compile",
    "jax": "JAX",
}
TITLES = {"inference": "Inference", "training": "One AdamW step", "conv": "Convolution"}


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def markdown(rows: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" + "|--:" * (len(rows[0]) - 1) + "|", *body])


def grid(title: str, rows: dict[str, Row], value: Callable[[Side], float]) -> list[list[str]]:
    sides = list(dict.fromkeys(side for row in rows.values() for side in row))
    body = [[name, *(number(value(row[side])) if side in row else "" for side in sides)] for name, row in rows.items()]
    return [[title, *(PEER_NAMES.get(side, side) for side in sides)], *body]


def ratio(row: Row) -> Any:
    """The best peer's time over cotan's."""
    return min(side["median_ms"] for name, side in row.items() if name != "cotan") / row["cotan"]["median_ms"]


def time_table(title: str, rows: dict[str, Row], peak: float) -> str:
    cells = grid(f"{title}, ms", rows, lambda side: side["median_ms"])

    def add_column(header: str, texts: list[str]) -> None:
        for line, text in zip(cells, [header, *texts], strict=True):
            line.append(text)

    if not all("cotan" in row for row in rows.values()):
        return markdown(cells)
    if peak:
        rates = [row["cotan"]["flops"] / row["cotan"]["median_ms"] * 1e3 for row in rows.values()]
        add_column("Of peak", [f"{rate / peak:.0%}" for rate in rates])
    if all(len(row) > 1 for row in rows.values()):
        ratios = [ratio(row) for row in rows.values()]
        add_column("Ratio", [f"{value:.2f}" for value in ratios])
        cells.append(["geometric mean", *[""] * (len(cells[0]) - 2), f"{statistics.geometric_mean(ratios):.2f}"])
    return markdown(cells)


def tables(results: dict[str, Any]) -> str:
    peak = float(results.get("peak", 0))
    parts = [f"The measured peak is {peak / 1e9:.0f} GFLOP/s."] if peak else []
    for table, title in TITLES.items():
        rows = {key.split("/")[1]: row for key, row in results.items() if key.startswith(f"{table}/")}
        if rows:
            parts.append(time_table(title, rows, peak))
        if rows and table != "conv":
            parts.append(markdown(grid("First result, ms", rows, lambda side: side["compile_ms"])))
            parts.append(markdown(grid("Peak memory, MiB", rows, lambda side: side["peak_bytes"] / 2**20)))
    if "gemm" in results:
        parts.append(results["gemm"])
    return "\n\n".join(parts)
