"""Formats benchmark rows as a Markdown table and an SVG chart."""

import math
from html import escape

from timing import Row

COLUMNS = "| work | dlferry | against | peer result | ratio |", "|---|--:|---|--:|--:|"
RUN_COLUMNS = " first run, dlferry / peer | peak memory, dlferry / peer |", "--:|--:|"


def format_header(row: Row) -> str:
    extra_columns = RUN_COLUMNS if row.peak else ("", "")
    return "\n".join(map(str.__add__, COLUMNS, extra_columns))


def format_quantity(value: float, unit: str) -> str:
    if unit == "B":
        return f"{value / (1 << 20):.0f} MiB"
    scale, name = next(
        (s, n) for s, n in [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "ns")] if value >= s
    )
    return f"{format_number(value / (scale or 1e-9))} {name}"


def format_number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def format_row(row: Row, repeats_work: bool = False) -> str:
    ratio = f"{format_number(row.ratio)}x"
    # Bold marks a row where dlferry is slower by more than the measurement noise.
    if row.ratio < 0.95:
        ratio = f"**{ratio}**"
    leading_cells = (
        ["", ""] if repeats_work else [row.work, format_quantity(row.dlferry_value, row.unit)]
    )
    cells = [*leading_cells, row.peer, format_quantity(row.peer_value, row.unit), ratio]
    for pair, unit in [(row.first_run, "s"), (row.peak, "B")]:
        if pair:
            cells.append(" / ".join(format_quantity(value, unit) for value in pair))
    return f"| {' | '.join(cells)} |"


def format_table(rows: list[Row]) -> str:
    works = [None, *(row.work for row in rows)]
    return "\n".join(
        [
            format_header(rows[0]),
            *(format_row(row, row.work == last) for row, last in zip(rows, works, strict=False)),
        ]
    )


def render_chart(rows: list[Row]) -> str:
    """Returns an SVG with one log-scale bar, up to 100x, for the first peer of each workload."""
    charted_rows: dict[str, Row] = {}
    for row in rows:
        if row.unit == "s":
            charted_rows.setdefault(row.work, row)
    names_end, left, decade, step = 650, 720, 150, 20
    height = step * (len(charted_rows) + 2)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for power in range(3):
        x = left + power * decade
        parts.append(f'<path d="M{x} {step}V{height - step}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="14" text-anchor="middle">{10**power}x faster</text>')
    for index, row in enumerate(charted_rows.values()):
        y, bar_width = step * (index + 1), min(math.log10(row.ratio), 2.1) * decade
        name = f"{row.work.split(' (')[0]}, against {row.peer.split(' (')[0]}".replace("`", "")
        color = "#2b6cb0" if bar_width >= 0 else "#c53030"
        parts.append(f'<text x="{names_end}" y="{y + 14}" text-anchor="end">{escape(name)}</text>')
        bar_start, label_start = left + min(bar_width, 0), left + max(bar_width, 0) + 5
        bar = f'x="{bar_start:.0f}" y="{y + 3}" width="{abs(bar_width):.0f}" height="14"'
        parts.append(f'<rect {bar} fill="{color}"/>')
        parts.append(f'<text x="{label_start:.0f}" y="{y + 14}">{format_number(row.ratio)}x</text>')
    size = f'width="1110" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
