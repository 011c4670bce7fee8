"""What a template can and cannot render, as its probes show."""

from dataclasses import dataclass

from parsers.declaration import Between
from parsers.detection import probes
from parsers.detection.derived_spans import derive_label
from parsers.detection.probes import RenderedProbes


@dataclass(frozen=True)
class TemplateTraits:
    """What a template renders. Each docstring says what True means. The defaults suit a template that we cannot see."""

    shows_tools: bool = True
    tools_need_a_system: bool = False
    """The template shows tools only as part of a system message that it is given."""
    shows_calls: bool = True
    shows_results: bool = True
    shows_parallel_calls: bool = True
    shows_text_beside_thought: bool = True
    """The template takes a call's message that has both reasoning and content."""
    shows_calls_beside_text: bool = True
    shows_thought: bool = False
    """The template renders the reasoning that led to a call."""
    shows_last_thought: bool = False
    """The template renders the reasoning of a final assistant message."""
    keeps_inline_thought: bool = False
    """The template leaves think tags in a final assistant message's content."""
    thinks_in_tags: bool = False
    """The model reasons, and does so in think tags."""
    thought_in_content: bool = False
    """The model reasons, and the template shows that only as part of a message's content."""
    system: bool = True
    """The template shows a system message that comes first."""
    two_systems: bool = False
    """The template shows two system messages in a row."""
    system_before_a_result: bool = True
    """The template still shows the system message when the conversation ends in a tool's result."""
    system_after: frozenset[str] = frozenset()
    """The roles that a later system message may follow."""
    without_user: bool = True
    """The template takes a conversation with no user message."""
    user_after_user: bool = True
    user_after_result: bool = True
    answer_first: bool = True
    """The template takes a conversation that begins with the assistant."""
    empty_answer: bool = True
    """The template takes an assistant message with no text."""
    stray_results: bool = False
    """The template shows a result that answers no call."""
    bare_tools: bool = False
    """The template shows a tool that has only a name."""
    hidden_parameters: frozenset[str] = frozenset()
    """The names of parameters that the template leaves out."""
    between_parts: str = "\n"
    """What the template puts between two text parts of a user message."""
    between_parts_of_a_result: str = "\n"


TOOLLESS = TemplateTraits(shows_tools=False, shows_calls=False, shows_results=False)


def traits_of(rendered: RenderedProbes, span: Between | None) -> TemplateTraits:
    """Read the traits off the probes. `span` is what the model puts around its reasoning, if it reasons."""

    def shows(probe: str, *words: str) -> bool:
        """Whether the words appear, in this order."""
        text = rendered.get(probe, "")
        for word in words:
            _, found, text = text.partition(word)
            if not found:
                return False
        return True

    def between(probe: str, first: str, second: str) -> str:
        return rendered.get(probe, "").partition(first)[2].partition(second)[0]

    def between_parts(probe: str) -> str:
        gap = between(probe, probes.FIRST_PART, probes.SECOND_PART)
        return gap if shows(probe, probes.FIRST_PART, probes.SECOND_PART) and not gap.strip() else "\n"

    shows_calls = shows("call", probes.PROBE_QUESTION, probes.TEXT)
    user_after_user = shows("two questions", probes.PROBE_QUESTION, probes.FOLLOW_UP)
    shows_thought = shows("thought", probes.PROBE_THOUGHT) or shows("thought and answer", probes.PROBE_THOUGHT)
    has_a_field = shows_thought or shows("last thought", probes.PROBE_THOUGHT)
    # If the template labels a past turn, or marks it as having no reasoning, reasoning in its content would contradict
    # that.
    before_past_answer = between("answer", probes.PROBE_QUESTION, probes.PROBE_ANSWER)
    marks_past_turns = span is None or span.closer.strip() in before_past_answer or bool(derive_label(rendered, ()))
    shows_tools = shows("question", probes.PROBE_DESCRIPTION) or shows("system", probes.PROBE_DESCRIPTION)
    late_systems = {
        "user": shows("system after question", probes.FOLLOW_UP, probes.RULE),
        "assistant": shows("system after answer", probes.PROBE_ANSWER, probes.RULE),
        "tool": shows("system after result", probes.RESULT, probes.RULE),
    }
    keywords = probes.KEYWORD_PARAMETERS if shows("keyword parameters", probes.TEXT_DESCRIPTION) else {}
    return TemplateTraits(
        shows_tools=shows_tools,
        tools_need_a_system=shows_tools and not shows("question", probes.PROBE_DESCRIPTION),
        shows_calls=shows_calls,
        shows_results=shows("call", probes.RESULT) and (shows_calls or shows_tools),
        shows_parallel_calls=not shows_calls or shows("two calls", probes.TEXT, probes.TEXT),
        shows_text_beside_thought="thought and answer" in rendered or "thought" not in rendered,
        shows_thought=shows_thought,
        shows_last_thought=shows("last thought", probes.PROBE_THOUGHT),
        keeps_inline_thought=shows("inline thought", probes.PROBE_THOUGHT),
        thinks_in_tags=span is not None and (span.opener.strip(), span.closer.strip()) == probes.THINK_TAGS,
        thought_in_content=shows("past inline thought", probes.PROBE_THOUGHT) and not (has_a_field or marks_past_turns),
        system=shows("system", probes.RULE),
        two_systems=shows("two systems", probes.RULE, probes.SECOND_RULE),
        system_before_a_result=shows("system and result", probes.RULE) or not shows_calls,
        shows_calls_beside_text=shows("call and answer", probes.TEXT),
        # A template that only counts turns takes a system message in the assistant's place, and in no other.
        system_after=frozenset(role for role, is_shown in late_systems.items() if is_shown and user_after_user),
        without_user="no question" in rendered,
        user_after_user=user_after_user,
        user_after_result="question after result" in rendered or not shows_calls,
        answer_first="answer first" in rendered,
        empty_answer="empty answer" in rendered,
        stray_results=shows("stray results", probes.RESULT, probes.RESULT, probes.RESULT),
        bare_tools=shows("bare tool", probes.NAMES[0]),
        hidden_parameters=frozenset(name for name, word in keywords.items() if not shows("keyword parameters", word)),
        between_parts=between_parts("parts"),
        between_parts_of_a_result=between_parts("result in parts"),
    )
