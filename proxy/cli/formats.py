"""`tokensieve formats` lists the formats, or prints one as TOML."""

from pathlib import Path

import click

import parsers
from parsers import named_format, to_toml
from proxy.settings import template_file
from proxy.terminal import visible


def list_formats() -> str:
    width = max(map(len, parsers.FORMATS))
    return "".join(f"{name:{width}}  {format.models}\n" for name, format in parsers.FORMATS.items())


def format_as_toml(name_or_path: str) -> str:
    try:
        return to_toml(named_format(name_or_path))
    except ValueError as error:
        raise click.UsageError(visible(str(error))) from None


def detected_format_as_toml(template: Path) -> str:
    try:
        format = parsers.detect_format(template_file(template).read_text("utf-8-sig"))
    except ValueError as error:
        raise click.UsageError(visible(f"--from-template: {error}")) from None
    if format is None:
        advice = "Start from the nearest declared one: `tokensieve formats` lists them."
        raise click.ClickException(visible(f"No format was found in {template}. {advice}"))
    return to_toml(format)
