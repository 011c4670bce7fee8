"""All that is known of one served model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from engine_adapter import EngineAdapter, ModelCard
from parsers import Format, Position, TemplateTraits, markers_of, position_after
from proxy.prompting.checked_renderer import CheckedRenderer
from proxy.prompting.codec import Codec
from proxy.prompting.efforts import Effort
from proxy.prompting.renderers import Renderer
from proxy.prompting.server_codec import token_shapes
from proxy.prompting.tool_list import SlashCommands
from proxy.turns.pacing import StreamPacer


@dataclass(frozen=True)
class Model:
    """A served model as discovery found it: how to prompt it, reach it and read its output."""

    engine: EngineAdapter
    card: ModelCard
    format: Format
    format_is_known: bool
    """If not, `format` is only our best guess at markup that a server may leak."""
    traits: TemplateTraits
    renderer: Renderer | None
    codec: Codec
    chat_mode_reason: str | None
    """Why requests go through the server's chat route, if they do."""
    can_reason: bool
    """The model may open reasoning of its own accord."""
    efforts: Mapping[str, Effort] = field(default_factory=dict)
    """What to send for each effort that a client may ask for. Any other word is sent as it is."""
    slash_commands: SlashCommands | None = None
    checked_renderer: CheckedRenderer | None = None
    pacer: StreamPacer = field(default_factory=StreamPacer)
    base_name: str = ""
    """The name under which it was discovered. `card.id` is the one that a request asks for, such as an adapter's."""

    def may_reason_after(self, prompt: str) -> bool:
        position = position_after(self.format, prompt)
        return position is Position.REASONING or (position is Position.START and self.can_reason)

    @cached_property
    def kept_markers(self) -> list[str]:
        """The tokens that a server must leave in the text."""
        if not self.format_is_known:
            return []
        texts = markers_of(self.format).texts
        return sorted((texts | {shape for text in texts for shape in token_shapes(text)}) - {"", *self.format.ends})

    def summary(self) -> str:
        """The start-up line."""
        return " ".join([self._mode_summary(), *self._template_summary()])

    def _template_summary(self) -> Iterator[str]:
        if self.renderer is None:
            return
        traits = self.traits
        yield f"It is taken for a model that {'reasons' if self.can_reason else 'does not reason'}."
        if self.checked_renderer:
            yield "Long prompts are rendered here, and each new message is checked against the server."
        shown = {"tools": traits.shows_tools, "past calls": traits.shows_calls, "results": traits.shows_results}
        dropped = [what for what, is_shown in shown.items() if self.format.calls and not is_shown]
        if traits.thought_in_content:
            dropped.append("past reasoning")
        if dropped:
            yield f"Its template drops {_in_words(dropped)}, which we write into the messages."
        if self.can_reason and not (traits.shows_thought or traits.shows_last_thought or traits.thought_in_content):
            yield "Its template drops past reasoning."

    def _mode_summary(self) -> str:
        found = f"{self.card.id} on {self.engine.name}"
        format = f"format {self.format.name}" if self.format_is_known else "no format found (name one with --format)"
        context = f"context {self.card.context_length or 'unknown'}"
        if self.chat_mode_reason:
            return (
                f"{found}: chat mode, because {self.chat_mode_reason}; {format}; {context}. "
                "The server renders the prompt and may parse first, so markers in a request's text are not shielded, "
                "and repairs see only what it passes on."
            )
        assert self.renderer
        summary = f"{found}: raw mode, with {self.renderer.name}; {format}; {context}."
        if not self.engine.abilities.takes_ids:
            return f"{summary} The server takes only text, so markers in a request's text are not shielded."
        if not self.engine.returns_ids(self.card):
            return f"{summary} The server returns only text, so a marker cannot be told from its spelling."
        return summary


def _in_words(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
