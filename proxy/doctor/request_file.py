"""The operator's own requests, however they were saved. A file with a fault is refused whole, before any is sent."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import click

from engine_adapter import Json
from proxy.audit.routes import CHAT, MESSAGES, RESPONSES, ROUTES, refers_to_stored
from proxy.terminal import visible

_BETWEEN_VALUES = re.compile(r"[\s,\[\]\ufeff]*")
"""So an array reads as its items do, and files may be joined with their byte-order marks."""
_SPREAD_OVER_LINES = re.compile(r"\{[ \t]*\n")
_QUOTED = 12
_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ROUTE_KEYS, _BODY_KEYS = ("route", "url", "path"), ("request", "body", "params")
"""Of captures, OpenAI's batch lines, logs, and Anthropic's batch lines."""
_OF_MESSAGES = {"system", "stop_sequences", "output_config", "output_format"}
_BLOCKS_OF_MESSAGES = ("tool_use", "tool_result", "redacted_thinking", "image", "document")


@dataclass(frozen=True)
class Case:
    """One request."""

    place: str
    """Where the operator finds it."""
    route: str
    body: Json


@dataclass
class Cases:
    found: list[Case] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    """By their cause."""


def read_cases(path: Path) -> Cases:
    cases = Cases()
    for file in _files_in(path) if path.is_dir() else [path]:
        try:
            records = list(_records(file))
        except FileNotFoundError:
            if file == path:
                raise
            continue  # A running proxy deletes its oldest captures.
        for line, record in records:
            place = f"line {line}"
            if file != path:
                place = str(file.relative_to(path)) + f", {place}" * (len(records) > 1)
            try:
                case = _case(place, record)
            except ValueError as error:
                _refuse(file, line, str(error))
            if isinstance(case, Case):
                cases.found.append(case)
            else:
                cases.skipped[case] += 1
    if not cases.found:
        causes = "".join(f" Skipped {count}: {cause}." for cause, count in cases.skipped.items())
        raise click.ClickException(visible(f"{path} holds no request to send.{causes}"))
    return cases


def _files_in(folder: Path) -> list[Path]:
    """Not those that are hidden: a mounted ConfigMap has each file again in a folder whose name starts with a dot."""
    shown = (file for file in folder.rglob("*") if "/." not in f"/{file.relative_to(folder).as_posix()}")
    files = (file for file in shown if file.suffix.lower() in _SUFFIXES and file.is_file())
    return sorted(files, key=lambda file: (file.name, file))  # A capture's name starts with its time.


def _records(file: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value, with the line on which it starts."""
    data = file.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, or what its byte-order mark says
    except UnicodeDecodeError as error:
        _refuse(file, data.count(b"\n", 0, error.start) + 1, "this is not UTF-8. Save the file as UTF-8")
    text, decoder = re.sub(r"\r\n?", "\n", text), json.JSONDecoder()
    line, counted, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that is cut short shows only on the next.
            if error.lineno == line or _SPREAD_OVER_LINES.match(text, start):
                _refuse(file, error.lineno, _not_json(error))
            _refuse(file, line, "the JSON that starts here is cut short or broken")
        except (ValueError, RecursionError):
            _refuse(file, line, "this JSON is nested too deeply, or holds too long a number")
        yield line, record


def _not_json(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + _QUOTED].partition("\n")[0]
    where = f"column {error.colno}, which reads {found!r}" if found else "the end of the line"
    return f"this is not JSON ({error.msg.removesuffix(' at')}, at {where})"


def _case(place: str, record: Any) -> Case | str:
    """Or why it is skipped. Raises `ValueError`."""
    route, body = None, record
    if isinstance(record, dict) and not _is_a_body(record):
        if {"version", "choices", "route"} <= record.keys() and not isinstance(record.get("request"), dict):
            return "the capture is from an older version, or its request is not JSON"
        named = next((record[key] for key in _ROUTE_KEYS if isinstance(record.get(key), str)), None)
        if named and not (route := _route_in(named)):
            return "the route is not Chat, Responses or Messages"
        route = route or (MESSAGES if "params" in record else None)
        body = next((record[key] for key in _BODY_KEYS if key in record), None)
        if isinstance(body, str) and body.lstrip().startswith("{"):
            body = json.loads(body)
    if not isinstance(body, dict) or not (route or _is_a_body(body)):
        raise ValueError("expected a request's body, which has `messages` or `input`, or a batch line or a capture")
    route = route or _dialect_of(body)
    if route == RESPONSES and refers_to_stored(body):
        return "the request goes on from a stored response"
    return Case(place, route, body)


def _is_a_body(record: Json) -> bool:
    return not record.keys().isdisjoint(("messages", "input", "previous_response_id"))


def _route_in(url: str) -> str | None:
    path = url.partition("?")[0].rstrip("/")
    return next((route for route in ROUTES if path.endswith(route.removeprefix("/v1"))), None)


def _dialect_of(body: Json) -> str:
    """A body that is valid in both Chat and Messages means the same in both."""
    if "messages" not in body:
        return RESPONSES
    blocks = [block for message in _objects(body["messages"]) for block in _objects(message.get("content"))]
    is_anthropics = (
        body.keys() & _OF_MESSAGES
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _BLOCKS_OF_MESSAGES or "signature" in block for block in blocks)
    )
    return MESSAGES if is_anthropics else CHAT


def _objects(items: object) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _refuse(file: Path, line: int, problem: str) -> NoReturn:
    raise click.ClickException(visible(f"{file}, line {line}: {problem}.")) from None
