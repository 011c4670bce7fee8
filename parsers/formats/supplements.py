"""What some families write that their templates never render, so that no probe can show it."""

from dataclasses import dataclass

from parsers.declaration import Between, CallSyntax, EnvelopeBody, Section


@dataclass(frozen=True)
class Supplement:
    """Additions to a detected format. The fields that `Format` also has mean the same here."""

    models: str
    clues: tuple[str, ...]
    """The supplement applies if all of these are in the template, its prompts or the special tokens."""
    calls: tuple[Section, ...] = ()
    reasoning: tuple[Between, ...] = ()
    answer: Between | None = None
    ends: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()
    """Special tokens that identify the format, for a server that does not list its own."""


SUPPLEMENTS = (
    Supplement(
        "Phi-4-mini",
        clues=("functools[",),
        calls=(Section(CallSyntax("functools", EnvelopeBody(array=Between("[", "]"))), separator=", "),),
    ),
    Supplement(
        "Hunyuan A13B",
        clues=("<|extra_0|>", "<|eos|>", "<think>\n\n</think>"),
        answer=Between("<answer>\n", "\n</answer>"),
    ),
    Supplement("Apertus", clues=("<|tools_prefix|>",), reasoning=(Between("<|inner_prefix|>", "<|inner_suffix|>"),)),
    Supplement(
        "Apriel",
        clues=("[BEGIN FINAL RESPONSE]",),
        reasoning=(Between("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),),
        ends=("[END FINAL RESPONSE]",),
    ),
    Supplement(
        "Granite 3.2",
        clues=("Here is my thought process:",),
        reasoning=(
            Between("Here is my thought process:\n", "\nHere is my response:\n"),
            Between("Here's my thought process:\n", "\nHere's my response:\n"),
        ),
    ),
    Supplement("FunctionGemma", clues=("<start_function_call>",), ends=("<start_function_response>",)),
    Supplement("LFM2 and LFM2.5", clues=("<|im_start|>system\nList of tools: ",), tokens=("<|tool_call_start|>",)),
)
