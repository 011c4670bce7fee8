"""What of a session's events reaches the client. A call that the policy objects to never does."""

import secrets
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from engine_adapter import same_json
from parsers import Arguments, Call, CallOpened, Content, Damaged, Event, Note, Reasoning
from proxy.errors import INVALID_CALL, INVALID_OUTPUT, REQUIRED_CALL_MISSING, TurnFailure
from proxy.reply import CallBegan, CallEnded, ReplyEvent, Report
from proxy.request import ToolCall
from proxy.turns.answer import Answer
from proxy.turns.policy import Policy
from proxy.turns.retry import Retry
from proxy.validation.validator import SchemaValidator

MOST_REPAIRS = 4
_QUOTED_CHARACTERS = 2000
_CONTAINER_STARTS, _JSON_STARTS = tuple("{["), tuple('{["-0123456789tfn')

Events = Sequence[ReplyEvent]


@dataclass(frozen=True)
class Leeway:
    """How far a free generation may go. It depends on the engine as well as on the request."""

    holds_every_tool: bool
    """A call that breaks its schema is generated again, even if the tool is not strict."""
    resumes_under_schema: bool
    """An answer can go on under the output schema from where reasoning ended, so none need be written freely."""
    preamble_tokens: int
    """Under an output schema, how much prose may yet turn out to lead to a call."""
    only_reasons: bool = False
    """The first generation ends with its reasoning. The rest is written under the client's own grammar."""


class Filter:
    """Turns one choice's parser events into reply events, over all of its generations. It does no I/O."""

    def __init__(self, policy: Policy, leeway: Leeway, answer: Answer, report: Report) -> None:
        self._policy, self._leeway, self._report = policy, leeway, report
        self.answer = answer
        self.calls: list[Call] = []
        """Those that were sent."""
        self.first_refusal: str | None = None
        """What was wrong with the first call that the model wrote of its own accord and that we refused."""
        self.last_refused: str | None = None
        self.repair: Retry | None = None
        """For the bad call that all of `_waiting` waits behind, so that the model's order is kept."""
        self._waiting: deque[Retry | Call | Content | Reasoning] = deque()
        self._sound: list[Call] = []
        """The calls that were sent, or that wait."""
        self._repairs = 0
        self._live_id: str | None = None
        self._tried_to_call = False
        self.begin(None, is_constrained=False)

    def begin(self, retry: Retry | None, is_constrained: bool) -> None:
        """A generation starts: the first, if there is no retry."""
        policy, answer = self._policy, self.answer
        self._retry, self._is_constrained, self._sound_before = retry, is_constrained, len(self._sound)
        self._is_forced = retry is not None and retry.forces_a_call
        self.halted = False
        """Nothing more of this generation is wanted: it hit a stop string, wrote its repair, or cannot stand."""
        self._interrupts = retry is None or retry.goal == "resume"
        if not self._is_forced and policy.check_answer:
            if answer.pieces:
                self._report.dropped["prose"] += 1
            answer.pieces, answer.is_held = [], not is_constrained or (self._interrupts and bool(policy.permitted))
        self._unjudged: set[type] = {Arguments}
        """The kinds of event that go straight out."""
        # The client gets the reasoning of the first generation, and no other.
        if retry is None:
            self._unjudged.add(Reasoning)

    def passes(self, events: list[Event]) -> bool:
        """Whether `take` would return these events as they are. Nearly every token's are."""
        return len(events) == 1 and type(events[0]) in self._unjudged

    def is_quick(self, events: list[Event]) -> bool:
        """If not, `take` may wait for a check."""
        checks = ((self._check_for(event), event.arguments) for event in events if isinstance(event, Call))
        return all(check is None or check.is_quick(arguments) for check, arguments in checks)

    def take(self, events: list[Event]) -> Events:
        return [passed for event in events if not self.halted for passed in self._judge(event)]

    def stop_interrupting(self) -> None:
        """The generation has ended by itself, so no token is left to save."""
        self._interrupts = False

    def settle(self, may_repair: bool) -> Events:
        """After a generation: pass on what waits, up to the next bad call that is to be repaired."""
        events = [*self._give_up(self.repair)] if self.repair else []
        self.repair = None
        while self._waiting and not self.repair and self.answer.stop_string is None:
            match item := self._waiting.popleft():
                case Retry() if may_repair and self._repairs < MOST_REPAIRS and self._takes_another_call:
                    self.repair, self._repairs = item, self._repairs + 1
                case Retry():
                    events += self._give_up(item)
                case Call():
                    events += self._send(item)
                case Reasoning():
                    events.append(item)
                case Content(text) if self.calls or not (self._policy.required or self._policy.check_answer):
                    events += self.answer.say(text)
        return events

    def may_stream(self, name: str) -> bool:
        """A call that may yet be withheld is held."""
        policy = self._policy
        if self._leeway.only_reasons and self._retry is None:
            return True  # It goes no further than its name.
        waits = self._waiting or self._retry or self.answer.pieces or not self._takes_another_call
        is_checked = (name in policy.strict and not self._is_constrained) or (
            name not in policy.strict and policy.strict_tools
        )
        return not (waits or is_checked) and name in policy.permitted

    @property
    def has_a_call_to_deliver(self) -> bool:
        waiting = (self.repair, *self._waiting)
        return bool(self._sound) or any(isinstance(item, Retry) and item.fallback for item in waiting)

    @property
    def answer_is_unsent(self) -> bool:
        return self.answer.is_held or not self.answer.pieces

    @property
    def lacks_prose(self) -> bool:
        """No call is permitted, the model wrote one anyway, and so the client would get an empty reply."""
        return self._tried_to_call and not (self._policy.check_answer or self.answer.has_begun)

    def failure(self, answer_fault: str | None) -> TurnFailure | None:
        """Why the turn may not end in success."""
        if self.calls:
            return None
        if self.first_refusal:
            return TurnFailure(INVALID_CALL, self.first_refusal)
        if self._policy.required:
            return TurnFailure(REQUIRED_CALL_MISSING, "The request requires a tool call, and the model made none.")
        if answer_fault:
            answer = self.answer.whole[:_QUOTED_CHARACTERS]
            return TurnFailure(
                INVALID_OUTPUT, f"The model's answer does not fit the output format ({answer_fault}): {answer}"
            )
        return None

    @property
    def _takes_another_call(self) -> bool:
        return self._policy.parallel or not self.calls

    def _judge(self, event: Event) -> Events:
        match event:
            case _ if type(event) in self._unjudged:
                return [event]  # type: ignore[list-item]
            case _ if self._leeway.only_reasons and self._retry is None:
                self.halted = not isinstance(event, Note)
            case Content(text):
                return self._content(text)
            case Call():
                return self._call(event)
            case CallOpened(name):
                self._live_id = _new_id()
                return [*self.answer.release(), CallBegan(self._live_id, name, "")]
            case Damaged(text, start):
                return self._refuse("damaged_call", start, event.name, f"it cannot be read: {text}")
            case Note(kind, dropped):
                (self._report.dropped if dropped else self._report.repairs)[kind] += 1
                if dropped and self._live_id:
                    raise TurnFailure(INVALID_CALL, "The token limit cut off a call that was being streamed.")
            case Reasoning() if self._retry is None:
                self._waiting.append(event)
        return ()

    def _content(self, text: str) -> Events:
        policy, answer, has_called = self._policy, self.answer, bool(self._sound or self._waiting)
        events: Events = ()
        if has_called and self._is_constrained and policy.required:
            pass  # After its calls, our grammar lets a model begin prose only so that it can stop.
        elif self._is_forced or (policy.required and not has_called):
            if text.strip():
                self._report.dropped["prose"] += 1
                self.halted = True
        elif self._waiting:
            self._waiting.append(Content(text))
        elif policy.check_answer and not self.calls:
            events = answer.keep(text)
            self.halted = answer.is_held and self._interrupts and self._cannot_stand(answer.pieces)
        else:
            events = answer.say(text)
            if policy.takes_any_text and not answer.has_stops:
                self._unjudged.add(Content)
        self.halted |= answer.stop_string is not None
        return events

    def _cannot_stand(self, tokens: list[str]) -> bool:
        """Whether a free answer is better written under its schema, where it is sure to fit and can stream."""
        if tokens[0].lstrip().startswith(_CONTAINER_STARTS if self._policy.permitted else _JSON_STARTS):
            return self._leeway.resumes_under_schema
        return len(tokens) >= self._leeway.preamble_tokens

    def _call(self, call: Call) -> Events:
        policy, repair, check = self._policy, self.repair, self._check_for(call)
        fault = check(call.arguments) if check else None
        if not policy.permits(call.name):
            cause = f"the tool {call.name!r} is not permitted: {call.name} {call.arguments}"
            return self._refuse("forbidden_call", call.start, call.name, cause)
        if fault and call.name in policy.strict:
            cause = f"its arguments break the strict schema ({fault}): {call.name} {call.arguments}"
            return self._refuse("forbidden_call", call.start, call.name, cause, keeps_tool=True)
        if repair and (self._stands_already(call) or (repair.fallback and (fault or call.name != repair.tool))):
            return ()
        if fault:
            self._wait_for(Retry("repair", "broken_schema", call.name, call.start, self._earlier(call.start), call))
            return ()
        self._sound.append(call)
        if repair:
            self.repair, self.halted = None, True
        elif self._waiting:
            self._waiting.append(call)
            return ()
        return self._send(call)

    def _stands_already(self, call: Call) -> bool:
        """A model that is asked again may repeat an earlier call, and no tool may run twice for that."""
        return any(call.name == other.name and same_json(call.arguments, other.arguments) for other in self._sound)

    def _check_for(self, call: Call) -> SchemaValidator | None:
        """A tool that is not strict is checked only while a bad call could still be exchanged for a better one."""
        is_exchangeable = (self.repair and self.repair.fallback) or not (self._is_forced or self._live_id)
        is_held = call.name in self._policy.strict or (self._leeway.holds_every_tool and is_exchangeable)
        return self._policy.check_for(call.name) if is_held else None

    def _send(self, call: Call) -> Events:
        if not self._takes_another_call:
            self._report.dropped["extra_call"] += 1
            return ()
        self.calls.append(call)
        self.answer.follows_a_call = True
        id, was_live, self._live_id = self._live_id or _new_id(), bool(self._live_id), None
        ended = CallEnded(ToolCall(id, call.name, call.arguments))
        return [ended] if was_live else [*self.answer.release(), CallBegan(id, call.name, call.arguments), ended]

    def _refuse(self, kind: str, start: int, name: str | None, cause: str, keeps_tool: bool = False) -> Events:
        self._report.dropped[kind] += 1
        description = f"The model wrote a tool call, but {cause}"[:_QUOTED_CHARACTERS]
        if self._live_id:
            raise TurnFailure(INVALID_CALL, description)
        self.last_refused = name
        if not self._policy.permitted:
            self._tried_to_call = True
        elif not self._is_forced:
            self.first_refusal = self.first_refusal or description
            self._wait_for(Retry("repair", "damaged_call", name if keeps_tool else None, start, self._earlier(start)))
        return ()

    def _wait_for(self, repair: Retry) -> None:
        self._waiting.append(repair)
        self._unjudged.clear()

    def _give_up(self, repair: Retry) -> Events:
        if repair.fallback is None:
            return ()
        self._sound.append(repair.fallback)
        return self._send(repair.fallback)

    def _earlier(self, start: int) -> list[Call]:
        return [call for call in self._sound[self._sound_before :] if call.start == start]


def _new_id() -> str:
    return f"call_{secrets.token_hex(12)}"
