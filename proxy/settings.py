"""Every setting, declared once. The flags, the environment variables and docs/settings.md are made from this."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from engine_adapter import EngineOptions


def _json_text(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"expected a JSON object. {error}") from None


def template_file(path: Path) -> Path:
    """Refuse a file that is no chat template. Any text renders as Jinja, so it would give a wrong prompt in silence."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save it as UTF-8") from None
    if re.match(r'\s*{\s*"', text) and '"chat_template"' in text:
        raise ValueError(f"{path} is JSON. Save the text of its chat_template in a file of its own")
    if "{{" not in text:
        raise ValueError(f"{path} holds no Jinja template")
    return path


def _http_url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query or url.fragment:
        raise ValueError("expected a URL such as http://127.0.0.1:8000")
    if url.username is not None:
        raise ValueError("credentials in the URL are not sent; use --upstream-key")
    if route := re.search(r"/v1(/(?:chat/completions|completions|responses|messages|models))/?$", url.path):
        raise ValueError(f"expected the server's base URL: leave out {route[1]}")
    return text.rstrip("/")


def _origin(text: str) -> str:
    url = urlsplit(text)
    if text != "*" and (not url.scheme or not url.netloc or url.path.strip("/")):
        raise ValueError("expected an origin such as https://chat.example.com, or *")
    return text.rstrip("/").lower()


def _key(text: str) -> str:
    key = text.strip()
    if not key or not key.isascii() or not key.isprintable():
        raise ValueError("a key must be printable ASCII, and not empty")
    return key


def _route(text: str) -> str:
    if not text.startswith("/") or "{" in text or "}" in text:
        raise ValueError("expected a path such as /tokenize")
    return text


def _store(text: str) -> str:
    url = urlsplit(text)
    if text not in ("memory", "off") and (url.scheme not in ("redis", "rediss", "unix") or url.port == 0):
        raise ValueError("expected memory, off or a URL such as redis://127.0.0.1:6379")
    return text


class FormatName(str):
    """A format's name or path. A file is read once, here, so that a later edit cannot fail a running server."""

    def __init__(self, name_or_path: str) -> None:
        from parsers import named_format  # not at the top, to keep --help quick

        self.declaration = named_format(name_or_path)


ApiKey = Annotated[str, AfterValidator(_key)]
Size = Annotated[ByteSize, Field(gt=0)]
ServerKind = Literal[
    "auto", "vllm", "sglang", "llama.cpp", "llama-swap", "ollama", "ovms", "tensorrt-llm", "dynamo", "mlx-lm",
    "litellm", "tokensieve", "other",
]  # fmt: skip
MIB = 2**20


# Each group's docstring is its heading in `--help` and in docs/settings.md.


class Listening(BaseModel):
    """Listening"""

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8080, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")


class Access(BaseModel):
    """Access"""

    api_key: list[ApiKey] = Field(
        [], repr=False, description="A key that callers must send, on every route but the health checks and metrics."
    )
    allow_origin: list[Annotated[str, AfterValidator(_origin)]] = Field(
        [], description="A web origin whose pages may call us; * allows all. Other browser requests are refused."
    )


class ExistingServer(BaseModel):
    """An existing server"""

    upstream: Annotated[str, AfterValidator(_http_url)] | None = Field(
        None, description="URL of an inference server, with or without /v1. Without it, the bundled engine runs."
    )
    shadow: bool = Field(
        False, description="Relay every request and the server's own reply untouched, and only count the faults."
    )
    upstream_key: ApiKey | None = Field(
        None,
        repr=False,
        description="The upstream's key, for discovery. With --api-key, it also replaces callers' credentials.",
    )
    upstream_kind: ServerKind = Field(
        "auto", description="The kind of server, where it is not recognised or is taken for another."
    )
    mode: Literal["auto", "raw", "chat"] = Field(
        "auto", description="raw sends a rendered prompt; chat uses the server's chat route; auto prefers raw."
    )
    tokenizer: str | None = Field(
        None,
        description="The model's tokenizer, as a Hugging Face id or a folder, where it cannot be discovered. "
        "If the server has several models, --model says whose it is.",
    )
    render: Literal["auto", "server"] = Field(
        "auto", description="auto renders long prompts here, and checks each new message against the server's renderer."
    )
    pacing: Literal["auto", "off"] = Field(
        "auto", description="auto asks the server for several tokens in an event where no client can tell."
    )
    pass_route: list[Annotated[str, AfterValidator(_route)]] = Field(
        [], description="A further path to pass to the upstream untouched."
    )
    connect_timeout: PositiveFloat = Field(10, description="Seconds to connect to the engine.")
    first_token_timeout: PositiveFloat = Field(900, description="Seconds to the first token: queue and prefill.")
    stall_timeout: PositiveFloat = Field(300, description="Seconds between tokens.")


class Parsing(BaseModel):
    """Prompts and parsing"""

    format: Annotated[str, AfterValidator(lambda text: FormatName(text))] | None = Field(
        None,
        description="The model's output format: a name from `tokensieve formats`, or a TOML file. "
        "By default it is detected.",
    )
    chat_template: Annotated[Path, AfterValidator(template_file)] | None = Field(
        None, description="A Jinja file to use in place of the model's template."
    )
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_json_text)] = Field(
        {}, description="Default template variables, as a JSON object."
    )
    stream_arguments: bool = Field(
        False, description="Stream a call's arguments as they are written, instead of sending the call once complete."
    )
    strict_tools: bool = Field(
        False, description="Hold every tool to its schema: a call that breaks it is generated again under a grammar."
    )
    reasoning_key: Literal["reasoning", "reasoning_content"] | None = Field(
        None, description="The Chat field that carries reasoning. By default, the one that the upstream uses."
    )
    keep_alive: PositiveFloat = Field(10, description="Seconds of silence in a stream before a keep-alive event.")


class Storing(BaseModel):
    """Stored responses"""

    store: Annotated[str, AfterValidator(_store)] = Field(
        "memory",
        repr=False,
        description="Where Responses are kept: memory, off, or a redis:// URL that replicas share.",
    )
    store_max_bytes: Size = Field(ByteSize(128 * MIB), description="The most that the memory store holds.")
    store_ttl: PositiveInt = Field(86_400, description="Seconds that a stored response is kept.")


class Limits(BaseModel):
    """Limits"""

    max_requests: PositiveInt = Field(4096, description="The most requests in progress at once.")
    max_memory: Size | None = Field(
        None,
        description="The memory to stay within, for all workers together. By default it is the container's limit. "
        "With a bundled engine or with no limit, it is a quarter of what there is.",
    )
    max_body_bytes: Size = Field(ByteSize(32 * MIB), description="The largest request body.")
    max_depth: PositiveInt = Field(128, le=200, description="The deepest nesting of JSON in a request.")
    max_values: PositiveInt = Field(2_000_000, description="The most JSON values in a request.")
    max_messages: PositiveInt = Field(50_000, description="The most messages or input items in a request.")
    max_tools: PositiveInt = Field(1024, description="The most tools in a request.")
    max_schema_bytes: Size = Field(ByteSize(MIB), description="The largest JSON schema in a request.")
    max_choices: PositiveInt = Field(128, description="The largest n.")
    max_held_chars: PositiveInt = Field(8_000_000, description="The most output held back while a call is written.")
    client_timeout: PositiveFloat = Field(
        600, description="Seconds that a client may take to send its body, or go without reading any of its reply."
    )
    idle_timeout: PositiveFloat = Field(
        620, description="Seconds that a connection may stay open with no request. Keep it above a load balancer's."
    )
    max_event_bytes: Size = Field(ByteSize(16 * MIB), description="The largest event in the engine's stream.")


class Operating(BaseModel):
    """Operation"""

    config: Path | None = Field(None, description="A TOML file of settings, with a table for each model to serve.")
    workers: PositiveInt = Field(1, le=256, description="Processes that serve requests. Each can use one core.")
    drain_delay: NonNegativeFloat = Field(
        0, description="Seconds after SIGTERM in which readiness fails but new requests are still served."
    )
    grace_period: NonNegativeFloat = Field(25, description="Seconds that running requests then get to finish.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least severe lines to log; requests are logged at info."
    )
    capture: Path | None = Field(
        None, description="A folder in which to record each request's prompt, raw output and result."
    )
    capture_only_faults: bool = Field(False, description="Record only the requests in which something went wrong.")
    capture_max_bytes: Size = Field(ByteSize(256 * MIB), description="Past this, the oldest captures are deleted.")


class Settings(Operating, Limits, Storing, EngineOptions, Parsing, ExistingServer, Access, Listening):
    """All of `tokensieve serve`'s settings. Pydantic lists inherited fields from the last base to the first."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    # Only a config file sets these.
    models: list["Settings"] = Field([], exclude=True)
    name: str | None = Field(None, exclude=True)
    aliases: list[Annotated[str, Field(min_length=1)]] = Field([], exclude=True)

    @property
    def backends(self) -> list["Settings"]:
        """The settings of each model in the config file, or else these alone."""
        return self.models or [self]

    @property
    def upstream_model(self) -> str | None:
        """The upstream's model that the operator has named."""
        return self.model if self.upstream and "model" in self.model_fields_set else None

    @property
    def lends_upstream_key(self) -> bool:
        """Whether callers authenticate with our keys, and reach the upstream under the operator's."""
        return bool(self.api_key and self.upstream_key)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.workers > 1 and self.store == "memory" and self.name is None:
            raise ValueError(
                "--workers cannot share the memory store, so a stored response would be found only by chance. "
                "Add --store redis://HOST, or --store off if no client uses previous_response_id"
            )
        if self.upstream or self.models:
            return self
        if self.mode == "chat":
            raise ValueError("--mode chat needs --upstream: the bundled engine has no chat route")
        if self.shadow:
            raise ValueError("--shadow needs --upstream: it relays that server's own replies")
        if self.upstream_kind != "auto":
            raise ValueError("--upstream-kind needs --upstream")
        return self
