"""What a fake server does with one request for a generation."""

from collections.abc import Sequence
from dataclasses import dataclass, field

ALL = 10**9
"""As `per_chunk`, it puts the whole output in one chunk."""


@dataclass
class Script:
    """One scripted reply: what the model writes, at what pace, and how the stream ends."""

    output: str | Sequence[int | str] = ""
    """Text, ids, or a mix. The limit and the stop ids of the request cut it, as they would cut a model."""
    per_chunk: int = 1
    """Tokens in each event."""
    finish: str = "stop"
    """`stop` adds the model's EOS. Any other reason is sent as it is."""
    delay: float = 0
    """Seconds between the headers and the first chunk."""
    pause: float = 0
    """Seconds after each chunk."""
    fault: str | None = None
    """What follows the output in place of a finish: `reset`, `end` (a clean one), `error` (an event) or `stall`."""
    error: str = "The engine fell over"
    deltas: Sequence[dict] = ()
    """On a chat route, more for the server to send after the output, in the shape of OpenAI's deltas."""


@dataclass
class Refusal:
    """An HTTP error in place of a stream. `message` goes out in the server's own error shape, `html` as a page."""

    status: int
    message: str = "Refused"
    headers: dict = field(default_factory=dict)
    html: str | None = None
