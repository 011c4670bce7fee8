"""Escaping text from a user or a model, so that a terminal shows its control characters and does not obey them."""

import json


def visible(text: str) -> str:
    """Spell out line breaks and control, direction and surrogate characters, as JSON would."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def visible_lines(text: str) -> str:
    return "\n".join(map(visible, text.split("\n")))


def visible_json(value: object) -> str:
    return visible_lines(json.dumps(value, indent=2, ensure_ascii=False))


def _escape(char: str) -> str:
    return json.dumps(char)[1:-1]
