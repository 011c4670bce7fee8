"""`tokensieve parse`. White space in the output is data, and the tools may be in any dialect's shape."""

import json
from typing import IO, Any, Literal

import click

import parsers
from engine_adapter.contract import Json
from proxy.terminal import visible, visible_json


def parse_file(
    name: str, tools: IO[bytes] | None, prompt: str, finish: Literal["stop", "length"], file: IO[bytes]
) -> str:
    session = parsers.open_session(named_format(name), tools=_read_tools(tools) if tools else None, prompt=prompt)
    return visible_json(parsers.collect(session.feed(_read_output(file)) + session.finalize(finish)))


def named_format(name: str) -> parsers.Format:
    try:
        return parsers.find_format(name)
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
        match json.load(file):
            case {"tools": list(tools)} | list(tools):
                return chat_tools(tools)
            case {"messages": _} | {"input": _}:
                return []
        raise ValueError("expected a list of tools, or a request body")
    except json.JSONDecodeError as error:
        raise click.ClickException(f"{file.name} is not JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise click.ClickException(f"{file.name}: {error}") from None


def chat_tools(entries: list[Any]) -> list[Json]:
    """The functions among them, as a session takes them. Raises `ValueError`."""
    return [tool for number, entry in enumerate(entries) if (tool := _chat_tool(number, entry))]


def _chat_tool(number: int, tool: Any) -> Json | None:
    match tool:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            schema = function.get("parameters") or function.get("input_schema") or {}
            if not isinstance(schema, dict):
                raise ValueError(f"the parameters of tool {number + 1} are not a JSON schema")
            return {"type": "function", "function": {"name": name, "parameters": schema}}
        case {"type": str(kind)} if kind != "function":
            return None
    raise ValueError(f"tool {number + 1} has no name")
