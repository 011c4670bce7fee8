"""`tokensieve parse` runs a parser over a file. White space is kept as it is, unless an editor plainly changed it."""

import json
from typing import IO, Any, Literal

import click

import parsers
from engine_adapter import Json
from proxy.dialects.flat_tools import FlatTools
from proxy.dialects.tool_shapes import SCHEMA_KEYS, add_tool_of_any_dialect
from proxy.terminal import visible, visible_json

_MCP_SCHEMA_KEY = "inputSchema"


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


def session_tools(document: Any) -> list[Json]:
    """The tools in a JSON document, as a session takes them. Raises `ValueError`."""
    tools = FlatTools()
    for number, entry in enumerate(_find_tool_list(document), 1):
        add_tool_of_any_dialect(tools, entry, f"tool {number}", schema_keys=(*SCHEMA_KEYS, _MCP_SCHEMA_KEY))
    functions = ({"name": tool.name, "parameters": tool.parameters} for tool in tools.tools)
    return [{"type": "function", "function": function} for function in functions]


def _find_tool_list(document: Any) -> list[Any]:
    """The document may be a list of tools, one tool, a request body, or an MCP server's reply to `tools/list`."""
    match document:
        case {"input": list(items)}:  # a Responses request, whose items may offer more tools
            offers = [offer.get("tools") for offer in (document, *items) if isinstance(offer, dict)]
            return [tool for tools in offers if tools for tool in _find_tool_list(tools)]
        case {"type": "namespace"}:  # one tool, though it has `tools` of its own
            return [document]
        case list(tools) | {"tools": list(tools)} | {"functions": list(tools)} | {"result": {"tools": list(tools)}}:
            return tools
        case {"messages": _} | {"input": _} if document.get("tools") is None:
            return []
        case {"function": _} | {"name": _}:
            return [document]
    raise ValueError("expected a list of tools, or a request body")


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
        return session_tools(json.load(file))
    except json.JSONDecodeError as error:
        raise click.ClickException(visible(f"{file.name} is not JSON: {error}")) from None
    except (ValueError, RecursionError) as error:
        raise click.ClickException(visible(f"{file.name}: {error}")) from None
