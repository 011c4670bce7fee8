"""Finding out what a served model is: its renderer, its format, its tokenizer, and the mode that reaches it."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from engine_adapter import EngineAdapter, EngineError, Headers, ModelCard
from parsers import (
    FORMATS,
    PROBE_ANSWER,
    PROBE_QUESTION,
    PROBE_THOUGHT,
    THINK_TAGS,
    TOOLLESS,
    Format,
    RenderedProbes,
    TemplateTraits,
    detect_from_probes,
    fit_to_template,
    markers_of,
    reasoning_span,
    traits_of,
)
from proxy.errors import ApiError
from proxy.model import Model
from proxy.prompting.checked_renderer import CheckedRenderer
from proxy.prompting.codec import Codec, without_html_lookalikes
from proxy.prompting.efforts import probe_efforts
from proxy.prompting.files import ModelFiles
from proxy.prompting.renderers import LocalRenderer, Renderer, ServerRenderer
from proxy.prompting.server_codec import ServerCodec, token_shapes
from proxy.prompting.tool_list import SlashCommands
from proxy.settings import FormatName, Settings


@dataclass(frozen=True)
class Discovery:
    """Builds the `Model` for one of an engine's models. It runs once, before that model's first request."""

    engine: EngineAdapter
    card: ModelCard
    files: ModelFiles | None
    operator_template: str | None
    """From `--chat-template`. It takes precedence over the server's."""
    settings: Settings
    headers: Headers

    async def run(self) -> Model:
        has_chat_route = self.engine.abilities.chat
        renderer, no_renderer = await self._renderer()
        probes = renderer.probes if renderer else {}
        template_texts = [self._template or "", *probes.values()]
        clues = [*template_texts, *(self.files.added_tokens if self.files else ())]

        found = await self._format(probes, clues)
        format = found or fit_to_template(FORMATS["hermes"], probes)
        can_reason = _can_reason(format, self._template or "", probes)
        traits = TOOLLESS if self.card.renders_tools is False else TemplateTraits()
        if renderer:
            traits = traits_of(probes, format.reasoning[0] if can_reason and format.reasoning else None)
        # Where nobody else would show the model its tools or read its calls, we teach it Hermes' syntax.
        teaches = found is None and not (traits.shows_tools and has_chat_route)
        if teaches:
            traits = replace(traits, shows_tools=False, shows_calls=False)

        chat_mode_reason = self._chat_mode_reason(no_renderer, found)
        codec = Codec()
        try:
            if not chat_mode_reason or self.files or isinstance(renderer, ServerRenderer):
                codec = await self._codec(format, "".join(template_texts), probes)
        except EngineError as error:
            # Chat mode needs tokens only to count them.
            if error.is_outage or not chat_mode_reason:
                raise
        codec.foreign_tokens = _foreign_tokens(format, codec, self.files, probes)
        format_is_known = found is not None or (teaches and has_chat_route)
        model = Model(
            self.engine, self.card, format, format_is_known, traits, renderer, codec, chat_mode_reason, can_reason
        )
        model = replace(model, base_name=self.card.id)
        if renderer is None:
            return model
        defaults = self.settings.chat_template_kwargs
        efforts = await probe_efforts(renderer, format.efforts, defaults, self.headers)
        checked_renderer = await self._checked_renderer(renderer, codec) if not chat_mode_reason else None
        return replace(
            model, efforts=efforts, slash_commands=SlashCommands(renderer, defaults), checked_renderer=checked_renderer
        )

    async def _checked_renderer(self, renderer: Renderer, codec: Codec) -> CheckedRenderer | None:
        if not (isinstance(renderer, ServerRenderer) and codec.has_tokenizer and self.settings.render == "auto"):
            return None
        # A template that the server reports is the one that it runs with, so it is tried first.
        for template in filter(None, dict.fromkeys([self.card.template, self._template])):
            with suppress(ApiError):
                if CheckedRenderer.probes_agree(renderer, local := await self._local_renderer(template)):
                    return CheckedRenderer(renderer, local, codec)
        return None

    @property
    def _template(self) -> str | None:
        return self.operator_template or (self.files and self.files.template) or self.card.template

    async def _renderer(self) -> tuple[Renderer | None, str | None]:
        """The renderer, or else why there is none."""
        defaults = self.settings.chat_template_kwargs
        asks_server = self.engine.abilities.renders and self.operator_template is None
        if asks_server and (renderer := await ServerRenderer.probe(self.engine, self.card, defaults, self.headers)):
            return renderer, None
        if not self._template:
            return None, "no chat template can be reached (name one with --tokenizer or --chat-template)"
        try:
            return await self._local_renderer(self._template), None
        except ApiError as error:
            # The server may render it all the same, with variables or a Jinja of its own.
            return None, f"the chat template fails here on a simple question ({error.__cause__})"

    async def _local_renderer(self, template: str) -> LocalRenderer:
        files = self.files
        special_tokens = {**self.card.special_tokens, **(files.special_tokens if files else {})}
        without_tools = files.templates.get("default") if files and template == files.template else None
        variables = special_tokens | self.settings.chat_template_kwargs
        return await asyncio.to_thread(LocalRenderer.probe, template, without_tools, variables)

    async def _format(self, probes: RenderedProbes, clues: list[str]) -> Format | None:
        if isinstance(self.settings.format, FormatName):
            return fit_to_template(self.settings.format.declaration, probes)
        model_type = self.card.model_type or (self.files and self.files.model_type) or None
        return await asyncio.to_thread(detect_from_probes, probes, clues, model_type)

    def _chat_mode_reason(self, no_renderer: str | None, format: Format | None) -> str | None:
        """Why the model must be reached through the chat route. None means raw mode."""
        settings, abilities = self.settings, self.engine.abilities
        if settings.mode == "raw" or not abilities.chat:
            if no_renderer:
                cause = f", since {no_renderer}" if self._template else ""
                message = f"{self.card.id} has no chat template that we can use{cause}. Name one with --chat-template."
                raise ApiError(500, message)
            return None
        if settings.mode == "chat":
            return "--mode says so"
        # An operator who names a tokenizer or a template is telling us that the server takes a rendered prompt.
        vouched = (settings.tokenizer or settings.chat_template) and abilities.takes_ids
        if self.card.raw_obstacle and not vouched:
            return self.card.raw_obstacle.rstrip(".")
        return no_renderer or (None if format else "the server's own parsing is all there is")

    async def _codec(self, format: Format, template_text: str, probes: RenderedProbes) -> Codec:
        files = self.files
        if not self.engine.abilities.takes_ids:
            return Codec()
        ends, texts = format.ends, markers_of(format).texts - {""}
        if files is None:
            codec = ServerCodec(self.engine, self.card)
            await codec.learn_markers(texts, ends, self.headers)
            if self.engine.abilities.returns_ids:
                await codec.learn_table(probes.get("answer", "").partition(PROBE_QUESTION)[2], self.headers)
            return codec
        from proxy.prompting.local_codec import LocalCodec  # Importing `tokenizers` is wasted on the other codecs.

        stop_ids = files.stop_ids | {id for end in ends if (id := files.tokenizer.token_to_id(end)) is not None}
        return await asyncio.to_thread(LocalCodec, files.tokenizer, markers_of(format).markup, template_text, stop_ids)


def _foreign_tokens(format: Format, codec: Codec, files: ModelFiles | None, probes: RenderedProbes) -> frozenset[str]:
    """The model's tokens that mean nothing in its format. One in a reply suggests that the format is wrong."""
    own = markers_of(format).markup
    if not own:
        return frozenset()  # The operator has asked for the output as it is.
    turns = [prompt.partition(PROBE_QUESTION)[2] for prompt in probes.values()]
    shapes = without_html_lookalikes(token_shapes(" ".join([*turns, *(files.added_tokens if files else ())])))
    tokens = {*shapes, *codec.control_texts, *THINK_TAGS}
    return frozenset(token for token in tokens if not any(token in marker for marker in own))


def _can_reason(format: Format, template: str, probes: RenderedProbes) -> bool:
    """Models that reason share formats and vocabularies with ones that do not, so only the template can tell."""
    span = reasoning_span(format)
    if span is None or format.messages:
        return span is not None
    # A template that knows nothing of reasoning prints these probes' tags as it would any text.
    echo = probes.get("inline thought")
    evidence = "".join([template, *(prompt for name, prompt in probes.items() if "inline thought" not in name)])
    hides_thought = echo is not None and PROBE_ANSWER in echo and PROBE_THOUGHT not in echo
    # Digits are ignored, since a template may print the time.
    on, off = (re.sub(r"\d", "", probes.get(f"thinking {state}", "")) for state in ("on", "off"))
    has_a_switch = bool(on and off) and on != off
    return (
        hides_thought
        or has_a_switch
        or any(clue in evidence for clue in (span.opener.strip(), span.closer.strip(), PROBE_THOUGHT))
    )
