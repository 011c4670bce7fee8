"""Where requests go. Flags give one backend, which takes every name. A config file gives one for each of its models."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping

from engine_adapter import Headers, Json, Timeouts, Upstream
from proxy.budget import reserve
from proxy.dialects.request_objects import quoted
from proxy.errors import ApiError
from proxy.gateway import Gateway
from proxy.settings import Settings

log = logging.getLogger(__name__)

_RETRY_SECONDS, _ENGINE_POLL_SECONDS = 0.5, 0.05
_NEEDS_A_KEY = "The upstream refused access at discovery. Give its key with --upstream-key."


def connect(settings: Settings, engine_socket: str | None = None) -> Upstream:
    return Upstream(
        settings.upstream or "http://engine",
        key=settings.upstream_key,
        socket=engine_socket,
        timeouts=Timeouts(settings.connect_timeout, settings.first_token_timeout, settings.stall_timeout),
        context_length=settings.context_length,
        max_event_bytes=settings.max_event_bytes,
        kind=settings.upstream_kind,
        reserve=reserve,
    )


class Backend:
    """An upstream or a bundled engine, with the settings under which we use it."""

    def __init__(
        self,
        settings: Settings,
        engine_socket: str | None,
        on_discovery: Callable[[], None],
        sibling: "Backend | None" = None,
    ) -> None:
        self.settings, self.name = settings, settings.name
        self.upstream: Upstream = sibling.upstream if sibling else connect(settings, engine_socket)
        self.gateway: Gateway = Gateway(self.upstream, settings, on_discovery, sibling.gateway if sibling else None)
        self.opened = asyncio.Event()
        """Requests that arrive while the model loads wait for this."""
        self._is_discovered = False
        self._context_length: int | None = None

    def headers(self, caller_headers: Headers) -> Headers:
        """The headers for the upstream. If callers authenticate with our keys, the upstream's own key replaces them."""
        if not self.settings.lends_upstream_key:
            return caller_headers
        others = {name: value for name, value in caller_headers.items() if name != "x-api-key"}
        return others | {"authorization": f"Bearer {self.settings.upstream_key}"}

    def model_for(self, requested: str | None) -> str | None:
        """The name to ask the upstream for."""
        return requested if self.name is None else self.settings.upstream_model or self.name

    async def open(self) -> None:
        """Load local files, and wait for a bundled engine. Raises on a bad file, or a model that it cannot serve."""
        await self.gateway.load_local()
        if not self.settings.upstream:
            while not await self.upstream.ready():  # noqa: ASYNC110 (another process may have started the engine)
                await asyncio.sleep(_ENGINE_POLL_SECONDS)
            await self._warm_up()
        self.opened.set()

    async def discover(self) -> None:
        """Try until the upstream answers, saying once for each cause why it does not."""
        await self.opened.wait()
        last_complaint = None
        while True:
            try:
                await self._warm_up()
            except Exception as error:
                refused = isinstance(error, ApiError) and error.status in (401, 403)
                cause = error.message if isinstance(error, ApiError) else f"discovery failed ({type(error).__name__})"
                complaint = _NEEDS_A_KEY if refused else f"Waiting for the upstream: {cause}"
                if complaint != last_complaint:
                    last_complaint, fields = complaint, {"model": self.name} if self.name else {}
                    log.warning("%s", complaint, exc_info=not isinstance(error, ApiError), extra={"fields": fields})
                # If access is refused and we have no keys, stop here: the first caller's key will do the discovery.
                if not refused or self.settings.api_key or self.settings.upstream_key:
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
            self._is_discovered = True
            return

    async def status(self) -> str:
        if not self._is_discovered:
            return "waiting for the engine"
        return "ok" if await self.upstream.ready() else "the engine is not ready"

    def entries(self) -> list[Json]:
        """This backend's entries in `/v1/models`, under the names that the config file gives it."""
        entry = {"object": "model", "created": 0, "owned_by": "system", "max_model_len": self._context_length}
        return [{"id": name, **entry} for name in (self.name, *self.settings.aliases)]

    async def close(self) -> None:
        await self.gateway.close()
        await self.upstream.close()

    async def _warm_up(self) -> None:
        card = await self.gateway.warm_up(self.model_for(None))
        self._context_length = card.context_length if card else None


def _differ_only_in_name(one: Settings, other: Settings) -> bool:
    """True for the config tables of a model and its LoRA adapter. Not with a tokenizer, which is one table's own."""
    names = {"name": None, "aliases": (), "model": None}
    is_alike = dict(one) | names == dict(other) | names
    return is_alike and bool(one.upstream) and not one.tokenizer


class Backends:
    """Finds the backend for the name in a request."""

    def __init__(self, settings: Settings, sockets: Mapping[str | None, str], on_discovery: Callable[[], None]) -> None:
        """`sockets` are those of the bundled engines, by the model's name."""
        self._all: list[Backend] = []
        for each in settings.backends:
            sibling = next((other for other in self._all if _differ_only_in_name(each, other.settings)), None)
            self._all.append(Backend(each, sockets.get(each.name), on_discovery, sibling))
        self._named = {name: backend for backend in self._all for name in (backend.name, *backend.settings.aliases)}
        self.only = self._all[0] if len(self._all) == 1 else None

    def __iter__(self) -> Iterator[Backend]:
        return iter(self._all)

    async def find(self, model: str | None) -> Backend:
        if not (backend := self.only or self._named.get(model)):
            if not model:
                raise ApiError(400, "Several models are served, so `model` must name one.", param="model")
            message = f"The model {quoted(model)} does not exist. /v1/models lists those that do."
            raise ApiError(404, message, code="model_not_found", param="model")
        await backend.opened.wait()
        return backend

    async def models(self, caller_headers: Headers) -> list[Json]:
        """A config file's models are listed from the file, so that no caller's key goes to another model's server."""
        if self.only and self.only.name is None:
            backend = await self.find(None)
            return await backend.upstream.models(backend.headers(caller_headers))
        return [entry for backend in self for entry in backend.entries()]

    async def close(self) -> None:
        for backend in self:
            await backend.close()
