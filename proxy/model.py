"""All that is known of one served model, and how it is found out."""

import asyncio
from dataclasses import dataclass, replace
from functools import cached_property

from engine_adapter.contract import Engine, Headers, ModelCard
from parsers import FORMATS, Format, find_format
from parsers.detection.choice import fitted, format_of
from parsers.detection.probes import THOUGHT
from parsers.lexicon import lexicon
from parsers.writing.layout import reasoning_span
from proxy.errors import ApiError
from proxy.prompting.codec import Codec
from proxy.prompting.files import ModelFiles
from proxy.prompting.habits import TOOLLESS, Habits, habits_of
from proxy.prompting.renderers import LocalRenderer, Renderer, ServerRenderer
from proxy.prompting.server_codec import ServerCodec, token_shapes
from proxy.settings import Settings


@dataclass
class Model:
    engine: Engine
    card: ModelCard
    format: Format
    format_is_known: bool
    """If not, `format` is only our best guess at markup that a server may leak."""
    habits: Habits
    renderer: Renderer | None
    codec: Codec
    chat_cause: str | None
    """Why requests go through the server's chat route, if they do."""
    reasons: bool
    """The model may open reasoning of its own accord."""

    @cached_property
    def kept_markers(self) -> list[str]:
        """The tokens that a server must leave in the text."""
        if not self.format_is_known:
            return []
        texts = lexicon(self.format).texts
        return sorted((texts | {shape for text in texts for shape in token_shapes(text)}) - {"", *self.format.ends})

    def summary(self) -> str:
        found = f"{self.card.id} on {self.engine.name}"
        format = f"format {self.format.name}" if self.format_is_known else "no format found (name one with --format)"
        context = f"context {self.card.context_length or 'unknown'}"
        if self.chat_cause:
            return (
                f"{found}: chat mode, because {self.chat_cause}; {format}; {context}. The server renders the prompt "
                "and may parse first, so markers in a request's text are not shielded, "
                "and repairs see only what it passes on."
            )
        assert self.renderer
        summary = f"{found}: raw mode, with {self.renderer.name}; {format}; {context}."
        if not self.engine.abilities.takes_ids:
            return f"{summary} The server takes only text, so markers in a request's text are not shielded."
        if not self.engine.abilities.returns_ids:
            return f"{summary} The server returns only text, so a marker cannot be told from its spelling."
        return summary


async def discover(
    engine: Engine,
    card: ModelCard,
    files: ModelFiles | None,
    template: str | None,
    settings: Settings,
    headers: Headers,
) -> Model:
    """`template` is the operator's own, which comes before the server's."""
    renderer = await _renderer(engine, card, files, template, settings, headers)
    rendered = renderer.probes if renderer else {}
    clues = [template or (files and files.template) or card.template or "", *rendered.values()]
    if files:
        clues += [token.content for token in files.tokenizer.get_added_tokens_decoder().values()]
    if settings.format:
        found: Format | None = fitted(find_format(settings.format), rendered)
    else:
        found = await asyncio.to_thread(
            format_of, rendered, clues, card.model_type or (files and files.model_type) or None
        )
    habits = habits_of(rendered) if renderer else TOOLLESS if card.renders_tools is False else Habits()
    if found is None and (not habits.shows_tools or not engine.abilities.chat):
        habits = replace(habits, shows_tools=False, shows_calls=False)
    format = found or fitted(FORMATS["hermes"], rendered)

    cause = _chat_cause(engine, card, renderer, found, settings)
    if cause and (settings.mode == "raw" or not engine.abilities.chat):
        if renderer is None:
            raise ApiError(500, f"{card.id} has no chat template that we can use. Name one with --chat-template.")
        cause = None
    codec = (
        await _codec(engine, card, files, format, "".join(clues[: len(rendered) + 1]), headers)
        if not cause
        else Codec()
    )
    span = reasoning_span(format)
    reasons = bool(span and (format.messages or any(span.opener.strip() in clue or THOUGHT in clue for clue in clues)))
    reasons |= bool(span and span.opener.strip() in codec.vocabulary.markers.values())
    known = found is not None or (not habits.shows_tools and engine.abilities.chat)
    return Model(engine, card, format, known, habits, renderer, codec, cause, reasons)


async def _renderer(
    engine: Engine,
    card: ModelCard,
    files: ModelFiles | None,
    template: str | None,
    settings: Settings,
    headers: Headers,
) -> Renderer | None:
    asks_server = engine.abilities.renders and template is None
    if asks_server and (renderer := await ServerRenderer.study(engine, card, settings.chat_template_kwargs, headers)):
        return renderer
    source = template or (files and files.template) or card.template
    if not source:
        return None
    variables = {**card.special_tokens, **(files.special_tokens if files else {}), **settings.chat_template_kwargs}
    without_tools = files.templates.get("default") if files and not template else None
    return await asyncio.to_thread(LocalRenderer.study, source, without_tools, variables)


def _chat_cause(
    engine: Engine, card: ModelCard, renderer: Renderer | None, format: Format | None, settings: Settings
) -> str | None:
    if settings.mode == "chat":
        return "--mode says so"
    # Naming a tokenizer or a template is the operator's word that the server takes a finished prompt.
    vouched = (settings.tokenizer or settings.chat_template) and engine.abilities.takes_ids
    if card.raw_obstacle and not vouched:
        return card.raw_obstacle.rstrip(".")
    if renderer is None:
        return "no chat template can be reached (name one with --tokenizer or --chat-template)"
    return None if format else "the server's own parsing is all there is"


async def _codec(
    engine: Engine, card: ModelCard, files: ModelFiles | None, format: Format, template: str, headers: Headers
) -> Codec:
    if not engine.abilities.takes_ids:
        return Codec()
    if files is None:
        codec = ServerCodec(engine, card)
        await codec.learn(lexicon(format).texts - {""}, format.ends, headers)
        return codec
    from proxy.prompting.local_codec import LocalCodec

    # A call's closer may end a turn or not, as the model's own settings say.
    ends = set(format.ends) - {section.call.closer for section in format.calls}
    stop_ids = files.stop_ids | {id for end in ends if (id := files.tokenizer.token_to_id(end)) is not None}
    return await asyncio.to_thread(LocalCodec, files.tokenizer, lexicon(format).markup, template, stop_ids)
