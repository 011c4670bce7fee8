"""`--report` writes one HTML page that needs no other file. It has no script, and escapes all that it quotes."""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

import jinja2

from proxy.doctor.comparison import EFFECTS, SIDES, Comparison, Totals, count_valid, headline
from proxy.terminal import visible_lines

_MAX_SHOWN = 100
"""The most requests shown for each effect, so that a browser can open the page. All that got worse are shown."""
_MAX_CHARS = 6000


def check_writable(path: Path) -> None:
    """Call this first, so that a long run does not end in a report that cannot be written."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OSError(f"--report: cannot write the file {path}")


def write_report(path: Path, comparisons: Sequence[Comparison], notes: Sequence[str]) -> None:
    """`notes` say what was examined."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_printable
    )
    environment.filters |= {"count_valid": count_valid, "indented": _indented}
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    totals = Totals(comparisons)
    groups = {}
    for effect in EFFECTS:
        found = [each for each in comparisons if each.effect == effect and not (effect == "same" and each.is_alike)]
        if found:
            groups[effect] = len(found), found if effect == "worse" else found[:_MAX_SHOWN]
    time = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    page = template.render(
        totals=totals, headline=headline(totals.effects), groups=groups, notes=notes, sides=SIDES, time=time
    )
    path.touch(mode=0o600)  # It holds the conversations.
    path.write_text(page, "utf-8")


def _indented(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _printable(value: object) -> object:
    """Jinja applies this to every value that the page prints, before escaping. A long text keeps its two ends."""
    if type(value) is not str:
        return value
    if (excess := len(value) - _MAX_CHARS) > 0:
        half = _MAX_CHARS // 2
        value = f"{value[:half]}\n… {excess:,} characters are left out …\n{value[-half:]}"
    return visible_lines(value.expandtabs(4))
