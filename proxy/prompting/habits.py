"""What a template can and cannot render, as its probes show."""

from dataclasses import dataclass

from parsers.detection import probes
from parsers.detection.probes import Rendered


@dataclass(frozen=True)
class Habits:
    """The defaults suit a server whose template we cannot see."""

    shows_tools: bool = True
    shows_calls: bool = True
    shows_results: bool = True
    shows_parallel_calls: bool = True
    shows_text_beside_thought: bool = True
    shows_calls_beside_text: bool = True
    shows_last_thought: bool = False
    """It renders the reasoning of a final assistant message."""
    keeps_inline_thought: bool = False
    """It leaves think tags in a final assistant message's content."""
    system: bool = True
    system_before_a_result: bool = True
    late_system: bool = False
    without_user: bool = True
    user_after_user: bool = True
    user_after_result: bool = True


TOOLLESS = Habits(shows_tools=False, shows_calls=False, shows_results=False)


def habits_of(rendered: Rendered) -> Habits:
    def shows(probe: str, *words: str) -> bool:
        """Whether the words appear, in this order."""
        text = rendered.get(probe, "")
        for word in words:
            _, found, text = text.partition(word)
            if not found:
                return False
        return True

    shows_calls = shows("call", probes.QUESTION, probes.TEXT)
    user_after_user = shows("two questions", probes.QUESTION, probes.FOLLOW_UP)
    return Habits(
        shows_tools=shows("question", probes.DESCRIPTION),
        shows_calls=shows_calls,
        shows_results=shows("call", probes.RESULT) and (shows_calls or shows("question", probes.DESCRIPTION)),
        shows_parallel_calls=not shows_calls or shows("two calls", probes.TEXT, probes.TEXT),
        shows_text_beside_thought="thought and answer" in rendered or "thought" not in rendered,
        shows_last_thought=shows("last thought", probes.THOUGHT),
        keeps_inline_thought=shows("inline thought", probes.THOUGHT),
        system=shows("system", probes.RULE),
        system_before_a_result=shows("system and result", probes.RULE) or not shows_calls,
        shows_calls_beside_text=shows("call and answer", probes.TEXT),
        # A template that only counts turns takes a system message in the assistant's place, and in no other.
        late_system=user_after_user and shows("late system", probes.FOLLOW_UP, probes.RULE),
        without_user="no question" in rendered,
        user_after_user=user_after_user,
        user_after_result="question after result" in rendered or not shows_calls,
    )
