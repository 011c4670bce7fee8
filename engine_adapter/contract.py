"""What the proxy may ask of an engine, whichever server is behind it.

An adapter hides one wire format and states its abilities as data. Callers ask for an ability, never for a name.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from engine_adapter.fields import for_the_chat_route, own_constraint
from engine_adapter.json_text import Json

Headers = Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Abilities:
    takes_ids: bool = False
    """`complete` takes a prompt of ids, and `tokenize` and `detokenize` work."""
    returns_ids: bool = False
    """Every generated id arrives in `Step.ids`."""
    shows_special_tokens: bool = False
    """Asked to keep the markers in the text, it keeps every special token."""
    renders: bool = False
    """`render` works."""
    constraint: bool = False
    """`complete` obeys `Generation.constraint`."""
    outline: bool = False
    """`complete` drafts from `Generation.outline`."""
    json_schema: bool = False
    """`complete` obeys `Generation.json_schema`, from the first token on."""
    grammar: bool = False
    """`complete` obeys `Generation.grammar`, from the first token on."""
    waits_for_reasoning: bool = False
    """A schema may bind only once the prompt or the output has closed reasoning."""
    chat: bool = True
    """`chat` works."""
    continues_chat: bool = False
    """`chat` can go on writing a final assistant message."""
    appends: bool = False
    """`chat` obeys `Conversation.begun`, if the conversation has no media."""
    stop_key: str | None = None
    """The key under which a choice names the stop string that ended it. With one, `Generation.stop` is obeyed."""
    min_tokens_delays_stop: bool = False
    """No stop string counts within the first `min_tokens`."""
    salts: bool = False
    """It keeps cached prompts apart by `cache_salt`."""


@dataclass(frozen=True, slots=True)
class ModelCard:
    """What a server says of one of its models."""

    id: str
    context_length: int | None = None
    folder: str | None = None
    """Where its tokenizer files can be read on this machine."""
    template: str | None = None
    """Its chat template, if the server shows it and it is Jinja."""
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """`bos_token` and `eos_token`, for a template rendered with no tokenizer files."""
    model_type: str | None = None
    renders_tools: bool | None = None
    """Whether the chat route puts `tools` in the prompt. None where the server does not say."""
    reasoning_key: str = "reasoning"
    """The key under which the server's own chat route sends reasoning."""
    raw_obstacle: str | None = None
    """Why `complete` cannot stand in for the chat route, if it cannot."""
    holds_tools: Literal["strict", "required", "all"] = "strict"
    """The calls that the server's own chat route holds to their schema. Each value includes those before it."""
    reply_name: str | None = None
    """What the server's replies call it, if not `id`."""


@dataclass(frozen=True)
class Sampling:
    """None leaves a setting at the default of the server's chat route. Adapters refuse, by name, what they lack."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    """Report each token's log-probability, and this many of the likeliest tokens."""


@dataclass(frozen=True, slots=True)
class Constraint:
    """Free reasoning, then a grammar. On the wire it is the request's `constraint` field, with these keys."""

    grammar: str
    """llguidance Lark. It never sees a reasoning token, and alone decides when a stop id may follow."""
    phase: Literal["undecided", "reasoning", "grammar"] = "grammar"
    """Where the prompt leaves off. While undecided, the first tokens must open reasoning or start the grammar."""
    openers: Sequence[Sequence[int]] = ()
    closers: Sequence[Sequence[int]] = ()
    """Each ends reasoning. The first is written for a model that spends its budget or keeps trying to stop."""
    budget: int | None = None
    """The most tokens of reasoning."""


def thinking_variables(on: bool) -> dict[str, bool]:
    """Templates know the switch by either name."""
    return {"enable_thinking": on, "thinking": on}


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages and tools in the shapes of OpenAI Chat, for a server to render."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    tool_choice: str | Json = "auto"
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    continue_final: bool = False
    begun: str | None = None
    """The model's own raw text, to go after the prompt as it is."""
    response_format: Json | None = None
    """For a template that shows it to the model. It binds nothing."""

    @property
    def variables(self) -> Json:
        """For a renderer that takes only variables: `template_kwargs`, and our fields under the names in use."""
        variables = dict(self.template_kwargs)
        if self.response_format:
            variables.setdefault("response_format", self.response_format)
        if (effort := self.reasoning_effort) is None:
            return variables
        return {**thinking_variables(effort != "none"), "reasoning_effort": effort, **variables}

    @property
    def has_media(self) -> bool:
        return any(isinstance(message.get("content"), list) for message in self.messages)


@dataclass(slots=True)
class ReplyInfo:
    """What a server said of one choice besides its output, in the shapes of OpenAI Chat. An adapter fills it in."""

    headers: Sequence[tuple[str, str]] = ()
    id: str | None = None
    reply: Json = field(default_factory=dict)
    choice: Json = field(default_factory=dict)
    message: Json = field(default_factory=dict)
    usage: Json = field(default_factory=dict)
    """Each holds the server's own further fields at that level."""
    reasoning_keys: Collection[str] = ()
    """Those under which it sent reasoning."""


@dataclass(frozen=True, slots=True)
class Generation:
    """How to generate one choice."""

    model: ModelCard
    sampling: Sampling = Sampling()
    stop_ids: Collection[int] = ()
    """Ids that end the turn, besides the model's own."""
    markers: Collection[str] = ()
    """Special tokens that must stay in the text."""
    constraint: Constraint | None = None
    outline: Json | None = None
    """The fixed text that the output is likely to hold. It changes the speed, and never the output."""
    json_schema: Json | None = None
    grammar: str | None = None
    """GBNF, whose first rule is `root`."""
    stop: Sequence[str] = ()
    """The client's stop strings, which stay in the text. A server that ends on one counts that as a success."""
    stop_is_final: bool = False
    """If not, a match may turn out not to count, so `stop` is sent only where ids return to go on from."""
    streams: bool = True
    """If not, nobody looks at the output before it is whole."""
    interval: int = 1
    """So many tokens may wait to share an event, but never the first. A server is asked only where it returns ids."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The servers' own fields in the client's request."""
    verbatim: bool = False
    """One of them is for the chat route alone, so that route is asked as the client would ask it."""
    headers: Headers = field(default_factory=dict)
    reply_info: ReplyInfo = field(default_factory=ReplyInfo)

    @property
    def has_our_constraint(self) -> bool:
        return not (self.constraint is None and self.json_schema is None and self.grammar is None)

    @property
    def is_constrained(self) -> bool:
        return self.has_our_constraint or bool(own_constraint(self.extra))


@dataclass(slots=True)
class Logprob:
    token: str
    logprob: float
    top: Sequence[tuple[str, float]] = ()
    token_bytes: Sequence[list[int] | None] = field(default=(), compare=False)
    """For the token and then each of `top`, if the server gave them. Part of a character has no text of its own."""


@dataclass(slots=True)
class CallPiece:
    """Part of a call that the server parsed itself, exactly as it came."""

    index: int | None
    id: str | None
    name: str | None
    arguments: str
    whole: bool = False
    """The server sends a call only once the model has closed it, so no limit can have cut this one."""


@dataclass(slots=True)
class Step:
    """One event of the stream: any number of tokens."""

    text: str
    ids: Sequence[int] = ()
    """Empty unless the engine `returns_ids`."""
    logprobs: Sequence[Logprob] = ()
    parsed: bool = False
    """The server's own parser may have sorted the text into `text`, `reasoning` and `calls`. Ids are always raw."""
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()


@dataclass(slots=True)
class End:
    """The last item of every stream that does not raise. Counts are None where the server gives none."""

    reason: Literal["stop", "length"]
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    stopped_at: str | int | None = None
    """The string or the id that ended the generation, where the server says."""
    cut_off_by: str | None = None
    """The server's own finish reason, where `length` stands for another cause, such as `content_filter`."""


Stream = AsyncGenerator[list[Step | End], None]
"""Each list holds what one read brought. Closing the stream cancels the generation."""


class EngineAdapter(ABC):
    """Every method raises `EngineError`, and nothing else, for a fault of the server or the network."""

    name: str
    abilities: Abilities

    @abstractmethod
    async def models(self, headers: Headers) -> list[Json]:
        """The entries of `/v1/models`. Loads no model."""

    @abstractmethod
    async def describe(self, model: str, headers: Headers) -> ModelCard: ...

    def returns_ids(self, model: ModelCard) -> bool:
        return self.abilities.returns_ids

    def chat_only(self, fields: Mapping[str, Any]) -> list[str]:
        """Those of a client's fields that only `chat` can honour. One that nothing can is refused."""
        return for_the_chat_route(fields)

    @abstractmethod
    def complete(self, prompt: Sequence[int] | str, generation: Generation) -> Stream:
        """Continue a rendered prompt, which holds its own BOS, and return the raw output."""

    @abstractmethod
    def chat(self, conversation: Conversation, generation: Generation) -> Stream:
        """Use the chat route, with as little parsing as the server allows. Output that it failed to parse is text."""

    async def chat_together(self, conversation: Conversation, generations: Sequence[Generation]) -> list[Stream]:
        """`chat` for choices that depend on each other, as beams do. One request serves them all."""
        raise NotImplementedError

    async def render(self, model: ModelCard, conversation: Conversation, headers: Headers) -> list[int] | str:
        """The prompt that the chat route would use, BOS included: ids if the engine `takes_ids`, else text."""
        raise NotImplementedError

    def function_as_rendered(self, function: Json) -> Json:
        """A tool's function as `render` hands it to the template."""
        return function

    async def tokenize(self, model: ModelCard, text: str, headers: Headers) -> list[int]:
        """Special tokens in `text` become their ids, and none is added."""
        raise NotImplementedError

    async def detokenize(self, model: ModelCard, ids: Sequence[int], headers: Headers) -> str:
        """Special tokens are spelled out."""
        raise NotImplementedError
