"""Draws ratios to the best peer as an SVG bar chart, on a logarithmic axis."""

import math
from html import escape

WIDTH, ROW, TOP = 720, 16, 44
LEFT, RIGHT = 200, 660  # the ends of the axis
TICKS = [0.25, 0.5, 1, 2, 4, 8]
FASTER, SLOWER = "#2a78b5", "#d1603d"


def position(ratio: float) -> float:
    share = math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + (RIGHT - LEFT) * min(max(share, 0), 1), 1)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'


def bar(name: str, ratio: float, y: int) -> list[str]:
    start, end = sorted([position(1), position(ratio)])
    colour = FASTER if ratio >= 1 else SLOWER
    return [
        text(LEFT - 8, y, name, 'text-anchor="end"'),
        f'<rect x="{start}" y="{y - 10}" width="{end - start:.1f}" height="12" fill="{colour}"/>',
        text(round(end + 5, 1), y, f"{ratio:.2f}"),
    ]


def svg(groups: dict[str, dict[str, float]]) -> str:
    """`groups` has each table's title, and its ratios by workload."""
    marks, y = [], TOP
    for title, ratios in groups.items():
        y += ROW + 6
        marks.append(text(8, y, title, 'font-weight="bold"'))
        for name, ratio in ratios.items():
            y += ROW
            marks += bar(name, ratio, y)
    axis = [text(position(1), 18, "The best peer's time over cotan's", 'text-anchor="middle" font-weight="bold"')]
    for tick in TICKS:
        axis.append(text(position(tick), TOP - 4, f"{tick:g}", 'text-anchor="middle"'))
        axis.append(f'<path d="M{position(tick)} {TOP}V{y + 6}" stroke="{"#444" if tick == 1 else "#ddd"}"/>')
    size = f'width="{WIDTH}" height="{y + ROW}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *axis, *marks, "</svg>\n"])
