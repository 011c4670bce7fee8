"""What every reader of one turn shares."""

from dataclasses import dataclass

from parsers.declaration import Format
from parsers.events import EventSink, IsLive
from parsers.format_markers import FormatMarkers
from parsers.reading.tape import Tape
from parsers.tool_names import ToolNames


@dataclass(frozen=True)
class Context:
    tape: Tape
    format: Format
    words: FormatMarkers
    toolbox: ToolNames
    emit: EventSink
    is_live: IsLive
    reads_bare_json: bool = True
    """An answer that is only a call's JSON is that call. Not so if the client asked for JSON."""
