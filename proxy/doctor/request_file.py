"""Reads the operator's own requests, however they were saved. One mistake refuses the file, before any is sent."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import click

from engine_adapter import Json
from proxy.audit.request_reader import CHAT, MESSAGES, RESPONSES, ROUTES, refers_to_stored
from proxy.terminal import visible

_BETWEEN_VALUES = re.compile(r"[\s,\[\]\ufeff]*")
"""Skipping these reads an array as its items, and accepts files that were joined with their byte-order marks."""
_SPREAD_OVER_LINES = re.compile(r"\{[ \t]*\n")
_QUOTED_CHARS = 12
_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Where the route and the body are in a capture, a log line, and a line of OpenAI's or Anthropic's batch files.
_ROUTE_KEYS = ("route", "url", "path")
_BODY_KEYS = ("request", "body", "params")
# These occur in a Messages request and never in a Chat one.
_MESSAGES_FIELDS = {"system", "stop_sequences", "output_config", "output_format"}
_MESSAGES_BLOCK_TYPES = ("tool_use", "tool_result", "redacted_thinking", "image", "document")


@dataclass(frozen=True)
class SavedRequest:
    """One request for `doctor` to send."""

    place: str
    """How the output names the request: by its file and line, or by the name of a built-in check."""
    route: str
    body: Json


@dataclass
class SavedRequests:
    """All that a file or a folder held."""

    found: list[SavedRequest] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    """How many records were skipped, for each cause."""


def read_saved_requests(path: Path) -> SavedRequests:
    requests = SavedRequests()
    for file in _files_in(path) if path.is_dir() else [path]:
        try:
            records = list(_records(file))
        except FileNotFoundError:
            if file == path:
                raise
            continue  # A running proxy deletes its oldest captures.
        for line, record in records:
            if file == path:
                place = f"line {line}"
            elif len(records) == 1:
                place = str(file.relative_to(path))
            else:
                place = f"{file.relative_to(path)}, line {line}"
            try:
                request = _request_from(place, record)
            except ValueError as error:
                _refuse(file, line, str(error))
            if isinstance(request, SavedRequest):
                requests.found.append(request)
            else:
                requests.skipped[request] += 1
    if not requests.found:
        causes = "".join(f" Skipped {count}: {cause}." for cause, count in requests.skipped.items())
        raise click.ClickException(visible(f"{path} holds no request to send.{causes}"))
    return requests


def _files_in(folder: Path) -> list[Path]:
    """Hidden files are skipped: a mounted ConfigMap has each file again in a folder whose name starts with a dot."""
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
    text = re.sub(r"\r\n?", "\n", text)
    decoder = json.JSONDecoder()
    line = 1
    last_start = end = 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        line += text.count("\n", last_start, start)
        last_start = start
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The decoder notices that a line is cut short only on the next line. So its position is shown only if it
            # is on the value's own line, or if the value is meant to span several.
            if error.lineno == line or _SPREAD_OVER_LINES.match(text, start):
                _refuse(file, error.lineno, _not_json(error))
            _refuse(file, line, "the JSON that starts here is cut short or broken")
        except (ValueError, RecursionError):
            _refuse(file, line, "this JSON is nested too deeply, or holds too long a number")
        yield line, record


def _not_json(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + _QUOTED_CHARS].partition("\n")[0]
    where = f"column {error.colno}, which reads {found!r}" if found else "the end of the line"
    return f"this is not JSON ({error.msg.removesuffix(' at')}, at {where})"


def _request_from(place: str, record: Any) -> SavedRequest | str:
    """The request in one record, or the reason to skip it. Raises `ValueError` if the record is not a request."""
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
    route = route or _guess_route(body)
    if route == RESPONSES and refers_to_stored(body):
        return "the request goes on from a stored response"
    return SavedRequest(place, route, body)


def _is_a_body(record: Json) -> bool:
    return not record.keys().isdisjoint(("messages", "input", "previous_response_id"))


def _route_in(url: str) -> str | None:
    path = url.partition("?")[0].rstrip("/")
    return next((route for route in ROUTES if path.endswith(route.removeprefix("/v1"))), None)


def _guess_route(body: Json) -> str:
    """Chat is the default: a body that is valid in both Chat and Messages means the same in both."""
    if "messages" not in body:
        return RESPONSES
    blocks = [block for message in _objects(body["messages"]) for block in _objects(message.get("content"))]
    is_anthropics = (
        body.keys() & _MESSAGES_FIELDS
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _MESSAGES_BLOCK_TYPES or "signature" in block for block in blocks)
    )
    return MESSAGES if is_anthropics else CHAT


def _objects(items: object) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _refuse(file: Path, line: int, problem: str) -> NoReturn:
    raise click.ClickException(visible(f"{file}, line {line}: {problem}.")) from None
