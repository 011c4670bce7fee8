"""Draws docs/performance.svg from the latest runs of the parser, relay and engine benchmarks."""

import json

from matplotlib import pyplot

from tests.bench.table import LATEST
from tests.outside import ROOT

OURS, PEER = "#1f6feb", "#a8b1bb"


def latest(name):
    return json.loads((LATEST / f"{name}.json").read_text())


def panels():
    parser = latest("parser")
    ours, peer = parser[0], parser[1]
    workloads = {"plain text": 1, "reasoning, call": 2, "long argument": 4}
    pairs = [(name, ours[column], peer[column]) for name, column in workloads.items()]
    yield "Parser: µs a token (less is better)", side_by_side(pairs)
    yield "Proxy: µs of CPU a token (less is better)", [(row[0], row[1]) for row in latest("relay")]
    engine = [
        (f"{row[0]} stream{'s' * (row[0] > 1)}", row[2], row[4]) for row in latest("engine") if row[1] == "default"
    ]
    yield "Engine on a CPU: tokens/s (more is better)", side_by_side(engine)


def side_by_side(pairs):
    return [bar for name, ours, peer in pairs for bar in ((f"{name}: tokensieve", ours), ("transformers", peer))]


def main():
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tokensieve", "font.size": 9})
    figure, axes = pyplot.subplots(3, 1, figsize=(7.5, 6), layout="constrained", height_ratios=[6, 4.5, 4.5])
    for plot, (title, bars) in zip(axes, panels(), strict=True):
        names, values = zip(*bars, strict=True)
        drawn = plot.barh(range(len(bars)), values, color=[OURS if "tokensieve" in name else PEER for name in names])
        plot.bar_label(drawn, fmt="%.3g", padding=3)
        plot.set_yticks(range(len(bars)), names)
        plot.set_title(title, loc="left", fontweight="bold")
        plot.invert_yaxis()
        plot.set_xticks([])
        plot.margins(x=0.1)
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "performance.svg", metadata={"Date": None})
    print("\nDrew docs/performance.svg")


if __name__ == "__main__":
    main()
