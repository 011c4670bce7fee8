"""Benchmarks print Markdown, so that a figure goes into the docs as it was measured."""

import json
from pathlib import Path

LATEST = Path(__file__).parents[2] / ".tools" / "bench"


def print_table(title, header, rows, keep_as=None):
    """A table that is kept under a name is there for the chart."""
    if keep_as:
        LATEST.mkdir(parents=True, exist_ok=True)
        (LATEST / f"{keep_as}.json").write_text(json.dumps(rows))
    cells = [[f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |", flush=True)
