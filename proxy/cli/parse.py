"""`tokensieve parse`. White space in the output is data, unless an editor has plainly changed it."""

import json
from typing import IO, Literal

import click

import parsers
from engine_adapter import Json
from proxy.cli.tools import chat_tools
from proxy.terminal import visible, visible_json


def parse_file(
    name: str, tools: IO[bytes] | None, prompt: str, finish: Literal["stop", "length"], file: IO[bytes]
) -> str:
    session = parsers.open_session(named_format(name), tools=_read_tools(tools) if tools else None, prompt=prompt)
    return visible_json(parsers.collect(session.feed(_read_output(file)) + session.finalize(finish)))


def named_format(name_or_path: str) -> parsers.Format:
    try:
        return parsers.named_format(name_or_path)
    except ValueError as error:
        raise click.UsageError(f"--format: {visible(str(error))}") from None


def _read_output(file: IO[bytes]) -> str:
    data = file.read()
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, or what its byte-order mark says
    except UnicodeDecodeError as error:
        raise click.ClickException(f"The output is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    if 0 < text.count("\r\n") == text.count("\n"):
        # A model may write CRLF inside a value, but only an editor ends every line with it.
        click.echo("Every line of the output ends in CRLF, which is read as LF.", err=True)
        return text.replace("\r\n", "\n")
    return text


def _read_tools(file: IO[bytes]) -> list[Json]:
    try:
        return chat_tools(json.load(file))
    except json.JSONDecodeError as error:
        raise click.ClickException(visible(f"{file.name} is not JSON: {error}")) from None
    except (ValueError, RecursionError) as error:
        raise click.ClickException(visible(f"{file.name}: {error}")) from None
