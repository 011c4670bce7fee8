"""A format is data: markers, headers with named holes, and a kind of body.

Every string is spelled as the model writes it. Whitespace around a marker is framing: it is written exactly, and
read leniently. The holes are `{name}`, `{key}`, `{type}`, `{id}` and `{index}`.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Literal


@dataclass(frozen=True)
class Between:
    opener: str
    closer: str


@dataclass(frozen=True)
class JsonBody:
    """The arguments, as one JSON object."""

    kind: Literal["json"] = "json"


@dataclass(frozen=True)
class EnvelopeBody:
    """A JSON object that holds the name and the arguments, given as what stands before and after the arguments."""

    before: str = '{"name": "{name}", "arguments": '
    after: str = "}"
    array: Between | None = None
    kind: Literal["envelope"] = "envelope"

    @cached_property
    def keys(self) -> dict[str, object]:
        """Each key with what it holds: `{name}`, None for the arguments, or anything else for a mere label."""
        keys = dict(json.loads(f"{self.before}null{self.after}".replace("{index}", "0")))
        return keys | keys["function"] if isinstance(keys.get("function"), dict) else keys


@dataclass(frozen=True)
class TagsBody:
    """One tagged parameter after another. Strings are written raw, so their type comes from the schema.

    With no closer, a value ends at the next parameter or with the call. With the key in the closer, values may nest.
    """

    opener: str
    closer: str
    variants: tuple[str, ...] = ()
    string_type: str = "string"
    other_type: str | None = None
    """With `string_type`, what the `{type}` hole says. None stands for JSON's own names of types."""
    null: str = "null"
    quote: Between | None = None
    """Encloses a string that holds markup."""
    json_values: bool = False
    """Every value is JSON, strings too."""
    separator: str = ""
    """What stands between two parameters."""
    kind: Literal["tags"] = "tags"


@dataclass(frozen=True)
class LiteralBody:
    """Like a JSON object, with bare keys and with `quote` on both sides of a raw string."""

    quote: str
    kind: Literal["literal"] = "literal"


@dataclass(frozen=True)
class PythonBody:
    """Python calls with keyword arguments, in a list unless `listed` is false."""

    listed: bool = True
    kind: Literal["python"] = "python"


CallBody = JsonBody | EnvelopeBody | TagsBody | LiteralBody | PythonBody


@dataclass(frozen=True)
class CallSyntax:
    opener: str
    body: CallBody
    closer: str = ""
    variants: tuple[str, ...] = ()
    """Other openers that models write. They are read, and never written."""


@dataclass(frozen=True)
class Section:
    """One way of writing a turn's calls."""

    call: CallSyntax
    opener: str = ""
    closer: str = ""
    separator: str | None = ""
    """What stands between two calls, or None if a turn has only one."""
    required: bool = False
    """Without the opener there is no call."""
    borrowed: bool = False
    """It is another format's spelling, which these models write too. It is read, but says nothing in detection."""


@dataclass(frozen=True)
class Messages:
    """A turn made of messages, each routed by its header: `start`, a route, `body`, the text, `end`."""

    start: str
    body: str
    end: str
    reasoning: str
    answer: str
    calls: tuple[str, ...]
    """The routes of a message to a tool."""
    channel: str | None = None
    content_type: str | None = None
    namespace: str = ""
    """What the name of a request's tool begins with. Any other recipient is built in."""


@dataclass(frozen=True)
class Format:
    name: str
    models: str = ""
    calls: tuple[Section, ...] = ()
    """Every spelling is read. The first is the one that we write."""
    reasoning: tuple[Between, ...] = ()
    answer: Between | None = None
    always_answers: bool = False
    """An answer, if only an empty one, comes before any call."""
    label: str = ""
    """What a model may put before the first word of an answer, such as its role's name. It is read, never written."""
    messages: Messages | None = None
    ends: tuple[str, ...] = ()
    """What a model writes when its turn is over."""
    call_id: str | None = None
    """The only kind of id that the model has seen in its history. `{id}` is nine letters and digits."""
    first_index: int = 0
    schema_prompt: str | None = None
    """How the model's maker shows it an output schema, in the system message. It has `{name}` and `{schema}`."""
    efforts: tuple[str, ...] = ()
    """The only efforts of reasoning that the format defines. Probes cannot tell, where a template prints any word."""
