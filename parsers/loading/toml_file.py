"""A declaration as a TOML file, which an operator can read, edit and load."""

import json
import tomllib
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from parsers.declaration import Format
from parsers.formats import FORMATS, find_format
from parsers.loading.declaration_rules import check_line_breaks, check_rules
from parsers.loading.sample import check_samples
from parsers.loading.tables import FormatError, advice, format_from

_PREFACE = """\
# A format for tokensieve. Edit it, and load it with --format FILE. docs/formats.md describes every key.
# Spell each marker as the model writes it. {name}, {key}, {type}, {id} and {index} are holes.
# Every [[calls]] table is a spelling that is read. The first is also written, unless the template uses another.

"""


def named_format(name_or_path: str) -> Format:
    """The declared format of this name, or else the one in this file. A `ValueError` has one line for the user."""
    try:
        return find_format(name_or_path)
    except ValueError:
        path = Path(name_or_path)
    try:
        return from_toml(path.read_bytes())
    except FileNotFoundError:
        hint = "" if path.suffix == ".toml" else f" {advice(name_or_path, FORMATS)}"
        raise ValueError(f"unknown format {name_or_path!r}, and there is no such file.{hint}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except FormatError as error:
        raise ValueError(f"{path}: {error}") from None


def from_toml(data: bytes) -> Format:
    """Load a file's bytes and check the result in every way. Raises `FormatError`."""
    try:
        table = tomllib.loads(data.decode(json.detect_encoding(data)))  # UTF-8, or what its byte-order mark says
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FormatError(f"line {line}", "this is not UTF-8. Save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise FormatError("", f"this is not TOML: {error}") from None
    format = format_from(table)
    check_rules(format)
    check_line_breaks(format)
    check_samples(format)
    return format


def to_toml(format: Format) -> str:
    import tomlkit  # Only printing a format needs it, so other commands start without it.

    return _PREFACE + tomlkit.dumps(_as_toml_value(format))


def _as_toml_value(value: Any) -> Any:
    """A key that has its default is left out, but for a body's `kind` and an envelope's text."""
    if is_dataclass(value):
        table = {field.name: getattr(value, field.name) for field in fields(value)}
        defaults = {
            field.name: field.default for field in fields(value) if field.name not in ("kind", "before", "after")
        }
        names = sorted(table, key=lambda name: name != "kind")
        return {
            name: _as_toml_value(table[name]) for name in names if name not in defaults or table[name] != defaults[name]
        }
    if isinstance(value, tuple):
        return list(map(_as_toml_value, value))
    if isinstance(value, str):
        import tomlkit

        return tomlkit.string(value, literal='"' in value and "'" not in value and value.isprintable())
    return False if value is None else value
