"""Text to put after a prompt, to move the model on to a later part of its turn."""

from parsers.declaration import Format
from parsers.reading.prompt_end import Position, begun_call, position_after
from parsers.writing.layout import answer_span, reasoning_span


def still_to_write(format: Format, prompt: str, text: str) -> str:
    """`text`, without any sign at its start that the prompt already ends in, such as `>>>` before every message."""
    return text.removeprefix(begun_call(format, prompt))


def closed_reasoning(format: Format, prompt: str, reasoning: str) -> str:
    """What to put after a prompt so that the model has reasoned this, and reasons no more."""
    span, is_open = reasoning_span(format), position_after(format, prompt) is Position.REASONING
    return f"{'' if is_open else span.opener}{reasoning}{span.closer}" if span and (reasoning or is_open) else ""


def answer_opener(format: Format, prompt: str) -> str:
    """What to put after a prompt so that the model's next token is the answer's."""
    return "" if position_after(format, prompt) is Position.ANSWER else answer_span(format).opener


def empty_answer(format: Format, prompt: str) -> str:
    """What to put after a prompt so that a call can follow, in a format whose calls come only after an answer."""
    is_due = format.always_answers and position_after(format, prompt) is not Position.AFTER_ANSWER
    return answer_opener(format, prompt) + answer_span(format).closer if is_due else ""
