"""OpenTelemetry: a span for each request and each generation, by the GenAI conventions. No span holds any content.

The standard `OTEL_*` variables turn it on. Without them nothing is imported, and logs still carry a caller's trace id.
"""

import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from engine_adapter import Headers, without_none
from proxy.errors import ApiError

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

log = logging.getLogger(__name__)

TRACE_ID: ContextVar[str | None] = ContextVar("trace_id", default=None)

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-")
_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_FLUSH_SECONDS = 2.0
_tracer: "Tracer | None" = None


@contextmanager
def exporting() -> Iterator[None]:
    """Export spans while this context is open, if the environment asks for that."""
    global _tracer
    if not (exporters := _exporters()):
        yield
        return
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    is_named = not str(Resource.create().attributes["service.name"]).startswith("unknown_service")
    resource = Resource.create({} if is_named else {"service.name": "tokensieve"})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    _tracer = provider.get_tracer("tokensieve")
    try:
        yield
    finally:
        _tracer = None
        # A collector that is down must not hold up our exit.
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _exporters() -> list[Any]:
    def variable(name: str) -> str:
        """The variable for traces wins over the general one."""
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")

    names = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if variable("ENDPOINT") else "none")
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    exporters = []
    for name in {name.strip().lower() for name in names.split(",")} - {"none"}:
        protocol = variable("PROTOCOL").strip() or "http/protobuf"
        wanted = _EXPORTERS.get(protocol, protocol) if name == "otlp" else name
        found = [entry.load()() for entry in entry_points(group="opentelemetry_traces_exporter", name=wanted)]
        if not found:
            # A cluster may set these variables in every pod, so this must not stop us.
            log.warning("There is no trace exporter %r. Install tokensieve[otel], and check OTEL_*.", wanted)
        exporters += found
    return exporters


class Trace:
    """A handle on one span. With tracing off, its methods do nothing."""

    def __init__(self, span: "Span | None" = None) -> None:
        self._span = span
        self.is_recording = span is not None and span.is_recording()

    def set(self, attributes: Mapping[str, Any]) -> None:
        if self._span:
            self._span.set_attributes(without_none(**attributes))

    def fail(self, kind: str) -> None:
        """An error's message may quote the conversation, so only its kind is kept."""
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute("error.type", kind)
            self._span.set_status(StatusCode.ERROR)


@contextmanager
def request_span(name: str, headers: Headers) -> Iterator[Trace]:
    """The span of a request that we serve. It continues the caller's trace."""
    if _tracer is None:
        found = _TRACEPARENT.match(headers.get("traceparent", ""))
        TRACE_ID.set(found[1] if found else None)
        yield Trace()
        return
    from opentelemetry.propagate import extract
    from opentelemetry.trace import SpanKind

    with _tracer.start_as_current_span(
        name, extract(headers), SpanKind.SERVER, record_exception=False, set_status_on_exception=False
    ) as span:
        TRACE_ID.set(f"{span.get_span_context().trace_id:032x}")
        yield Trace(span)


@contextmanager
def client_span(name: str) -> Iterator[Trace]:
    """The span of a request that we send to the engine."""
    if _tracer is None:
        yield Trace()
        return
    from opentelemetry.trace import SpanKind

    with _tracer.start_as_current_span(
        name, kind=SpanKind.CLIENT, record_exception=False, set_status_on_exception=False
    ) as span:
        try:
            yield (trace := Trace(span))
        except Exception as error:
            trace.fail(str(error.status) if isinstance(error, ApiError) else type(error).__name__)
            raise


def propagated(headers: Headers) -> Headers:
    """The headers with our current span added, so that it becomes the parent of the upstream's spans."""
    if _tracer is None:
        return headers
    from opentelemetry.propagate import inject

    inject(ours := dict(headers))
    return ours
