"""What the end of a prompt has already begun. The turn starts there, whatever the request's flags say."""

import re

from parsers.lexicon import Lexicon
from parsers.markers import TAG

_ROLE_HEADER = re.compile(r"(?:^|(?:[|｜]>|\])(?:assistant|model|ai)?)\s*$")
_LONGEST_ENDING = 256


def leaves_reasoning_open(prompt: str, words: Lexicon) -> bool:
    for opener in words.reasoning_openers:
        if (at := prompt.rfind(opener)) < 0:
            continue
        thought = prompt[at + len(opener) :]
        # Thought that has begun already counts only at the very start of the last turn.
        begun = _ROLE_HEADER.search(prompt[max(at - 32, 0) : at]) and not TAG.search(thought)
        if not thought.strip() or (begun and not any(closer in thought for closer in words.reasoning_closers)):
            return True
    return False


def has_closed_reasoning(prompt: str, words: Lexicon) -> bool:
    return prompt.rstrip().endswith(tuple(words.reasoning_closers))


def rests_of_reasoning_openers(prompt: str, words: Lexicon) -> list[str]:
    """What the model may have left to write of an opener, where the prompt stops at a shorter one."""
    written = max((opener for opener in words.reasoning_openers if prompt.endswith(opener)), key=len, default=None)
    return [opener[len(written) :] for opener in words.reasoning_openers if written and opener.startswith(written)]


def begun_call(prompt: str, words: Lexicon) -> str:
    """The marker that starts a call, with its framing, if the prompt ends in one."""
    ending = prompt[-_LONGEST_ENDING:]
    written = ending.rstrip()
    starts = [start for start in words.call_starts.texts - words.bare_starts if written.endswith(start)]
    return ending[len(written) - max(map(len, starts)) :] if starts else ""
