"""A format as JSON, for captures. A declared format is stored by its name, and any other in full."""

import json
from dataclasses import asdict, replace
from typing import Any

from parsers.declaration import Format
from parsers.formats import FORMATS, find_format
from parsers.loading.declaration_rules import check_rules
from parsers.loading.tables import format_from


def dump_format(format: Format) -> Any:
    declared = FORMATS.get(format.name)
    # Which spelling comes first makes no difference to reading.
    same = declared and set(format.calls) == set(declared.calls) and replace(format, calls=declared.calls) == declared
    return format.name if same else json.loads(json.dumps(asdict(format)))


def load_format(data: Any) -> Format:
    """No sample is read back, since a capture may be there to show that its format misreads."""
    if isinstance(data, str):
        return find_format(data)
    format = format_from(data)
    check_rules(format)
    return format
