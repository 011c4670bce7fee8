"""Text from a user or a model is shown on a terminal, and never obeyed by it."""

import json


def visible(text: str) -> str:
    """Spell out line breaks and control, direction and surrogate characters, as JSON would."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def visible_lines(text: str) -> str:
    """The same, with the line breaks kept. It leaves indented JSON valid, and its value unchanged."""
    return "\n".join(map(visible, text.split("\n")))


def _escape(char: str) -> str:
    return json.dumps(char)[1:-1]
