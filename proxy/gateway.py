"""From a request to a job: find the model, check the request against it, and build the prompt."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import replace
from typing import TypeVar

from engine_adapter import (
    PREFILL,
    EngineError,
    Headers,
    Json,
    ModelCard,
    ServedModel,
    Upstream,
    base_models,
    is_handed_over,
    listed_entry,
    own_constraint,
    without,
)
from proxy.discovery import Discovery
from proxy.errors import ApiError
from proxy.extensions import Extensions
from proxy.job import Job
from proxy.model import Model
from proxy.offload import offloaded
from proxy.prompting.files import ModelFiles, files_in, load_files
from proxy.prompting.prompt import build_conversation, build_prompt, has_media
from proxy.prompting.renderers import LocalRenderer
from proxy.request import Request
from proxy.settings import Settings
from proxy.turns.chat_source import ChatSource
from proxy.turns.policy import Policy
from proxy.turns.raw_source import RawSource
from proxy.turns.source import Source

__all__ = ["Gateway", "Job"]

log = logging.getLogger(__name__)

T = TypeVar("T")
_TOO_FEW_TO_REASON = 16


class Gateway:
    def __init__(
        self,
        upstream: Upstream,
        settings: Settings,
        on_discovery: Callable[[], None] = lambda: None,
        twin: "Gateway | None" = None,
    ) -> None:
        """A `twin` has the same upstream and settings under another name, and shares what is discovered."""
        self._upstream, self._settings, self._on_discovery = upstream, settings, on_discovery
        self._files: ModelFiles | None = None
        self._owner_of_files = settings.upstream_model
        """The model that `--tokenizer` belongs to: the one that the operator named, or the server's only one."""
        # A table with a tokenizer and no `model` gets its own name as that, only to say whose the tokenizer is.
        is_implied = settings.tokenizer and settings.upstream_model == settings.name
        self._has_a_named_model = bool(settings.name and settings.upstream_model and not is_implied)
        self._template: str | None = None
        self._models: dict[str, tuple[ModelCard, asyncio.Task[Model]]] = twin._models if twin else {}

    async def load_local(self) -> None:
        """Read the tokenizer and the template that the operator named."""
        settings = self._settings
        if settings.chat_template and self._template is None:
            self._template = await asyncio.to_thread(settings.chat_template.read_text, "utf-8-sig")
            await asyncio.to_thread(LocalRenderer.study, self._template, None, settings.chat_template_kwargs)
        if settings.tokenizer and self._files is None:
            self._files = await asyncio.to_thread(load_files, settings.tokenizer, settings.trust_remote_code)

    async def warm_up(self, name: str | None = None) -> ModelCard | None:
        """Discover the model now, unless that could load one that nobody wants, or one in place of another."""
        headers = self._upstream.transport.own_headers
        entries = await self._upstream.models(headers)
        is_one_of_many = self._settings.name and len(set(base_models(entries).values())) > 1
        if (name and not is_one_of_many) or len(entries) == 1:
            return (await self.model(name, headers)).card
        if entries and self._settings.tokenizer:
            self._takes_our_files(entries[0]["id"], entries)
        return None

    async def choose(self, name: str | None, headers: Headers) -> ServedModel:
        """No other model stands in for one that a config file names, since the reply would hide that."""
        choice = await self._upstream.choose(name, headers)
        if self._has_a_named_model and name and choice.name != name and not listed_entry(name, choice.entries):
            message = f"The upstream of {self._settings.name} does not serve {name}."
            raise ApiError(404, message, code="model_not_found", param="model")
        return choice

    async def prepare(self, request: Request, headers: Headers) -> Job:
        policy = await self._policy(request)
        model = await self.model(request.model, headers)
        policy.check_against(model.format)
        extensions = Extensions.read(request.extra)
        chat_only = model.engine.chat_only(without(request.extra, *(PREFILL if request.prefill else ())))
        verbatim = bool(chat_only) or _leaves_grammar_to_the_server(request, model)
        source: Source
        if verbatim or model.chat_cause or has_media(request, model):
            source = ChatSource(model, request, policy, extensions, self._settings, headers, verbatim)
        else:
            most = model.card.context_length and model.card.context_length - 1
            prompt = await build_prompt(model, request, policy.shown_tools, self._settings, headers, most)
            source = RawSource(model, request, policy, extensions, self._settings, headers, prompt)
        await source.prepare()
        return Job(source)

    async def count_tokens(self, request: Request, headers: Headers) -> int:
        return await self.or_by_the_only_model(request, headers, lambda: self._count(request, headers))

    async def or_by_the_only_model(self, request: Request, headers: Headers, answer: Callable[[], Awaitable[T]]) -> T:
        """A name that the server does not list goes to it first. If it has no such model, its only one answers."""
        try:
            return await answer()
        except EngineError as error:
            if not await self._upstream.falls_back(request.model, error, headers):
                raise
        return await answer()

    async def close(self) -> None:
        """Stop any discovery that is under way."""
        tasks = [task for _, task in self._models.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _count(self, request: Request, headers: Headers) -> int:
        policy = await self._policy(request)
        model = await self.model(request.model, headers)
        if not model.chat_cause and not has_media(request, model) and model.engine.abilities.takes_ids:
            return len((await build_prompt(model, request, policy.shown_tools, self._settings, headers)).tokens)
        conversation, _ = await build_conversation(model, request, policy.shown_tools, self._settings, headers)
        return await ChatSource.count(model, conversation, headers)

    async def _policy(self, request: Request) -> Policy:
        return await offloaded(lambda: Policy(request, self._settings), tools=len(request.tools))

    async def model(self, name: str | None, headers: Headers) -> Model:
        choice = await self.choose(name, headers)
        card = choice.card
        known, task = self._models.get(card.id, (None, None))
        if task is None or known is not card or (task.done() and (task.cancelled() or task.exception())):
            task = asyncio.create_task(self._discover(choice, headers), context=Context())
            for id, (other, discovery) in list(self._models.items()):
                if discovery.done() and not self._upstream.holds(other):
                    del self._models[id]
            self._models[card.id] = card, task
        # Shielded, since other requests may wait for this discovery when this one's client leaves.
        model = task.result() if task.done() else await asyncio.shield(task)
        return model if choice.name == card.id else replace(model, card=replace(model.card, id=choice.name))

    def _takes_our_files(self, name: str, entries: list[Json]) -> bool:
        """Another model's tokenizer would give the server wrong ids, and no error."""
        bases = base_models(entries)
        if len(set(bases.values())) <= 1:
            self._owner_of_files = self._settings.upstream_model or name
            return True
        if not (owner := listed_entry(self._owner_of_files or "", entries)):
            message = (
                f"--tokenizer fits one model, and the upstream has several: {', '.join(list(bases)[:8])}. "
                "Say whose it is with --model NAME, or give each model a table in --config FILE."
            )
            raise ApiError(500, message, code="ambiguous_tokenizer")
        return bases.get(name) == bases[owner["id"]]

    async def _discover(self, choice: ServedModel, headers: Headers) -> Model:
        await self.load_local()
        engine, card, settings = choice.engine, choice.card, self._settings
        files = self._files if self._files and self._takes_our_files(card.id, choice.entries) else None
        if self._files and not files:
            settings = settings.model_copy(update={"tokenizer": None})
        if files:
            card = replace(card, folder=files.folder)
        elif card.folder:
            try:
                files = await asyncio.to_thread(files_in, card.folder, self._settings.trust_remote_code)
            except ApiError as error:
                if not (engine.abilities.renders or card.raw_obstacle):
                    raise
                log.info("%s. Going on without it.", error.message.rstrip("."))
        model = await Discovery(engine, card, files, self._template, settings, headers).run()
        self._on_discovery()
        log.log(logging.INFO if model.format_is_known else logging.WARNING, "%s", model.summary())
        return model


def _leaves_grammar_to_the_server(request: Request, model: Model) -> bool:
    """A client's own grammar binds a second generation, after the reasoning. These requests leave no room for that."""
    is_short = (request.sampling.max_tokens or math.inf) <= _TOO_FEW_TO_REASON
    has_no_room = is_short or request.prefill or is_handed_over(request.extra)
    return bool(has_no_room and model.reasons and own_constraint(request.extra))
