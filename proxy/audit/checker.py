"""What is wrong with a whole reply. Its text goes through a parser session, and its calls through the policy."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self, get_args

from engine_adapter import Headers, loads_utf8
from parsers import Call, Content, Damaged, Event, LeakWatch, Note, open_session, prompt_in_answer, prompt_in_reasoning
from proxy.audit.reply import Choice, Reply
from proxy.backends import Backend
from proxy.extensions import Extensions
from proxy.model import Model
from proxy.offload import offloaded
from proxy.request import Request
from proxy.settings import Settings
from proxy.turns.policy import Policy
from proxy.validation.validator import TOO_COSTLY, SchemaValidator, off_the_loop

Kind = Literal[
    "leaked_markup", "call_in_text", "missing_call", "forbidden_call", "invalid_call", "invalid_output", "empty_turn"
]
KINDS: tuple[Kind, ...] = get_args(Kind)

_SIZE_OF_A_CHARACTER = 8
"""Reading one can cost as much as parsing so many bytes of JSON."""
_LEFT_TO_THE_LIMIT = ("missing_call", "invalid_output", "empty_turn")


@dataclass(frozen=True, slots=True)
class Fault:
    kind: Kind
    detail: str
    """It may quote the reply, so it is never logged."""
    choice: int = 0


@dataclass(frozen=True, slots=True)
class Findings:
    faults: list[Fault]
    is_cut_off: bool = False
    """The limit came before what the request demands. That is reported to the client, and so is no fault."""

    @property
    def kinds(self) -> list[Kind]:
        return [kind for kind in KINDS if any(fault.kind == kind for fault in self.faults)]


class TooCostly(Exception):
    """A schema could not be applied within the limits on time and memory, so there is no verdict."""


async def model_for(backend: Backend, name: str | None, headers: Headers) -> Model:
    """Discovery renders and tokenises, and generates nothing."""
    return await backend.gateway.model(backend.model_for(name), headers)


class Checker:
    """Judges replies to one request."""

    def __init__(self, request: Request, model: Model, settings: Settings) -> None:
        self.model, self.policy = model, Policy(request, settings)
        self.policy.check_format(model.format)
        self._extensions, self._is_prefilled = Extensions.read(request.extra), request.prefill
        begun = request.messages[-1].content if request.prefill else ""
        self.prompt = prompt_in_answer(model.format) + (begun if isinstance(begun, str) else "")
        """Stands for the real prompt, which only the server has seen."""

    @classmethod
    async def of(cls, request: Request, model: Model, settings: Settings) -> Self:
        """Raises `ApiError` for a request that we would refuse."""
        return await offloaded(lambda: cls(request, model, settings), tools=len(request.tools))

    async def check(self, reply: Reply) -> Findings:
        choices = reply.choices.values()
        size = sum(len(choice.text) + len(choice.reasoning) for choice in choices) * _SIZE_OF_A_CHARACTER
        size += sum(len(call.arguments) for choice in choices for call in choice.calls.values())
        if await offloaded(lambda: all(map(self._is_quick, choices)), size=size):
            return await offloaded(lambda: self._findings(reply), size=size)
        return await off_the_loop(lambda: self._findings(reply))

    def _is_quick(self, choice: Choice) -> bool:
        checks = [(self.policy.validator_of(call.name), call.arguments) for call in choice.calls.values()]
        checks.append((self.policy.answer_validator, choice.text))
        return all(check is None or check.is_quick(text) for check, text in checks)

    def _findings(self, reply: Reply) -> Findings:
        faults, is_cut_off = [], False
        for index, choice in reply.choices.items():
            for kind, detail in (*self._in_text(choice), *self._in_calls(choice)):
                if choice.is_cut_off and kind in _LEFT_TO_THE_LIMIT:
                    is_cut_off = True
                else:
                    faults.append(Fault(kind, detail, index))
            is_cut_off |= _ends_in_half_a_call(choice)
        return Findings(faults, is_cut_off)

    def _in_text(self, choice: Choice) -> Iterator[tuple[Kind, str]]:
        policy, text = self.policy, choice.text
        must_fit = None if choice.calls or choice.has_other_output else policy.answer_validator
        breach = _breach(must_fit, text)
        if must_fit and not breach:
            return  # Whatever a fitting answer holds is data.
        events = self._read(self.prompt, text, choice)
        content = "".join(event.text for event in events if isinstance(event, Content))
        is_silent = not (text.strip() or choice.calls or choice.has_other_output)
        if is_silent and choice.reasoning and self.model.format.calls:
            # Before an answer, a call in reasoning is only a draft.
            thought = self._read(prompt_in_reasoning(self.model.format), choice.reasoning, choice)
            events += (event for event in thought if isinstance(event, Call))
        if fault := self._markup(text, content, events):
            yield fault
        elif is_silent and not (self._is_prefilled or choice.met_stop_string):
            yield "empty_turn", "there is neither text nor a call"
        if must_fit and self._extensions.inlines_reasoning:
            breach = _breach(must_fit, content)
        if breach:
            yield "invalid_output", breach

    def _read(self, prompt: str, text: str, choice: Choice) -> list[Event]:
        policy = self.policy
        session = open_session(self.model.format, policy.tools, prompt, reads_bare_json=policy.reads_bare_json)
        return session.feed(text) + session.finalize("length" if choice.is_cut_off else "stop")

    def _markup(self, text: str, content: str, events: list[Event]) -> tuple[Kind, str] | None:
        """`content` is what a session leaves of the text."""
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

    def _in_calls(self, choice: Choice) -> Iterator[tuple[Kind, str]]:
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
            elif breach := _breach(policy.validator_of(call.name), call.arguments):
                yield "invalid_call", f"{call.name}: {breach}"


def _breach(check: SchemaValidator | None, text: str) -> str | None:
    if (breach := check(text) if check else None) == TOO_COSTLY:
        raise TooCostly
    return breach


def _ends_in_half_a_call(choice: Choice) -> bool:
    last = next(reversed(choice.calls.values()), None)
    return choice.is_cut_off and last is not None and not _is_an_object(last.arguments)


def _is_an_object(arguments: str) -> bool:
    try:
        return isinstance(loads_utf8(arguments), dict)
    except (ValueError, RecursionError):
        return False


def _without_space(text: str) -> str:
    return "".join(text.split())
