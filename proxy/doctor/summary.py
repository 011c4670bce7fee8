"""What came of the operator's own requests, for a terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from proxy.doctor.comparison import CHANGES, SIDES, Comparison, Totals, headline, sound
from proxy.doctor.trial import Trial
from proxy.terminal import visible

_MOST_ROWS = 20
_COLOURS = {"worse": "red", "fixed": "green", "better": "green", "still faulty": "yellow"}
_LONGEST_DETAIL = 200
_WIDTH_OF_A_PIPE = 1000
"""A capture's name must stay on one line, for grep and for `replay`."""


def print_summary(comparisons: Sequence[Comparison]) -> None:
    console, totals = Console(markup=False, highlight=False, emoji=False), Totals(comparisons)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_PIPE
    changes = _table("Request", "Change")
    for change in (change for change in CHANGES if change in _COLOURS):
        found = [comparison for comparison in comparisons if comparison.change == change]
        word = Text(change, _COLOURS[change])
        shown = found if change == "worse" else found[:_MOST_ROWS]
        for each in shown:
            changes.add_row(visible(each.case.place), word, _cell(each.direct), _cell(each.proxied))
        if len(shown) < len(found):
            changes.add_row(f"{len(found) - len(shown)} more", word)
    if changes.row_count:
        console.print(changes)
    figures = _table("")
    figures.add_row("Sound replies", *(f"{count} of {totals.replies}" for count in totals.sound))
    for label, direct, proxied in (*totals.problems, *totals.costs):
        figures.add_row(label, str(direct), str(proxied))
    console.print(figures)
    for each in (comparison for comparison in comparisons if comparison.change == "worse"):
        for kind, detail in each.telling_pair[1].problems.items():
            console.print(visible(f"{each.case.place}, {kind}: {detail[:_LONGEST_DETAIL]}"), soft_wrap=True)
    console.print(f"{headline(totals.changes)}.", style="bold", soft_wrap=True)


def _table(*titles: str) -> Table:
    return Table(*(Column(title, overflow="fold") for title in (*titles, *SIDES)), box=box.SIMPLE_HEAD, pad_edge=False)


def _cell(trials: Sequence[Trial]) -> str:
    kinds = dict.fromkeys(kind for trial in trials for kind in trial.problems)
    return ", ".join([f"{sound(trials)}/{len(trials)} sound", *kinds])
