"""`tokensieve parse`. The output is read exactly as it is in the file; the tools may be in any dialect's shape."""

import json
from typing import IO, Literal

import click

import parsers
from engine_adapter.contract import Json
from proxy.terminal import visible, visible_lines


def parse_file(
    name: str, tools: IO[bytes] | None, prompt: str, finish: Literal["stop", "length"], file: IO[bytes]
) -> str:
    session = parsers.open_session(named_format(name), tools=_read_tools(tools) if tools else None, prompt=prompt)
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise click.ClickException(f"{file.name} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    result = parsers.collect(session.feed(text) + session.finalize(finish))
    return visible_lines(json.dumps(result, indent=2, ensure_ascii=False))


def named_format(name: str) -> parsers.Format:
    try:
        return parsers.find_format(name)
    except ValueError as error:
        raise click.UsageError(f"--format: {visible(str(error))}") from None


def _read_tools(file: IO[bytes]) -> list[Json]:
    try:
        match json.load(file):
            case {"tools": list(tools)} | list(tools):
                return [tool for number, entry in enumerate(tools) if (tool := _chat_tool(number, entry))]
            case {"messages": _} | {"input": _}:
                return []
        raise ValueError("expected a list of tools, or a request body")
    except json.JSONDecodeError as error:
        raise click.ClickException(f"{file.name} is not JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise click.ClickException(f"{file.name}: {error}") from None


def _chat_tool(number: int, tool: object) -> Json | None:
    match tool:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            schema = function.get("parameters") or function.get("input_schema") or {}
            if not isinstance(schema, dict):
                raise ValueError(f"the parameters of tool {number + 1} are not a JSON schema")
            return {"type": "function", "function": {"name": name, "parameters": schema}}
        case {"type": str(kind)} if kind != "function":
            return None
    raise ValueError(f"tool {number + 1} has no name")
