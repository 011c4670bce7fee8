"""What every reader of one turn shares."""

from dataclasses import dataclass

from parsers.declaration import Format
from parsers.events import Emit, IsLive
from parsers.lexicon import Lexicon
from parsers.reading.tape import Tape
from parsers.toolbox import Toolbox


@dataclass(frozen=True)
class Context:
    tape: Tape
    format: Format
    words: Lexicon
    toolbox: Toolbox
    emit: Emit
    is_live: IsLive
    reads_bare_json: bool = True
    """An answer that is only a call's JSON is that call. Not so if the client asked for JSON."""
