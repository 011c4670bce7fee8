"""The kinds of server that we know, and how each is recognised. No question asked here loads a model or generates."""

import asyncio
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from engine_adapter.catalog import Catalog, OpenCatalog, SglangCatalog, VllmCatalog
from engine_adapter.contract import Headers
from engine_adapter.errors import UPSTREAM_TIMEOUT, UPSTREAM_UNREACHABLE, EngineError
from engine_adapter.json_text import Json
from engine_adapter.servers.bundled import Bundled
from engine_adapter.servers.dynamo import Dynamo
from engine_adapter.servers.generic import Generic
from engine_adapter.servers.litellm import LiteLlm, LiteLlmCatalog
from engine_adapter.servers.llama_swap import LlamaSwap, LlamaSwapCatalog
from engine_adapter.servers.llamacpp import LlamaCpp
from engine_adapter.servers.mlx import Mlx, MlxCatalog
from engine_adapter.servers.ollama import Ollama, OllamaCatalog
from engine_adapter.servers.ovms import Ovms
from engine_adapter.servers.sglang import Sglang
from engine_adapter.servers.tensorrt import TensorRt
from engine_adapter.servers.vllm import Vllm
from engine_adapter.wire.transport import Transport


@dataclass(frozen=True, slots=True)
class Kind:
    adapter: type[Generic]
    catalog: type[Catalog] = Catalog
    owners: Collection[str] = ()
    """What it gives as `owned_by` in its list of models."""
    sign: tuple[str, bytes] | None = None
    """Where the owner does not tell: a route, and a pattern that its answer matches."""
    confirming_route: str | None = None
    """For a sign that other servers imitate: a route that takes a model's name, and that they lack."""
    health_routes: Sequence[str] = ("/health",)
    """The first that the server has says whether it is ready."""
    locks_only_posts: bool = False
    """Its key protects no route that can be read."""


UNKNOWN = Kind(Generic, OpenCatalog, health_routes=("/ready", "/health"))

KINDS = {
    "vllm": Kind(Vllm, VllmCatalog, owners={"vllm", "vllm-frontend-rs"}),
    # SGLang's /health generates a token, and LiteLLM's calls every model.
    "sglang": Kind(Sglang, SglangCatalog, owners={"sglang"}, health_routes=("/ready",)),
    "litellm": Kind(
        LiteLlm, LiteLlmCatalog, sign=("/health/liveliness", rb"I'm alive!"), health_routes=("/health/readiness",)
    ),
    "llama.cpp": Kind(LlamaCpp, owners={"llamacpp"}),
    "llama-swap": Kind(LlamaSwap, LlamaSwapCatalog, owners={"llama-swap"}, sign=("/running", rb'^{"running"')),
    "ollama": Kind(Ollama, OllamaCatalog, sign=("/api/version", rb'"version"'), confirming_route="/api/show"),
    "ovms": Kind(Ovms, owners={"OVMS"}, sign=("/v2", rb"OpenVINO Model Server"), locks_only_posts=True),
    "tensorrt-llm": Kind(TensorRt, owners={"tensorrt_llm"}),
    "dynamo": Kind(Dynamo, sign=("/live", rb"Service is live")),
    # mlx-lm takes the rest of this path as a filter on its list.
    "mlx-lm": Kind(Mlx, MlxCatalog, sign=("/v1/models/-", rb'^{"object": "list", "data": \[(?!.*"owned_by")')),
    "tokensieve": Kind(Bundled, owners={"tokensieve"}),
    "other": UNKNOWN,
}
"""By the names that `--upstream-kind` takes."""


async def identify(transport: Transport, entries: list[Json], headers: Headers) -> Kind:
    for kind in KINDS.values():
        if entries and all(str(entry.get("owned_by")) in kind.owners for entry in entries):
            return kind

    async def answer(path: str, body: Json | None = None) -> bytes | None:
        """None if there is no such route."""
        try:
            return await transport.fetch(path, headers, body, seconds=transport.timeouts.connect)
        except EngineError as error:
            if error.code in (UPSTREAM_TIMEOUT, UPSTREAM_UNREACHABLE):
                raise  # Silence must not be remembered as a no.
            return b"" if error.status == 500 else None

    async def fits(kind: Kind) -> bool:
        if kind.sign is None or not re.search(kind.sign[1], await answer(kind.sign[0]) or b""):
            return False
        if kind.confirming_route and entries:
            return await answer(kind.confirming_route, {"model": entries[0]["id"]}) is not None
        return True

    verdicts = await asyncio.gather(*map(fits, KINDS.values()))
    return next((kind for kind, verdict in zip(KINDS.values(), verdicts, strict=True) if verdict), UNKNOWN)
