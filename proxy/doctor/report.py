"""`--report`: one page that needs no other file. It has no script, and all that a model or a client wrote is text."""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

import jinja2

from proxy.doctor.comparison import CHANGES, SIDES, Comparison, Totals, headline, sound
from proxy.terminal import visible_lines

_MOST_SHOWN = 100
"""Of each kind of change, but `worse`. A browser has to open the page."""
_MOST_CHARACTERS = 6000


def check_writable(path: Path) -> None:
    """Before a long run, and not after it."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OSError(f"--report: cannot write the file {path}")


def write_report(path: Path, comparisons: Sequence[Comparison], notes: Sequence[str]) -> None:
    """`notes` say what was examined."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_shown
    )
    environment.filters |= {"sound": sound, "indented": _indented}
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    totals, groups = Totals(comparisons), {}
    for change in CHANGES:
        found = [each for each in comparisons if each.change == change and not (change == "same" and each.is_alike)]
        if found:
            groups[change] = len(found), found if change == "worse" else found[:_MOST_SHOWN]
    time = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    page = template.render(
        totals=totals, headline=headline(totals.changes), groups=groups, notes=notes, sides=SIDES, time=time
    )
    path.touch(mode=0o600)  # It holds the conversations.
    path.write_text(page, "utf-8")


def _indented(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _shown(value: object) -> object:
    """Applied to all that the page prints, before it is escaped. A long text keeps its two ends."""
    if type(value) is not str:
        return value
    if (excess := len(value) - _MOST_CHARACTERS) > 0:
        half = _MOST_CHARACTERS // 2
        value = f"{value[:half]}\n… {excess:,} characters are left out …\n{value[-half:]}"
    return visible_lines(value.expandtabs(4))
