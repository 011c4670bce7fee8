"""What of a session's events reaches the client. A call that the policy objects to never does."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from parsers.events import Arguments, Call, CallOpened, Content, Damaged, Event, Note, Reasoning
from proxy.errors import INVALID_CALL, TurnFailure
from proxy.json_text import same_json
from proxy.reply import CallBegan, CallEnded, ReplyEvent, Report
from proxy.request import ToolCall
from proxy.turns.goal import Goal
from proxy.turns.policy import Policy
from proxy.turns.stops import Stops

_QUOTED_CHARACTERS = 2000


@dataclass
class Fault:
    """A call that could not be delivered, and what the model wrote after it, which waits so that order is kept."""

    goal: Goal
    description: str
    sequel: list[Call | Content | Reasoning] = field(default_factory=list)


class Delivery:
    def __init__(self, policy: Policy, stop: Sequence[str], report: Report) -> None:
        self._policy, self._stops, self._report = policy, Stops(stop) if stop else None, report
        self.out: list[ReplyEvent] = []
        self.calls: list[Call] = []
        """Those that were sent."""
        self.sound: list[Call] = []
        """Those that were sent, or wait behind a fault."""
        self.faults: list[Fault] = []
        self.answer: list[str] = []
        """Kept only where a schema will judge it."""
        self._live_id: str | None = None
        self._spoke = False
        self.begin(None, constrained=False)

    def begin(self, goal: Goal | None, constrained: bool) -> None:
        """A generation starts: the model's own if there is no goal."""
        policy = self._policy
        self._goal, self._constrained, self._sound_before = goal, constrained, len(self.sound)
        self.halted = False
        """Nothing more of this generation is wanted."""
        if not (goal and goal.forces_a_call):
            self.holds_answer = policy.check_answer is not None and not constrained
        self._unjudged: set[type] = {Arguments}
        """The kinds of event that go straight out."""
        # The client gets the reasoning of the model's own generation, and no other.
        if goal is None:
            self._unjudged.add(Reasoning)
            if not self._stops and policy.takes_any_text:
                self._unjudged.add(Content)

    @property
    def stop_string(self) -> str | None:
        return self._stops.fired if self._stops else None

    @property
    def whole_answer(self) -> str:
        """As the client gets it."""
        text = "".join(self.answer)
        return self._stops.cut(text) if self._stops else text

    @property
    def only_tried_to_call(self) -> bool:
        """No call is permitted, the model wrote one anyway, and so the client would get an empty reply."""
        refused = self._report.dropped.keys() & {"forbidden_call", "damaged_call"}
        return bool(refused) and not (self._policy.permitted or self._policy.check_answer or self._spoke)

    def may_stream(self, name: str) -> bool:
        """A call that may yet be withheld is held."""
        policy = self._policy
        waits = self.faults or self._goal or self.answer or (self.calls and not policy.parallel)
        return not waits and name in policy.permitted and (self._constrained or name not in policy.strict)

    def take(self, events: list[Event]) -> None:
        for event in events:
            if self.halted:
                return
            if type(event) in self._unjudged and not self.faults:
                self.out.append(event)  # type: ignore[arg-type]
            else:
                self._judge(event)

    def resume(self, fault: Fault) -> None:
        """Pass on what waited behind a fault."""
        for event in fault.sequel:
            if self.stop_string is not None:
                return
            if isinstance(event, Call):
                self._send(event)
            elif isinstance(event, Reasoning):
                self.out.append(event)
            elif self.calls or not (self._policy.required or self._policy.check_answer):
                self._say(event.text)

    def discard_answer(self) -> None:
        if self.answer:
            self._report.dropped["prose"] += 1
            self.answer.clear()

    def release(self) -> None:
        """Send the text that was held, because a call or the end of the turn comes next."""
        if self.holds_answer:
            self.holds_answer = False
            self._say("".join(self.answer))
        if self._stops and (held := self._stops.release()):
            self.out.append(Content(held))

    def _judge(self, event: Event) -> None:
        match event:
            case Note(kind, dropped):
                (self._report.dropped if dropped else self._report.repairs)[kind] += 1
                if dropped and self._live_id:
                    raise TurnFailure(INVALID_CALL, "The token limit cut off a call that was being streamed.")
            case Damaged(text, start, name):
                self._refuse("damaged_call", start, name, f"it cannot be read: {text}")
            case Call():
                self._call(event)
            case Content(text):
                self._content(text)
            case CallOpened(name):
                self._live_id = self._open(name, "")
            case Reasoning() if self._goal is None:
                self.faults[-1].sequel.append(event)

    def _content(self, text: str) -> None:
        policy, has_called = self._policy, bool(self.sound or self.faults)
        if has_called and self._constrained and (policy.required or policy.check_answer):
            return  # After its calls, our grammar lets a model begin prose only so that it can stop.
        if (self._goal and self._goal.forces_a_call) or (policy.required and not has_called):
            if text.strip():
                self._report.dropped["prose"] += 1
                self.halted = True
        elif self.faults:
            self.faults[-1].sequel.append(Content(text))
        elif policy.check_answer and not self.calls:
            self.answer.append(text)
            if not self.holds_answer:
                self._say(text)
        else:
            self._say(text)

    def _say(self, text: str) -> None:
        self._spoke = True
        if self._stops:
            text = self._stops.sift(text)
            self.halted = self._stops.fired is not None
        if text:
            self.out.append(Content(text))

    def _call(self, call: Call) -> None:
        repairing = self._goal is not None and self._goal.kind == "repair"
        if objection := self._policy.objection(call):
            self._refuse("forbidden_call", call.start, call.name, f"{objection}: {call.name} {call.arguments}")
        elif not (repairing and self._stands_already(call)):
            self.sound.append(call)
            if self.faults:
                self.faults[-1].sequel.append(call)
            else:
                self._send(call)
            self.halted |= repairing

    def _stands_already(self, call: Call) -> bool:
        """A model that is asked again may repeat an earlier call, and no tool may run twice for that."""
        return any(call.name == other.name and same_json(call.arguments, other.arguments) for other in self.sound)

    def _send(self, call: Call) -> None:
        if self.calls and not self._policy.parallel:
            self._report.dropped["extra_call"] += 1
            return
        id, self._live_id = self._live_id or self._open(call.name, call.arguments), None
        self.out.append(CallEnded(ToolCall(id, call.name, call.arguments)))
        self.calls.append(call)

    def _open(self, name: str, arguments: str) -> str:
        self.release()
        self.out.append(CallBegan(id := f"call_{secrets.token_hex(12)}", name, arguments))
        return id

    def _refuse(self, kind: str, start: int, name: str | None, cause: str) -> None:
        self._report.dropped[kind] += 1
        description = f"The model wrote a tool call, but {cause}"[:_QUOTED_CHARACTERS]
        if self._live_id:
            raise TurnFailure(INVALID_CALL, description)
        if self._policy.permitted:
            earlier = [call for call in self.sound[self._sound_before :] if call.start == start]
            self.faults.append(Fault(Goal("repair", name, start, earlier), description))
