"""What the proxy may ask of an engine, whichever server is behind it.

An adapter hides one server's wire format and states its abilities as data. Callers ask for an ability, never for a
server's name.

To get one generation, the proxy calls `EngineAdapter.complete` with a rendered prompt (raw mode) or
`EngineAdapter.chat` with a `Conversation` (chat mode). A `Generation` holds the other settings. Both return a `Stream`:
any number of `Step`s, then one `End`.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from engine_adapter.extra_fields import chat_only_fields, client_constraint
from engine_adapter.json_text import Json

Headers = Mapping[str, str]
"""HTTP headers for a request to the server. They carry the caller's credential."""


@dataclass(frozen=True, slots=True)
class Abilities:
    """What one kind of server can do. The methods that are named here are those of `EngineAdapter`."""

    takes_ids: bool = False
    """`complete` takes a prompt of ids, and `tokenize` and `detokenize` work."""
    returns_ids: bool = False
    """Every generated token id arrives in `Step.ids`."""
    shows_special_tokens: bool = False
    """When the server is asked to keep the markers in the text, it keeps every other special token too."""
    renders: bool = False
    """`render` works: the server can show the prompt that its chat route would use."""
    constraint: bool = False
    """`complete` obeys `Generation.constraint`."""
    outline: bool = False
    """`complete` uses `Generation.outline` for speculative decoding."""
    json_schema: bool = False
    """`complete` obeys `Generation.json_schema`, from the first token on."""
    grammar: bool = False
    """`complete` obeys `Generation.grammar`, from the first token on."""
    waits_for_reasoning: bool = False
    """The server might start to enforce a schema only once the prompt or the output has closed reasoning."""
    chat: bool = True
    """`chat` works."""
    continues_chat: bool = False
    """`chat` obeys `Conversation.continue_final`."""
    takes_output_so_far: bool = False
    """`chat` obeys `Conversation.output_so_far`, if the conversation has no media."""
    stop_key: str | None = None
    """The field in which the server names the stop string that it matched. If None, `Generation.stop` is not sent."""
    min_tokens_delays_stop: bool = False
    """The server ignores stop strings until it has generated the request's `min_tokens`."""
    takes_cache_salt: bool = False
    """The server shares cached prompts only between requests that have the same `cache_salt`."""


@dataclass(frozen=True, slots=True)
class ModelCard:
    """What a server says about one of its models."""

    id: str
    """The name to ask the server by."""
    context_length: int | None = None
    """In tokens, for the prompt and the output together. None if it is unknown."""
    folder: str | None = None
    """Where the model's tokenizer files can be read on this machine, if anywhere."""
    template: str | None = None
    """The model's chat template, if the server shows it and it is Jinja."""
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """`bos_token` and `eos_token`, which the template needs when there are no tokenizer files to take them from."""
    model_type: str | None = None
    """The architecture, as in `config.json`. It helps to detect the format."""
    renders_tools: bool | None = None
    """Whether the chat route puts `tools` in the prompt. None where the server does not say."""
    reasoning_key: str = "reasoning"
    """The key under which the server's own chat route sends reasoning."""
    raw_obstacle: str | None = None
    """Why this model cannot be served in raw mode, in words for the start-up line. None if it can be."""
    enforced_calls: Literal["strict", "required", "all"] = "strict"
    """The calls on which the server's own chat route enforces the tool's schema.

    `strict` means calls to strict tools. `required` means those, and any call that `tool_choice` requires.
    """
    reply_name: str | None = None
    """The model's name in the server's replies, if that is not `id`."""


@dataclass(frozen=True)
class Sampling:
    """A request's sampling settings. None leaves one at the default of the server's chat route.

    An adapter refuses, by name, a setting that its server lacks.
    """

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
    """Report each token's log-probability, and this many of the likeliest alternatives."""


@dataclass(frozen=True, slots=True)
class Constraint:
    """Tells the bundled engine to let the model reason freely, and then to enforce a grammar.

    On the wire it is the request's `constraint` field, with these keys.
    """

    grammar: str
    """In llguidance's Lark syntax. It never sees a reasoning token, and it alone decides when the model may stop."""
    phase: Literal["undecided", "reasoning", "grammar"] = "grammar"
    """Where the prompt leaves the model. If undecided, the first tokens must open reasoning or start the grammar."""
    openers: Sequence[Sequence[int]] = ()
    """The sequences of token ids that open reasoning."""
    closers: Sequence[Sequence[int]] = ()
    """The sequences of token ids that end reasoning.

    The engine writes the first one itself if the model spends its `budget`, or keeps trying to stop before the grammar.
    """
    budget: int | None = None
    """The reasoning budget, in tokens."""


def thinking_variables(on: bool) -> dict[str, bool]:
    """The template variables that turn reasoning on or off. Templates differ in which name they read."""
    return {"enable_thinking": on, "thinking": on}


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages and tools in the shapes of OpenAI Chat, for a server to render."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    tool_choice: str | Json = "auto"
    """`auto`, `none`, `required`, or OpenAI's object that names one function."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Variables for the chat template."""
    reasoning_effort: str | None = None
    continue_final: bool = False
    """The last message is the assistant's, and the model goes on writing it instead of starting a new one."""
    output_so_far: str | None = None
    """The turn's raw text so far, for a retry. It is put after the rendered prompt, and no template changes it."""
    response_format: Json | None = None
    """For a template that shows the output schema to the model. Nothing is enforced because of it."""

    @property
    def variables(self) -> Json:
        """`template_kwargs` with the effort and `response_format` added, for a renderer that takes only variables."""
        variables = dict(self.template_kwargs)
        if self.response_format:
            variables.setdefault("response_format", self.response_format)
        if (effort := self.reasoning_effort) is None:
            return variables
        return {**thinking_variables(effort != "none"), "reasoning_effort": effort, **variables}

    @property
    def has_media(self) -> bool:
        """Whether a message has an image, audio or a file. Content that is only text is always a string here."""
        return any(isinstance(message.get("content"), list) for message in self.messages)


@dataclass(slots=True)
class ReplyInfo:
    """A server's own headers and extra fields on one choice's reply. An adapter fills it in as the reply arrives.

    `reply`, `choice`, `message` and `usage` hold the extra fields at those four levels of an OpenAI Chat reply.
    """

    headers: Sequence[tuple[str, str]] = ()
    id: str | None = None
    """The id that the server gave its reply."""
    reply: Json = field(default_factory=dict)
    choice: Json = field(default_factory=dict)
    message: Json = field(default_factory=dict)
    usage: Json = field(default_factory=dict)
    reasoning_keys: Collection[str] = ()
    """The keys under which the server sent reasoning."""


@dataclass(frozen=True, slots=True)
class Generation:
    """Everything about one request to the engine, except its prompt or conversation."""

    model: ModelCard
    sampling: Sampling = Sampling()
    stop_ids: Collection[int] = ()
    """Token ids that end the turn, besides those that the server knows for the model."""
    markers: Collection[str] = ()
    """The format's markers. The server must leave them in the text, even if they are special tokens."""
    constraint: Constraint | None = None
    """For the bundled engine. Other servers take `json_schema` or `grammar`, as their `Abilities` say."""
    outline: Json | None = None
    """The fixed text that a call is likely to contain, for drafting. It changes the speed, and never the output."""
    json_schema: Json | None = None
    """A schema that the whole output must meet."""
    grammar: str | None = None
    """A grammar in GBNF, whose start rule is `root`."""
    stop: Sequence[str] = ()
    """The client's stop strings. The adapter leaves a matched one in the text, and the proxy cuts it off."""
    stop_is_final: bool = False
    """Any match of `stop` ends the turn.

    Otherwise a match may turn out to be in reasoning or a call. `stop` is then sent only to a route that returns ids,
    from which the proxy can go on.
    """
    streams: bool = True
    """The proxy needs the output as it is written. If not, the adapter may ask for an unstreamed reply."""
    interval: int = 1
    """How many tokens the server may put in one step, which saves CPU time. Used only where ids come back."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The extra fields of the client's request, such as `priority`. They go on to the server."""
    needs_chat_route: bool = False
    """The request asks for something that only the server's chat route does, such as `echo`.

    The adapter then calls that route as nearly as it can in the way that the client would have.
    """
    headers: Headers = field(default_factory=dict)
    reply_info: ReplyInfo = field(default_factory=ReplyInfo)
    """An output: the adapter fills it in."""

    @property
    def has_our_constraint(self) -> bool:
        return not (self.constraint is None and self.json_schema is None and self.grammar is None)

    @property
    def is_constrained(self) -> bool:
        """Whether any grammar applies: ours, or one in the client's extra fields."""
        return self.has_our_constraint or bool(client_constraint(self.extra))


@dataclass(slots=True)
class Logprob:
    """One generated token's log-probability."""

    token: str
    logprob: float
    top: Sequence[tuple[str, float]] = ()
    """The likeliest tokens at this position, each with its log-probability."""
    token_bytes: Sequence[list[int] | None] = field(default=(), compare=False)
    """The bytes of the token and then of each of `top`, if the server gave them. A token may be half a character."""


@dataclass(slots=True)
class CallPiece:
    """Part of a call that the server parsed itself, exactly as it came."""

    index: int | None
    """The server's number for the call that this piece belongs to."""
    id: str | None
    name: str | None
    arguments: str
    """The next piece of the arguments' JSON text."""
    whole: bool = False
    """This server sends a call only once the model has closed it, so the token limit cannot have cut it off."""


@dataclass(slots=True)
class Step:
    """One event of the engine's stream. It holds any number of tokens."""

    text: str
    ids: Sequence[int] = ()
    """Empty unless the engine `returns_ids`."""
    logprobs: Sequence[Logprob] = ()
    parsed: bool = False
    """The server's own parser may have split the output into `text`, `reasoning` and `calls`. `ids` are still raw."""
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()
    """Pieces of the calls that the server's own parser found."""


@dataclass(slots=True)
class End:
    """The last item of every stream that does not raise. Counts are None where the server gives none."""

    reason: Literal["stop", "length"]
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    stopped_at: str | int | None = None
    """The stop string or token id that ended the generation, if the server says."""
    cut_off_by: str | None = None
    """The server's own finish reason, where `length` stands for another cause, such as `content_filter`."""


Stream = AsyncGenerator[list[Step | End], None]
"""One generation's output. Each list holds what one network read brought. Closing the stream cancels the generation."""


class EngineAdapter(ABC):
    """Our client for one kind of server.

    Every method raises `EngineError`, and nothing else, when the server or the network fails. A method that raises
    `NotImplementedError` here is called only if `abilities` says that it works.
    """

    name: str
    """The server's name in messages and logs."""
    abilities: Abilities

    @abstractmethod
    async def models(self, headers: Headers) -> list[Json]:
        """The entries of `/v1/models`. This must not make the server load a model."""

    @abstractmethod
    async def describe(self, model: str, headers: Headers) -> ModelCard:
        """Ask the server about one model. This may make the server load it."""

    def returns_ids(self, model: ModelCard) -> bool:
        """`Abilities.returns_ids`, for a server on which the answer depends on the model."""
        return self.abilities.returns_ids

    def chat_only(self, fields: Mapping[str, Any]) -> list[str]:
        """The names of a client's extra fields that only `chat` can honour. Raises for one that no route honours."""
        return chat_only_fields(fields)

    @abstractmethod
    def complete(self, prompt: Sequence[int] | str, generation: Generation) -> Stream:
        """Continue a rendered prompt, and return the raw output. The prompt already has its BOS token."""

    @abstractmethod
    def chat(self, conversation: Conversation, generation: Generation) -> Stream:
        """Generate on the chat route, with as little parsing by the server as it allows.

        Output that the server's parser rejects comes back as text, where the server quotes it.
        """

    async def chat_together(self, conversation: Conversation, generations: Sequence[Generation]) -> list[Stream]:
        """`chat` for choices that depend on each other, as in beam search. One request serves them all."""
        raise NotImplementedError

    async def render(self, model: ModelCard, conversation: Conversation, headers: Headers) -> list[int] | str:
        """The prompt that the chat route would use, BOS included: ids if the engine `takes_ids`, else text."""
        raise NotImplementedError

    def function_as_rendered(self, function: Json) -> Json:
        """A tool's `function` as the server hands it to the template. Some servers add or reorder keys."""
        return function

    async def tokenize(self, model: ModelCard, text: str, headers: Headers) -> list[int]:
        """Special tokens in `text` become their ids. No BOS or other token is added."""
        raise NotImplementedError

    async def detokenize(self, model: ModelCard, ids: Sequence[int], headers: Headers) -> str:
        """Special tokens are kept in the text."""
        raise NotImplementedError
