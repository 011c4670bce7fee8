"""The kinds of server that we know, and how each is recognised. No request made here loads a model or generates."""

import asyncio
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from engine_adapter.contract import Headers
from engine_adapter.errors import UPSTREAM_TIMEOUT, UPSTREAM_UNREACHABLE, EngineError
from engine_adapter.json_text import Json
from engine_adapter.servers.bundled import Bundled
from engine_adapter.servers.catalog import Catalog, OpenCatalog
from engine_adapter.servers.dynamo import Dynamo
from engine_adapter.servers.generic import GenericAdapter
from engine_adapter.servers.litellm import LiteLlm, LiteLlmCatalog
from engine_adapter.servers.llama_swap import LlamaSwap, LlamaSwapCatalog
from engine_adapter.servers.llamacpp import LlamaCpp
from engine_adapter.servers.mlx import Mlx, MlxCatalog
from engine_adapter.servers.ollama import Ollama, OllamaCatalog
from engine_adapter.servers.ovms import Ovms
from engine_adapter.servers.sglang import Sglang, SglangCatalog
from engine_adapter.servers.tensorrt import TensorRt
from engine_adapter.servers.vllm import Vllm, VllmCatalog
from engine_adapter.wire.transport import Transport


@dataclass(frozen=True, slots=True)
class UpstreamKind:
    """One kind of server: its adapter, how to recognise it, and how to check on it."""

    adapter: type[GenericAdapter]
    catalog: type[Catalog] = Catalog
    owners: Collection[str] = ()
    """The values that the server gives as `owned_by` in its list of models."""
    signature: tuple[str, bytes] | None = None
    """For when `owners` does not tell: a route to GET, and a regex that only this server's answer matches."""
    confirming_route: str | None = None
    """For a `signature` that other servers imitate: a route that they lack. A model's name is POSTed to it."""
    health_routes: Sequence[str] = ("/health",)
    """The first of these routes that the server has says whether it is ready."""
    key_guards_only_posts: bool = False
    """The server's key protects no GET route, so a caller's key is checked with an empty POST."""


UNKNOWN = UpstreamKind(GenericAdapter, OpenCatalog, health_routes=("/ready", "/health"))

KINDS = {
    "vllm": UpstreamKind(Vllm, VllmCatalog, owners={"vllm", "vllm-frontend-rs"}),
    # SGLang's /health generates a token, and LiteLLM's calls every model.
    "sglang": UpstreamKind(Sglang, SglangCatalog, owners={"sglang"}, health_routes=("/ready",)),
    "litellm": UpstreamKind(
        LiteLlm, LiteLlmCatalog, signature=("/health/liveliness", rb"I'm alive!"), health_routes=("/health/readiness",)
    ),
    "llama.cpp": UpstreamKind(LlamaCpp, owners={"llamacpp"}),
    "llama-swap": UpstreamKind(
        LlamaSwap, LlamaSwapCatalog, owners={"llama-swap"}, signature=("/running", rb'^{"running"')
    ),
    "ollama": UpstreamKind(
        Ollama, OllamaCatalog, signature=("/api/version", rb'"version"'), confirming_route="/api/show"
    ),
    "ovms": UpstreamKind(
        Ovms, owners={"OVMS"}, signature=("/v2", rb"OpenVINO Model Server"), key_guards_only_posts=True
    ),
    "tensorrt-llm": UpstreamKind(TensorRt, owners={"tensorrt_llm"}),
    "dynamo": UpstreamKind(Dynamo, signature=("/live", rb"Service is live")),
    # mlx-lm takes the rest of this path as a filter on its list.
    "mlx-lm": UpstreamKind(
        Mlx, MlxCatalog, signature=("/v1/models/-", rb'^{"object": "list", "data": \[(?!.*"owned_by")')
    ),
    "tokensieve": UpstreamKind(Bundled, owners={"tokensieve"}),
    "other": UNKNOWN,
}
"""The keys are the names that `--upstream-kind` takes. If several kinds match a server, the first wins."""


async def identify(transport: Transport, entries: list[Json], headers: Headers) -> UpstreamKind:
    """The server's kind, from the owners in its list of models or else from each kind's `signature`."""
    for kind in KINDS.values():
        if entries and all(str(entry.get("owned_by")) in kind.owners for entry in entries):
            return kind

    async def answer(path: str, body: Json | None = None) -> bytes | None:
        """The body of the route's answer, or None if the server has no such route."""
        try:
            return await transport.fetch(path, headers, body, seconds=transport.timeouts.connect)
        except EngineError as error:
            if error.code in (UPSTREAM_TIMEOUT, UPSTREAM_UNREACHABLE):
                raise  # A server that did not answer must not be remembered as an unknown kind.
            return b"" if error.status == 500 else None  # A route that fails does exist.

    async def fits(kind: UpstreamKind) -> bool:
        if kind.signature is None:
            return False
        route, pattern = kind.signature
        if not re.search(pattern, await answer(route) or b""):
            return False
        if kind.confirming_route and entries:
            return await answer(kind.confirming_route, {"model": entries[0]["id"]}) is not None
        return True

    matches = await asyncio.gather(*map(fits, KINDS.values()))
    return next((kind for kind, is_match in zip(KINDS.values(), matches, strict=True) if is_match), UNKNOWN)
