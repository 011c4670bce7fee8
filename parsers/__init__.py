"""Parser sessions: a model's raw output in, reasoning, content and calls out."""

from parsers.declaration import Format
from parsers.detection.detect import detect_format
from parsers.events import collect
from parsers.formats import FORMATS, find_format
from parsers.reading.prompt_end import Position, position_after
from parsers.session import Session, Vocabulary, open_session
from parsers.storage import dump_format, load_format

__all__ = [
    "FORMATS",
    "Format",
    "Position",
    "Session",
    "Vocabulary",
    "collect",
    "detect_format",
    "dump_format",
    "find_format",
    "load_format",
    "open_session",
    "position_after",
]
