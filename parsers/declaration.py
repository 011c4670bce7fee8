"""A format is data: markers, delimiters with named holes, and a kind of body.

Every string is spelled as the model writes it. Whitespace around a marker is framing: it is written exactly, and read
leniently. A hole stands for what changes from call to call: `{name}`, `{id}` and `{index}` are a call's, and `{key}`
and `{type}` a parameter's. The field names are also the keys of format files and of captures, so they cannot be
renamed.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Literal


@dataclass(frozen=True)
class Between:
    """A pair of markers that enclose some text."""

    opener: str
    """What stands before the text."""
    closer: str
    """What stands after the text."""


@dataclass(frozen=True)
class JsonBody:
    """The arguments are one JSON object."""

    kind: Literal["json"] = "json"
    """Tells the bodies apart in a file. Every body has one, and code never sets it."""


@dataclass(frozen=True)
class EnvelopeBody:
    """The arguments are inside an envelope: a JSON object that also holds the tool's name."""

    before: str = '{"name": "{name}", "arguments": '
    """The envelope's text before the arguments."""
    after: str = "}"
    """The envelope's text after the arguments."""
    array: Between | None = None
    """The brackets around all of a turn's envelopes, if they are in a list. The call's opener then comes only once."""
    kind: Literal["envelope"] = "envelope"

    @cached_property
    def keys(self) -> dict[str, object]:
        """Each key of the envelope, with what it holds: `{name}`, None for the arguments, or else a value to skip."""
        keys = dict(json.loads(f"{self.before}null{self.after}".replace("{index}", "0")))
        return keys | keys["function"] if isinstance(keys.get("function"), dict) else keys


@dataclass(frozen=True)
class TagsBody:
    """The arguments are tagged parameters. Strings are written raw, so a value's type comes from the schema."""

    opener: str
    """What stands before a value. It has a `{key}` hole, and may have a `{type}`."""
    closer: str
    """What stands after a value.

    If it is empty, a value ends at the next parameter or with the call. If it has a `{key}` hole, arrays and objects
    may be nested tags.
    """
    variants: tuple[str, ...] = ()
    """Other openers that models write. They are read, and never written."""
    string_type: str = "string"
    """What the `{type}` hole says of a string."""
    other_type: str | None = None
    """What the `{type}` hole says of any other value. With None, it has JSON's own name for the type."""
    null: str = "null"
    """How the template writes a null value."""
    quote: Between | None = None
    """The markers around a string that holds markup, such as CDATA's."""
    json_values: bool = False
    """Whether every value is JSON, strings too."""
    separator: str = ""
    """What stands between two parameters."""
    kind: Literal["tags"] = "tags"


@dataclass(frozen=True)
class LiteralBody:
    """The arguments are like a JSON object, but with bare keys and raw strings."""

    quote: str
    """The marker on both sides of a string."""
    kind: Literal["literal"] = "literal"


@dataclass(frozen=True)
class PythonBody:
    """A call is written in Python, with keyword arguments."""

    listed: bool = True
    """Whether the calls stand in a list. The call's opener then comes only once."""
    kind: Literal["python"] = "python"


CallBody = JsonBody | EnvelopeBody | TagsBody | LiteralBody | PythonBody


@dataclass(frozen=True)
class CallSyntax:
    """How one call is written: `opener`, the body, then `closer`."""

    opener: str
    """It has the `{name}` hole, unless the body or a message's header names the tool. Only then may it be empty."""
    body: CallBody
    """How the arguments are written."""
    closer: str = ""
    """What stands after the body, if anything does."""
    variants: tuple[str, ...] = ()
    """Other openers that models write. They are read, and never written."""


@dataclass(frozen=True)
class Section:
    """One spelling of a turn's calls: a wrapper if there is one, and the calls inside it."""

    call: CallSyntax
    """How each call is written."""
    opener: str = ""
    """The wrapper's opener, before the first call."""
    closer: str = ""
    """The wrapper's closer, after the last call."""
    separator: str | None = ""
    """What stands between two calls, or None if a turn has only one."""
    required: bool = False
    """Whether there is no call without the wrapper's opener."""
    borrowed: bool = False
    """Whether this is another format's spelling, which these models write too. Detection ignores it."""


@dataclass(frozen=True)
class Messages:
    """A turn made of messages, as in Harmony. Each is `start`, a header, `body`, the text, then `end`."""

    start: str
    """What begins a message, with the role. The prompt holds the first one."""
    body: str
    """The marker between a header and its text."""
    end: str
    """What ends a message that another follows."""
    reasoning: str
    """The header of a message of reasoning."""
    answer: str
    """The header of the answer."""
    calls: tuple[str, ...]
    """The headers of a message to a tool, each with a `{name}` hole. The first is the one that we write."""
    channel: str | None = None
    """The marker before a channel's name, if headers have channels."""
    content_type: str | None = None
    """The marker before the content type of a message, if headers state one."""
    namespace: str = ""
    """What a header puts before the name of a request's tool. Any other recipient is a built-in tool."""


@dataclass(frozen=True)
class Format:
    """How one family of models writes reasoning, an answer and calls."""

    name: str
    """What `--format` takes and logs show, in lower case and with dashes."""
    models: str = ""
    """The models that write it, as `tokensieve formats` lists them."""
    calls: tuple[Section, ...] = ()
    """The spellings of calls. Every one is read. We write the first, unless the template uses another."""
    reasoning: tuple[Between, ...] = ()
    """The markers around reasoning. Every pair is read, and the first is the one that we write."""
    answer: Between | None = None
    """The markers around the answer, if it has any. With an empty closer, it runs to the end of the turn."""
    always_answers: bool = False
    """Whether an answer, if only an empty one, comes before any call."""
    label: str = ""
    """What a model may put before the first word of an answer, such as its role's name. It is dropped."""
    messages: Messages | None = None
    """The layout of a turn that is made of messages. It replaces `reasoning`, `answer` and `label`."""
    ends: tuple[str, ...] = ()
    """The markers that a model writes when its turn is over."""
    call_id: str | None = None
    """The only kind of call id that the model knows, with holes. `{id}` stands for nine letters and digits."""
    first_index: int = 0
    """What the `{index}` hole says for a turn's first call."""
    schema_prompt: str | None = None
    """How the model's maker shows it an output schema in the system message, with `{schema}` and perhaps `{name}`."""
    efforts: tuple[str, ...] = ()
    """The only reasoning efforts that the model knows. Probes cannot tell these if a template prints any word."""
