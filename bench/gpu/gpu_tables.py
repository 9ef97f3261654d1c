"""Prints tables as Markdown, a row at a time."""

from collections.abc import Iterable, Sequence


def print_row(cells: Sequence[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_head(heads: Sequence[object]) -> None:
    print_row(heads)
    print("|---" + "|--:" * (len(heads) - 1) + "|")


def print_table(heads: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    print_head(heads)
    for row in rows:
        print_row(row)
    print(flush=True)
