"""From a request to a job: find the model, check the request against it, and build the prompt."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import replace
from typing import TypeVar

from engine_adapter import (
    PREFILL_FIELDS,
    EngineError,
    Headers,
    Json,
    ModelCard,
    ServedModel,
    Upstream,
    base_models,
    client_constraint,
    is_handed_over,
    listed_entry,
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
from proxy.turns.chat_mode import ChatMode, count_chat_tokens
from proxy.turns.mode import Mode, RequestContext
from proxy.turns.policy import Policy
from proxy.turns.raw_mode import RawMode

log = logging.getLogger(__name__)

T = TypeVar("T")
_TOO_FEW_TO_REASON = 16
"""A `max_tokens` this small leaves no room for reasoning and then an answer."""


class Gateway:
    """Prepares the requests for one upstream, and remembers what has been discovered about its models."""

    def __init__(
        self,
        upstream: Upstream,
        settings: Settings,
        on_discovery: Callable[[], None] = lambda: None,
        sibling: "Gateway | None" = None,
    ) -> None:
        """A `sibling` has the same upstream and settings under another name. The two share their discoveries."""
        self._upstream, self._settings, self._on_discovery = upstream, settings, on_discovery
        self._files: ModelFiles | None = None
        self._tokenizer_owner = settings.upstream_model
        """The model that `--tokenizer` belongs to: the one that the operator named, or the server's only one."""
        # A config table with a tokenizer and no `model` gets its own name as `model`, only to own the tokenizer.
        is_implied = settings.tokenizer and settings.upstream_model == settings.name
        self._has_a_named_model = bool(settings.name and settings.upstream_model and not is_implied)
        self._template: str | None = None
        self._models: dict[str, tuple[ModelCard, asyncio.Task[Model]]] = sibling._models if sibling else {}
        """Each model's discovery, with the card that it began from. A new card means that the model changed."""

    async def load_local(self) -> None:
        """Read the tokenizer and the template that the operator named."""
        settings = self._settings
        if settings.chat_template and self._template is None:
            self._template = await asyncio.to_thread(settings.chat_template.read_text, "utf-8-sig")
            await asyncio.to_thread(LocalRenderer.probe, self._template, None, settings.chat_template_kwargs)
        if settings.tokenizer and self._files is None:
            self._files = await asyncio.to_thread(load_files, settings.tokenizer, settings.trust_remote_code)

    async def warm_up(self, name: str | None = None) -> ModelCard | None:
        """Discover the model at start-up, unless the server has several: discovery could make it load one."""
        headers = self._upstream.transport.own_headers
        entries = await self._upstream.models(headers)
        is_one_of_many = self._settings.name and len(set(base_models(entries).values())) > 1
        if (name and not is_one_of_many) or len(entries) == 1:
            return (await self.model(name, headers)).card
        if entries and self._settings.tokenizer:
            self._uses_named_tokenizer(entries[0]["id"], entries)  # It raises now if the owner is ambiguous.
        return None

    async def choose(self, name: str | None, headers: Headers) -> ServedModel:
        """The upstream's model for a name. A config file's model has no stand-in, since the reply would hide it."""
        served = await self._upstream.choose(name, headers)
        if self._has_a_named_model and name and served.name != name and not listed_entry(name, served.entries):
            message = f"The upstream of {self._settings.name} does not serve {name}."
            raise ApiError(404, message, code="model_not_found", param="model")
        return served

    async def prepare(self, request: Request, headers: Headers) -> Job:
        policy = await self._policy(request)
        model = await self.model(request.model, headers)
        policy.check_format(model.format)
        extensions = Extensions.read(request.extra)
        chat_only = model.engine.chat_only(without(request.extra, *(PREFILL_FIELDS if request.prefill else ())))
        needs_chat_route = bool(chat_only) or _leaves_grammar_to_the_server(request, model)
        context = RequestContext(model, request, policy, extensions, self._settings, headers)
        mode: Mode
        if needs_chat_route or model.chat_mode_reason or has_media(request, model):
            mode = ChatMode(context, needs_chat_route)
        else:
            max_length = model.card.context_length and model.card.context_length - 1
            prompt = await build_prompt(model, request, policy.shown_tools, self._settings, headers, max_length)
            mode = RawMode(context, prompt)
        await mode.prepare()
        return Job(mode)

    async def count_tokens(self, request: Request, headers: Headers) -> int:
        return await self.with_model_fallback(request, headers, lambda: self._count(request, headers))

    async def with_model_fallback(self, request: Request, headers: Headers, answer: Callable[[], Awaitable[T]]) -> T:
        """Run `answer`. If the server has no model of the request's name, run it again for the server's only model."""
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
        if not model.chat_mode_reason and not has_media(request, model) and model.engine.abilities.takes_ids:
            return len((await build_prompt(model, request, policy.shown_tools, self._settings, headers)).tokens)
        conversation, _ = await build_conversation(model, request, policy.shown_tools, self._settings, headers)
        return await count_chat_tokens(model, conversation, headers)

    async def _policy(self, request: Request) -> Policy:
        size = sum(len(message.content) for message in request.messages) if request.tools else 0
        return await offloaded(lambda: Policy(request, self._settings), size=size, tools=len(request.tools))

    async def model(self, name: str | None, headers: Headers) -> Model:
        served = await self.choose(name, headers)
        card = served.card
        known, task = self._models.get(card.id, (None, None))
        if task is None or known is not card or (task.done() and (task.cancelled() or task.exception())):
            # An empty context keeps the discovery out of this request's lease and trace.
            task = asyncio.create_task(self._discover(served, headers), context=Context())
            for id, (other, discovery) in list(self._models.items()):
                if discovery.done() and not self._upstream.is_current(other):
                    del self._models[id]
            self._models[card.id] = card, task
        # If this client leaves, the discovery must go on for the other requests that wait for it.
        model = task.result() if task.done() else await asyncio.shield(task)
        return model if served.name == card.id else replace(model, card=replace(model.card, id=served.name))

    def _uses_named_tokenizer(self, name: str, entries: list[Json]) -> bool:
        """Whether `--tokenizer` is this model's. Another model's would give the server wrong ids, and no error."""
        bases = base_models(entries)
        if len(set(bases.values())) <= 1:
            self._tokenizer_owner = self._settings.upstream_model or name
            return True
        if not (owner := listed_entry(self._tokenizer_owner or "", entries)):
            message = (
                f"--tokenizer fits one model, and the upstream has several: {', '.join(list(bases)[:8])}. "
                "Say whose it is with --model NAME, or give each model a table in --config FILE."
            )
            raise ApiError(500, message, code="ambiguous_tokenizer")
        return bases.get(name) == bases[owner["id"]]

    async def _discover(self, served: ServedModel, headers: Headers) -> Model:
        await self.load_local()
        engine, card, settings = served.engine, served.card, self._settings
        files = self._files if self._files and self._uses_named_tokenizer(card.id, served.entries) else None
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
    """We apply a client's own grammar in a second generation, after the reasoning. Some requests allow only one."""
    is_short = (request.sampling.max_tokens or math.inf) <= _TOO_FEW_TO_REASON
    has_no_room = is_short or request.prefill or is_handed_over(request.extra)
    return bool(has_no_room and model.can_reason and client_constraint(request.extra))
