"""`tokensieve replay`. A capture may come from anyone, so nothing in it reaches the terminal unescaped."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, groupby
from pathlib import Path

import click
from pydantic import ValidationError
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

import parsers
from parsers import Call, Content, Damaged, Event, Note, Reasoning
from proxy.capture import Capture, CapturedGeneration
from proxy.cli.parse import named_format, session_tools
from proxy.terminal import visible, visible_json, visible_lines

_TOKEN_STYLES = ("black on #c9ddf5", "black on #f5e6c0")
_MAX_TOKENS_PER_ROW = 200
"""A long run of text is split over rows, so that the tokens stay beside what was parsed from them."""
_PROMPT_END_CHARS = 60


@dataclass
class _ReplayRow:
    """A row of the table: some tokens, and the events that they led to."""

    pieces: list[str] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


def show_capture(file: Path, format_name: str | None) -> None:
    try:
        capture = Capture.load(file.read_bytes())
        format = named_format(format_name) if format_name else parsers.load_format(capture.format)
        tools = session_tools(capture.tools)
    except (ValueError, RecursionError) as error:
        message = f"{file} is not a capture that we can read: {_describe_error(error)}"
        raise click.ClickException(visible(message)) from None
    console = Console(markup=False, highlight=False, emoji=False)
    click.secho(visible(f"{capture.id}  {capture.time}  {capture.route}  {capture.model}  {format.name}"), bold=True)
    for index, choice in enumerate(capture.choices):
        for number, generation in enumerate(choice.attempts, 1):
            click.secho(f"\nChoice {index}, generation {number}", bold=True)
            click.echo(f"The prompt ends: {visible(generation.prompt[-_PROMPT_END_CHARS:])}")
            vocabulary = parsers.Vocabulary(markers=dict(enumerate(generation.markers)))
            session = parsers.open_session(
                format, tools, generation.prompt, vocabulary=vocabulary, reads_bare_json=generation.reads_bare_json
            )
            console.print(_table(_rows(session, generation), coloured=console.color_system is not None))
        click.secho(visible(f"Sent to the client at the time (finish reason: {choice.finish or 'none'})"), bold=True)
        click.echo(visible_json(choice.result))
    if capture.shadow:
        click.secho(visible(f"Relayed in shadow mode: {capture.shadow}"), bold=True)
    for fault in capture.faults:
        click.secho(visible(f"Choice {fault.choice}, {fault.kind}: {fault.detail}"), fg="red")
    if failure := capture.error:
        failed = "Without --shadow it would fail" if capture.shadow == "refused_request" else "The request failed"
        status = f"{failure.status}, {failure.code}" if failure.code else failure.status
        click.secho(visible(f"{failed} with {status}: {failure.message}"), fg="red")
    if capture.request is not None and not capture.choices:
        click.secho("The request", bold=True)
        click.echo(visible_json(capture.request))


def _describe_error(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    if first["loc"] == ("version",) and isinstance(first["input"], int):
        return f"it is of version {first['input']!r}, and needs a newer tokensieve"
    return f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()


def _rows(session: parsers.Session, generation: CapturedGeneration) -> Iterator[_ReplayRow]:
    """A new row starts where the type of event changes. A token that gives no event goes with the next that does."""
    steps = [(piece, session.feed_written(piece)) for piece in generation.pieces]
    steps.append(("", session.finalize("stop" if generation.finish == "stop" else "length")))
    row = _ReplayRow()
    without_events = []
    for piece, events in steps:
        without_events.append(piece)
        if not events:
            continue
        if row.events and (type(events[0]) is not type(row.events[-1]) or len(row.pieces) >= _MAX_TOKENS_PER_ROW):
            yield row
            row = _ReplayRow()
        row.pieces += without_events
        row.events += events
        without_events = []
    yield row
    if any(without_events):
        yield _ReplayRow(without_events)


def _table(rows: Iterator[_ReplayRow], coloured: bool) -> Table:
    columns = (Column(title, ratio=1, overflow="fold") for title in ("Raw tokens", "Parsed now"))
    table = Table(*columns, box=box.MINIMAL, expand=True)
    styles = cycle(_TOKEN_STYLES)
    for row in rows:
        tokens = [visible(piece) + ("\n" if piece.endswith("\n") else "") for piece in row.pieces if piece]
        # Styling each token takes most of the time for a long table, so it is skipped when no colour would show.
        raw = Text.assemble(*zip(tokens, styles, strict=False)) if coloured else Text("".join(tokens))
        table.add_row(raw, Text("\n").join(_describe(row.events)))
    return table


def _describe(events: list[Event]) -> Iterator[Text]:
    for kind, run in groupby(events, type):
        if kind in (Content, Reasoning):
            text = "".join(event.text for event in run if isinstance(event, Content | Reasoning))
            yield _labelled(kind.__name__.lower(), text, "green" if kind is Content else "blue")
            continue
        for event in run:
            match event:
                case Call(name, arguments):
                    yield _labelled("call", f"{name} {arguments}", "magenta")
                case Damaged(text):
                    yield _labelled("damaged", text, "red")
                case Note(what, dropped):
                    yield _labelled("dropped" if dropped else "repaired", what, "yellow")


def _labelled(label: str, text: str, colour: str) -> Text:
    return Text.assemble((f"{label}: ", "bold"), visible_lines(text), style=colour)
