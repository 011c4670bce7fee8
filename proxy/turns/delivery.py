"""What of a session's events reaches the client. A call that the policy objects to never does."""

import secrets
from dataclasses import dataclass, field

from parsers import events as parsed
from parsers.events import Arguments, Call, CallOpened, Content, Damaged, Note, Reasoning
from proxy.errors import INVALID_CALL, TurnFailure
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
    sequel: list[parsed.Event] = field(default_factory=list)


class Delivery:
    def __init__(self, policy: Policy, stops: Stops | None, report: Report) -> None:
        self._policy, self._stops, self._report = policy, stops, report
        self.out: list[ReplyEvent] = []
        self.calls: list[Call] = []
        self.faults: list[Fault] = []
        self.answer: list[str] = []
        """Kept only where a schema will judge it."""
        self.holds_answer = self.constrained = False
        self.only_calls = False
        """The generation under way is ours, and the client has had its reasoning and prose."""
        self.mutes_reasoning = False
        self.repairing = False
        self.halted = False
        """Nothing more of the generation under way is wanted."""
        self._sound: list[Call] = []
        self._live_id: str | None = None
        self._plain = not (stops or policy.required or policy.check_answer or (policy.tools and not policy.permitted))
        self._spoke = False

    @property
    def stop_string(self) -> str | None:
        return self._stops.fired if self._stops else None

    @property
    def only_tried_to_call(self) -> bool:
        """No call is permitted, the model wrote one anyway, and so the client would get an empty reply."""
        refused = self._report.dropped.keys() & {"forbidden_call", "damaged_call"}
        return bool(refused) and not (self._policy.permitted or self._policy.check_answer or self._spoke)

    def take(self, events: list[parsed.Event]) -> None:
        for event in events:
            if self.halted:
                return
            kind = type(event)
            flows = (kind is Content and self._plain) or (kind is Reasoning and not self.mutes_reasoning)
            if flows and not (self.faults or self.only_calls):
                self.out.append(event)  # type: ignore[arg-type]
            else:
                self._judge(event)

    def may_stream(self, name: str) -> bool:
        """A call that may yet be withheld is held."""
        policy = self._policy
        waits = self.faults or self.only_calls or self.answer or (self.calls and not policy.parallel)
        return not waits and name in policy.permitted and (self.constrained or name not in policy.strict)

    def release_answer(self) -> None:
        if self.holds_answer:
            self.holds_answer = False
            self._say("".join(self.answer))

    def finish(self) -> None:
        if self._stops and (held := self._stops.release()):
            self.out.append(Content(held))

    def _judge(self, event: parsed.Event) -> None:
        match event:
            case Note(kind, dropped):
                (self._report.dropped if dropped else self._report.repairs)[kind] += 1
                if dropped and self._live_id:
                    raise TurnFailure(
                        INVALID_CALL, "The token limit cut off a call whose arguments were being streamed."
                    )
            case Damaged(text, start, name):
                self._refuse("damaged_call", start, name, f"it cannot be read: {text}")
            case Call():
                self._call(event)
            case Content(text):
                self._content(text)
            case CallOpened(name):
                self._live_id = self._begin(name, "")
            case Arguments():
                self.out.append(event)
            case Reasoning() if self.faults and not self.mutes_reasoning:
                self.faults[-1].sequel.append(event)

    def _content(self, text: str) -> None:
        policy, has_called = self._policy, bool(self.calls or self.faults)
        # After its calls, our grammar lets a model begin prose only so that it can stop.
        trails = has_called and self.constrained and (policy.required or policy.check_answer)
        if self.only_calls or trails or (policy.required and not has_called):
            if text.strip() and not trails:
                self._report.dropped["prose"] += 1
                self.halted = True
        elif self.faults:
            self.faults[-1].sequel.append(Content(text))
        elif self._policy.check_answer and not self.calls:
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
        if objection := self._policy.objection(call):
            self._refuse("forbidden_call", call.start, call.name, f"{objection}: {call.name} {call.arguments}")
        elif self.repairing:
            self.halted = True
            # A model that is asked again may repeat a call that stands already.
            if not any((call.name, call.arguments) == (other.name, other.arguments) for other in self._sound):
                self.send(call)
        else:
            self._sound.append(call)
            if self.faults:
                self.faults[-1].sequel.append(call)
            else:
                self.send(call)

    def send(self, call: Call) -> None:
        if self.calls and not self._policy.parallel:
            self._report.dropped["extra_call"] += 1
            return
        self.release_answer()
        id, self._live_id = self._live_id or self._begin(call.name, call.arguments), None
        self.out.append(CallEnded(ToolCall(id, call.name, call.arguments)))
        self.calls.append(call)

    def resume(self, fault: Fault) -> None:
        """Pass on what waited behind a fault."""
        for event in fault.sequel:
            if self.stop_string is None:
                self.send(event) if isinstance(event, Call) else self._pass(event)

    def _pass(self, event: parsed.Event) -> None:
        if isinstance(event, Reasoning):
            self.out.append(event)
        elif isinstance(event, Content) and (self.calls or not self._policy.required):
            self._say(event.text)

    def _begin(self, name: str, arguments: str) -> str:
        self.release_answer()
        self.finish()
        self.out.append(CallBegan(id := f"call_{secrets.token_hex(12)}", name, arguments))
        return id

    def _refuse(self, kind: str, start: int, name: str | None, cause: str) -> None:
        self._report.dropped[kind] += 1
        description = f"The model wrote a tool call, but {cause}"[:_QUOTED_CHARACTERS]
        if self._live_id:
            raise TurnFailure(INVALID_CALL, description)
        if self._policy.permitted and not self.repairing:
            earlier = [call for call in self._sound if call.start == start]
            self.faults.append(Fault(Goal("repair", name, start, earlier), description))
