"""What we tell a model whose template says nothing of tools, or nothing of their results."""

import json
from collections.abc import Sequence

from engine_adapter import Json
from parsers import Format, write_calls

AFTER_RESULTS = "Tell me the answer if you now have it."
"""Without this, small models take a result in a user's message as a cue to make the same call again."""


def tools_prompt(format: Format, tools: Sequence[Json]) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_calls(format, [("tool_name", {"argument_name": "value"})]).strip()
    return (
        f"You can call these tools. Each has a JSON Schema for its arguments.\n<tools>\n{listing}\n</tools>\n\n"
        f"If one of these tools does what the user asks, call it instead of guessing, in this format:\n{example}\n\n"
        "If none of them is about the question, or once you have a result, answer directly in plain words."
    )


def tool_result(name: str | None, content: str) -> str:
    """In plain words, since a model copies any tags that it is shown."""
    return f"The tool {name} returned:\n{content}" if name else f"A tool returned:\n{content}"
