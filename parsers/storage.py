"""A format as JSON, for captures: a declared one by its name, a derived one in full."""

from typing import Any

from parsers.declaration import Format
from parsers.formats import FORMATS, find_format


def dump_format(format: Format) -> Any:
    from pydantic import TypeAdapter

    return format.name if format.name in FORMATS else TypeAdapter(Format).dump_python(format, mode="json")


def load_format(data: Any) -> Format:
    from pydantic import TypeAdapter

    return find_format(data) if isinstance(data, str) else TypeAdapter(Format).validate_python(data)
