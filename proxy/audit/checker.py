"""Finds what is wrong with a whole reply. Its text goes through a parser session, and its calls through the policy."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self, get_args

from engine_adapter import Headers, loads_utf8
from parsers import Call, Content, Damaged, Event, LeakWatch, Note, open_session, prompt_in_answer, prompt_in_reasoning
from proxy.audit.received import ReceivedChoice, Reply
from proxy.backends import Backend
from proxy.extensions import Extensions
from proxy.model import Model
from proxy.offload import offloaded
from proxy.request import Request
from proxy.settings import Settings
from proxy.turns.policy import Policy
from proxy.validation.validator import TOO_COSTLY, SchemaValidator, off_the_loop

FaultKind = Literal[
    "leaked_markup", "call_in_text", "missing_call", "forbidden_call", "invalid_call", "invalid_output", "empty_turn"
]
FAULT_KINDS: tuple[FaultKind, ...] = get_args(FaultKind)

_COST_PER_CHAR = 8
"""Parsing one character of a reply can take as long as parsing this many bytes of JSON."""
_EXCUSED_BY_THE_LIMIT = ("missing_call", "invalid_output", "empty_turn")
"""These are not faults in a reply that the token limit cut off."""


@dataclass(frozen=True, slots=True)
class Fault:
    """One thing that is wrong with one choice of a reply."""

    kind: FaultKind
    detail: str
    """It may quote the reply, so it is never logged."""
    choice: int = 0


@dataclass(frozen=True, slots=True)
class Findings:
    """All that a check found in one reply."""

    faults: list[Fault]
    is_cut_off: bool = False
    """The token limit came before the call or answer that was required. The client was told, so this is no fault."""

    @property
    def kinds(self) -> list[FaultKind]:
        return [kind for kind in FAULT_KINDS if any(fault.kind == kind for fault in self.faults)]


class TooCostly(Exception):
    """A schema could not be applied within the limits on time and memory, so the reply cannot be judged."""


async def model_for(backend: Backend, name: str | None, headers: Headers) -> Model:
    """The model of that name, discovered if need be. Discovery generates nothing, so shadow mode may run it."""
    return await backend.gateway.model(backend.model_for(name), headers)


class Checker:
    """Judges replies to one request."""

    def __init__(self, request: Request, model: Model, settings: Settings) -> None:
        self.model = model
        self.policy = Policy(request, settings)
        self.policy.check_format(model.format)
        self._extensions = Extensions.read(request.extra)
        self._is_prefilled = request.prefill
        prefill = request.messages[-1].content if request.prefill else ""
        self.prompt = prompt_in_answer(model.format) + (prefill if isinstance(prefill, str) else "")
        """This stands in for the real prompt, which only the server has seen."""

    @classmethod
    async def of(cls, request: Request, model: Model, settings: Settings) -> Self:
        """Raises `ApiError` for a request that we would refuse."""
        return await offloaded(lambda: cls(request, model, settings), tools=len(request.tools))

    async def check(self, reply: Reply) -> Findings:
        choices = reply.choices.values()
        size = sum(len(choice.text) + len(choice.reasoning) for choice in choices) * _COST_PER_CHAR
        size += sum(len(call.arguments) for choice in choices for call in choice.calls.values())
        if await offloaded(lambda: all(map(self._is_quick, choices)), size=size):
            return await offloaded(lambda: self._findings(reply), size=size)
        return await off_the_loop(lambda: self._findings(reply))

    def _is_quick(self, choice: ReceivedChoice) -> bool:
        """Whether every schema that applies to the choice can be checked in this process, in bounded time."""
        validations = [(self.policy.validator_of(call.name), call.arguments) for call in choice.calls.values()]
        validations.append((self.policy.answer_validator, choice.text))
        return all(validator is None or validator.is_quick(text) for validator, text in validations)

    def _findings(self, reply: Reply) -> Findings:
        faults, is_cut_off = [], False
        for index, choice in reply.choices.items():
            for kind, detail in (*self._faults_in_text(choice), *self._faults_in_calls(choice)):
                if choice.is_cut_off and kind in _EXCUSED_BY_THE_LIMIT:
                    is_cut_off = True
                else:
                    faults.append(Fault(kind, detail, index))
            is_cut_off |= _ends_in_half_a_call(choice)
        return Findings(faults, is_cut_off)

    def _faults_in_text(self, choice: ReceivedChoice) -> Iterator[tuple[FaultKind, str]]:
        policy, text = self.policy, choice.text
        answer_validator = None if choice.calls or choice.has_other_output else policy.answer_validator
        violation = _schema_violation(answer_validator, text)
        if answer_validator and not violation:
            return  # Markup inside an answer that fits its schema is only data.
        events = self._parse(self.prompt, text, choice)
        content = "".join(event.text for event in events if isinstance(event, Content))
        is_silent = not (text.strip() or choice.calls or choice.has_other_output)
        if is_silent and choice.reasoning and self.model.format.calls:
            # A call in reasoning counts only if no answer follows it. Otherwise it is a draft call.
            thought = self._parse(prompt_in_reasoning(self.model.format), choice.reasoning, choice)
            events += (event for event in thought if isinstance(event, Call))
        if fault := self._markup_fault(text, content, events):
            yield fault
        elif is_silent and not (self._is_prefilled or choice.met_stop_string):
            yield "empty_turn", "there is neither text nor a call"
        if answer_validator and self._extensions.inlines_reasoning:
            violation = _schema_violation(answer_validator, content)
        if violation:
            yield "invalid_output", violation

    def _parse(self, prompt: str, text: str, choice: ReceivedChoice) -> list[Event]:
        policy = self.policy
        session = open_session(self.model.format, policy.tools, prompt, reads_bare_json=policy.reads_bare_json)
        return session.feed(text) + session.finalize("length" if choice.is_cut_off else "stop")

    def _markup_fault(self, text: str, content: str, events: list[Event]) -> tuple[FaultKind, str] | None:
        """The call or markup that the server left in `text`, if any. `content` is what our own parser leaves of it."""
        for event in events:
            match event:
                case Call(name):
                    return "call_in_text", f"a call to {name} was not parsed"
                case Damaged() | Note("cut_off_call"):
                    return "call_in_text", "a broken call is in the text"
        # A client may ask for special tokens, or for reasoning in its tags.
        wants_markup = self._extensions.inlines_reasoning or not self._extensions.skip_special_tokens
        tools = () if self.policy.answer_validator else self.policy.tools
        watch = LeakWatch(tools, () if wants_markup else self.model.codec.foreign_tokens)
        watch.add(content)
        if (leak := watch.finish()) == "call":
            return "call_in_text", "the text holds a call in a syntax that is not the format's"
        if leak:
            return "leaked_markup", "the text holds a special token"
        if not wants_markup and _without_space(content) != _without_space(text):
            return "leaked_markup", "the text holds the format's markers"
        return None

    def _faults_in_calls(self, choice: ReceivedChoice) -> Iterator[tuple[FaultKind, str]]:
        policy, calls = self.policy, list(choice.calls.values())
        if _ends_in_half_a_call(choice):
            calls.pop()
        if policy.required and not calls:
            yield "missing_call", "tool_choice requires a call"
        if len(calls) > 1 and not policy.parallel:
            yield "forbidden_call", f"there are {len(calls)} calls, and one is allowed"
        for call in calls:
            if call.name not in policy.permitted:
                cause = "tool_choice forbids it" if call.name in policy.schemas else "there is no such tool"
                yield "forbidden_call", f"{call.name}: {cause}"
            elif not _is_an_object(call.arguments):
                yield "invalid_call", f"{call.name}: the arguments are not a JSON object"
            elif violation := _schema_violation(policy.validator_of(call.name), call.arguments):
                yield "invalid_call", f"{call.name}: {violation}"


def _schema_violation(validator: SchemaValidator | None, text: str) -> str | None:
    if (violation := validator(text) if validator else None) == TOO_COSTLY:
        raise TooCostly
    return violation


def _ends_in_half_a_call(choice: ReceivedChoice) -> bool:
    last = next(reversed(choice.calls.values()), None)
    return choice.is_cut_off and last is not None and not _is_an_object(last.arguments)


def _is_an_object(arguments: str) -> bool:
    try:
        return isinstance(loads_utf8(arguments), dict)
    except (ValueError, RecursionError):
        return False


def _without_space(text: str) -> str:
    return "".join(text.split())
