"""What we tell a model whose template says nothing of tools, or nothing of their results."""

import json
from collections.abc import Sequence

from engine_adapter.contract import Json
from parsers import Format
from parsers.layout import write_calls


def tools_prompt(format: Format, tools: Sequence[Json]) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_calls(format, [("tool_name", {"argument_name": "value"})]).strip()
    return (
        f"You can call these tools. Each has a JSON Schema for its arguments.\n<tools>\n{listing}\n</tools>\n\n"
        f"To call a tool, write exactly this, with its name and arguments filled in:\n{example}\n\n"
        "Use a tool whenever one can do what the user asks. When its result comes back, answer the user in plain words."
    )


def tool_result(name: str | None, content: str) -> str:
    """In plain words, since a model copies any tags that it is shown."""
    return f"The tool {name} returned:\n{content}" if name else f"A tool returned:\n{content}"
