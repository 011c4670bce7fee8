"""A format as JSON, for captures: a declared one by its name, any other in full."""

from dataclasses import replace
from typing import Any

from parsers.declaration import Format
from parsers.formats import FORMATS, find_format


def dump_format(format: Format) -> Any:
    from pydantic import TypeAdapter

    declared = FORMATS.get(format.name)
    # Which spelling comes first makes no difference to reading.
    same = declared and set(format.calls) == set(declared.calls) and replace(format, calls=declared.calls) == declared
    return format.name if same else TypeAdapter(Format).dump_python(format, mode="json")


def load_format(data: Any) -> Format:
    from pydantic import TypeAdapter

    return find_format(data) if isinstance(data, str) else TypeAdapter(Format).validate_python(data)
