"""The benchmarks' results as Markdown tables."""

import statistics
from collections.abc import Callable
from typing import Any

from workloads import TABLES

Side = dict[str, Any]
Row = dict[str, Side]

PEER_NAMES = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "torch": "PyTorch eager",
    "torch-compile": "torch.compile",
    "jax": "JAX",
    "llama.cpp": "llama.cpp",
}
PROGRAM_TABLES = ["gemm", "blocks", "overheads"]


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def markdown(rows: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" + "|--:" * (len(rows[0]) - 1) + "|", *body])


def grid(title: str, rows: dict[str, Row], value: Callable[[Side], float]) -> list[list[str]]:
    sides = list(dict.fromkeys(side for row in rows.values() for side in row))
    body = [[name, *(number(value(row[side])) if side in row else "" for side in sides)] for name, row in rows.items()]
    return [[title, *(PEER_NAMES.get(side, side) for side in sides)], *body]


def milliseconds(side: Side) -> Any:
    return side["median_ms"]


def first_result(side: Side) -> Any:
    return side["compile_ms"]


def mebibytes(side: Side) -> Any:
    return (side["peak_bytes"] - side["idle_bytes"]) / 2**20


def ratios(rows: dict[str, Row], value: Callable[[Side], float], only: str | None = None) -> dict[str, float]:
    """The best peer's value over cotan's, or that of the one peer named. Empty if a row lacks either."""
    found = {}
    for name, row in rows.items():
        peers = [value(side) for peer, side in row.items() if peer != "cotan" and only in (None, peer)]
        if not peers or "cotan" not in row:
            return {}
        found[name] = min(peers) / value(row["cotan"])
    return found


def add_column(cells: list[list[str]], header: str, texts: list[str]) -> None:
    for line, text in zip(cells, [header, *texts], strict=True):
        line.append(text)


def with_ratios(cells: list[list[str]], header: str, found: dict[str, float]) -> str:
    if found:
        add_column(cells, header, [f"{value:.2f}" for value in found.values()])
        mean = statistics.geometric_mean(found.values())
        cells.append(["geometric mean", *[""] * (len(cells[0]) - 2), f"{mean:.2f}"])
    return markdown(cells)


def time_table(title: str, rows: dict[str, Row], peak: float) -> str:
    cells = grid(f"{title}, ms", rows, milliseconds)
    if peak and all("flops" in row.get("cotan", {}) for row in rows.values()):
        rates = [row["cotan"]["flops"] / row["cotan"]["median_ms"] * 1e3 for row in rows.values()]
        add_column(cells, "Of peak", [f"{rate / peak:.0%}" for rate in rates])
    return with_ratios(cells, "Ratio", ratios(rows, milliseconds))


def rows_by_table(results: dict[str, Any]) -> dict[str, dict[str, Row]]:
    found = {
        table: {key.split("/")[1]: row for key, row in results.items() if key.startswith(f"{table}/")}
        for table in TABLES
    }
    return {table: rows for table, rows in found.items() if rows}


def time_ratios(results: dict[str, Any]) -> dict[str, dict[str, float]]:
    """By the title of each table that has any."""
    found = {TABLES[table].title: ratios(rows, milliseconds) for table, rows in rows_by_table(results).items()}
    return {title: values for title, values in found.items() if values}


def tables(results: dict[str, Any]) -> str:
    peak = float(results.get("peak", 0))
    parts = [f"The measured peak is {peak / 1e9:.0f} GFLOP/s."] if peak else []
    for name, rows in rows_by_table(results).items():
        table = TABLES[name]
        parts.append(time_table(table.title, rows, 0 if table.threads else peak))
        if table.kind == "conv" or table.threads:
            continue
        if table.kind == "int8":
            parts.append(markdown(grid("Distance from the float result, %", rows, lambda side: side["error"] * 100)))
        if table.kind != "serving":
            only = "onnxruntime" if table.kind != "training" else None
            header = f"Ratio to {PEER_NAMES[only]}" if only else "Ratio"
            cells = grid("First result, ms", rows, first_result)
            parts.append(with_ratios(cells, header, ratios(rows, first_result, only)))
        parts.append(with_ratios(grid("Peak memory, MiB", rows, mebibytes), "Ratio", ratios(rows, mebibytes)))
    return "\n\n".join(
        parts
        + [results[name] for name in [*PROGRAM_TABLES, "language", "lora", "spreadsheet", "cores"] if name in results]
    )
