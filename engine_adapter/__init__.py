"""One contract for every decode engine, an adapter for each server, and the bundled engine.

Read `contract` first. `upstream` finds the adapter and the model for a request, `servers/` has the adapters, `wire/`
has their HTTP, and `local/` is the bundled engine. The other modules are small helpers that the proxy uses too.

This is the package's public face. The proxy imports only from here, which `make lint` checks.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from engine_adapter.contract import (
    CallPiece,
    Constraint,
    Conversation,
    End,
    EngineAdapter,
    Generation,
    Headers,
    Logprob,
    ModelCard,
    ReplyInfo,
    Sampling,
    Step,
    Stream,
    thinking_variables,
)
from engine_adapter.detokenizer import MAX_HELD_TOKENS, PARTIAL_CHARACTER, IncrementalDetokenizer, TokenDecoder
from engine_adapter.errors import (
    CONTEXT_LENGTH_EXCEEDED,
    UPSTREAM_ERROR,
    UPSTREAM_TIMEOUT,
    UPSTREAM_UNREACHABLE,
    ApiError,
    EngineError,
)
from engine_adapter.extra_fields import (
    CONSTRAINT_FIELDS,
    HANDOVER_FIELDS,
    PREFILL_FIELDS,
    Fields,
    client_constraint,
    for_one_generation,
    is_handed_over,
    without,
    without_none,
)
from engine_adapter.json_text import (
    Json,
    NestedTooDeeply,
    as_utf8,
    dumps,
    loads,
    loads_exactly,
    loads_utf8,
    same_json,
    verbatim_json,
)
from engine_adapter.listener import listen
from engine_adapter.local.options import EngineOptions
from engine_adapter.machine import container_memory, physical_memory, resident_memory
from engine_adapter.model_list import base_models, listed_entry
from engine_adapter.salt import SALT_HEADER, salted
from engine_adapter.wire.error_replies import error_from_json, error_from_response
from engine_adapter.wire.event_splitter import EventSplitter
from engine_adapter.wire.limits import MAX_EVENT_BYTES, MAX_HEADER_BYTES
from engine_adapter.wire.readers import text_of

if TYPE_CHECKING:
    from engine_adapter.local.serve import serve_engine
    from engine_adapter.local.supervisor import Supervisor
    from engine_adapter.upstream import ServedModel, Upstream
    from engine_adapter.wire.fast_path import ChunkFastPath
    from engine_adapter.wire.timeouts import Timeouts, Watchdog
else:
    # These load aiohttp or asyncio, which would double the time of `tokensieve --help`. Each is imported at first use.
    _LAZY = {
        "serve_engine": "engine_adapter.local.serve",
        "Supervisor": "engine_adapter.local.supervisor",
        "ServedModel": "engine_adapter.upstream",
        "Upstream": "engine_adapter.upstream",
        "ChunkFastPath": "engine_adapter.wire.fast_path",
        "Timeouts": "engine_adapter.wire.timeouts",
        "Watchdog": "engine_adapter.wire.timeouts",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(name)
        return getattr(import_module(_LAZY[name]), name)


__all__ = [
    "CONSTRAINT_FIELDS",
    "CONTEXT_LENGTH_EXCEEDED",
    "HANDOVER_FIELDS",
    "MAX_EVENT_BYTES",
    "MAX_HEADER_BYTES",
    "MAX_HELD_TOKENS",
    "PARTIAL_CHARACTER",
    "PREFILL_FIELDS",
    "SALT_HEADER",
    "UPSTREAM_ERROR",
    "UPSTREAM_TIMEOUT",
    "UPSTREAM_UNREACHABLE",
    "ApiError",
    "CallPiece",
    "ChunkFastPath",
    "Constraint",
    "Conversation",
    "End",
    "EngineAdapter",
    "EngineError",
    "EngineOptions",
    "EventSplitter",
    "Fields",
    "Generation",
    "Headers",
    "IncrementalDetokenizer",
    "Json",
    "Logprob",
    "ModelCard",
    "NestedTooDeeply",
    "ReplyInfo",
    "Sampling",
    "ServedModel",
    "Step",
    "Stream",
    "Supervisor",
    "Timeouts",
    "TokenDecoder",
    "Upstream",
    "Watchdog",
    "as_utf8",
    "base_models",
    "client_constraint",
    "container_memory",
    "dumps",
    "error_from_json",
    "error_from_response",
    "for_one_generation",
    "is_handed_over",
    "listed_entry",
    "listen",
    "loads",
    "loads_exactly",
    "loads_utf8",
    "physical_memory",
    "resident_memory",
    "salted",
    "same_json",
    "serve_engine",
    "text_of",
    "thinking_variables",
    "verbatim_json",
    "without",
    "without_none",
]
