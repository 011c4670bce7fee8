"""Deciding which of a session's events reach the client. A call that breaks the policy never does."""

import secrets
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from engine_adapter import same_json
from parsers import Arguments, Call, CallOpened, Content, Damaged, Event, Note, Reasoning
from proxy.errors import INVALID_CALL, INVALID_OUTPUT, REQUIRED_CALL_MISSING, TurnFailure
from proxy.reply import CallBegan, CallEnded, ReplyEvent, Report
from proxy.request import ToolCall
from proxy.turns.answer import AnswerBuffer
from proxy.turns.policy import Policy
from proxy.turns.retry import Retry
from proxy.validation.validator import SchemaValidator

MAX_REPAIRS = 4
_MAX_QUOTED_CHARACTERS = 2000
_CONTAINER_STARTS = tuple("{[")
_JSON_STARTS = tuple('{["-0123456789tfn')

ReplyEvents = Sequence[ReplyEvent]


@dataclass(frozen=True)
class FilterRules:
    """The rules that depend on the engine as well as on the request. The others are in `Policy`."""

    enforces_every_schema: bool
    """A call that breaks its schema is generated again, even if the tool is not strict."""
    resumes_under_schema: bool
    """A retry can keep the reasoning and write the answer under the output schema."""
    reasons_first: bool = False
    """The first generation ends with its reasoning, and a second writes the rest under the client's own grammar."""


class PolicyFilter:
    """Turns one choice's parser events into reply events, over all of its generations. It does no I/O.

    After a bad call, later events wait in a queue until a retry has repaired it, so that the model's order is kept.
    """

    def __init__(self, policy: Policy, rules: FilterRules, answer: AnswerBuffer, report: Report) -> None:
        self._policy, self._rules, self._report = policy, rules, report
        self.answer = answer
        self.sent_calls: list[Call] = []
        self._accepted_calls: list[Call] = []
        """The valid calls: those that were sent, and those in the queue."""
        self._queue: deque[Retry | Call | Content | Reasoning] = deque()
        self.repair: Retry | None = None
        """The retry for the bad call that the queue is waiting for."""
        self._repair_count = 0
        self.first_refusal: str | None = None
        """Why we refused the first bad call, counting only calls that the model made without being forced."""
        self.last_refused_tool: str | None = None
        self._live_call_id: str | None = None
        """The call whose arguments are being streamed, under `--stream-arguments`."""
        self._called_when_forbidden = False
        self.begin(None, is_constrained=False)

    def begin(self, retry: Retry | None, is_constrained: bool) -> None:
        """Start on a generation. `retry` is None for the first."""
        policy, answer = self._policy, self.answer
        self._retry, self._is_constrained = retry, is_constrained
        self._is_forced = retry is not None and retry.forces_a_call
        self._accepted_before = len(self._accepted_calls)
        self.halted = False
        """The rest of this generation is not wanted: it hit a stop string, wrote its repair, or broke the policy."""
        self._may_interrupt = retry is None or retry.goal == "resume"
        """An answer that needs the output schema may be stopped early, to be written again under it."""
        if not self._is_forced and policy.answer_validator:
            if answer.recorded:
                self._report.dropped["prose"] += 1
            answer.recorded = []
            answer.is_held = not is_constrained or (self._may_interrupt and bool(policy.permitted))
        self._passing_types: set[type] = {Arguments}
        """Events of these types go to the client as they are."""
        # The client gets the reasoning of the first generation, and no other.
        if retry is None:
            self._passing_types.add(Reasoning)

    def passes(self, events: list[Event]) -> bool:
        """The fast path, for nearly every token: whether `apply` would return these events unchanged."""
        return len(events) == 1 and type(events[0]) in self._passing_types

    def is_quick(self, events: list[Event]) -> bool:
        """Whether `apply` may run on the event loop. If not, it may wait for a slow validation."""
        calls = ((self._validator_of(event), event.arguments) for event in events if isinstance(event, Call))
        return all(validator is None or validator.is_quick(arguments) for validator, arguments in calls)

    def apply(self, events: list[Event]) -> ReplyEvents:
        return [passed for event in events if not self.halted for passed in self._on_event(event)]

    def stop_interrupting(self) -> None:
        """Call when the generation has ended by itself. Interrupting it would no longer save any token."""
        self._may_interrupt = False

    def drain_queue(self, may_repair: bool) -> ReplyEvents:
        """Between generations, send what waits, up to the next bad call. That call's retry is left in `repair`."""
        events = [*self._give_up(self.repair)] if self.repair else []
        self.repair = None
        while self._queue and not self.repair and self.answer.stop_string is None:
            match item := self._queue.popleft():
                case Retry() if may_repair and self._repair_count < MAX_REPAIRS and self._allows_another_call:
                    self.repair = item
                    self._repair_count += 1
                case Retry():
                    events += self._give_up(item)
                case Call():
                    events += self._send(item)
                case Reasoning():
                    events.append(item)
                case Content(text) if self.sent_calls or not (self._policy.required or self._policy.answer_validator):
                    events += self.answer.send(text)
        return events

    def may_stream(self, name: str) -> bool:
        """Whether a call to this tool may be sent before it is complete. One that we may yet refuse may not."""
        policy = self._policy
        if self._wants_only_reasoning:
            return True  # We then hear of the call at its name, and halt there.
        must_wait = self._queue or self._retry or self.answer.recorded or not self._allows_another_call
        needs_validation = not self._is_constrained if name in policy.strict else policy.strict_tools
        return not (must_wait or needs_validation) and name in policy.permitted

    @property
    def has_a_call_to_deliver(self) -> bool:
        waiting = (self.repair, *self._queue)
        return bool(self._accepted_calls) or any(isinstance(item, Retry) and item.fallback for item in waiting)

    @property
    def answer_is_unsent(self) -> bool:
        return self.answer.is_held or not self.answer.recorded

    @property
    def lacks_prose(self) -> bool:
        """No call is permitted, the model wrote one anyway, and so the client would get an empty reply."""
        return self._called_when_forbidden and not (self._policy.answer_validator or self.answer.has_begun)

    def failure(self, answer_error: str | None) -> TurnFailure | None:
        """Why the turn may not end in success, if it may not. `answer_error` is from the output schema."""
        if self.sent_calls:
            return None
        if self.first_refusal:
            return TurnFailure(INVALID_CALL, self.first_refusal)
        if self._policy.required:
            return TurnFailure(REQUIRED_CALL_MISSING, "The request requires a tool call, and the model made none.")
        if answer_error:
            answer = self.answer.recorded_text[:_MAX_QUOTED_CHARACTERS]
            return TurnFailure(
                INVALID_OUTPUT, f"The model's answer does not fit the output format ({answer_error}): {answer}"
            )
        return None

    @property
    def _allows_another_call(self) -> bool:
        return self._policy.parallel or not self.sent_calls

    @property
    def _wants_only_reasoning(self) -> bool:
        return self._rules.reasons_first and self._retry is None

    def _on_event(self, event: Event) -> ReplyEvents:
        match event:
            case _ if type(event) in self._passing_types:
                return [event]  # type: ignore[list-item]
            case _ if self._wants_only_reasoning:
                self.halted = not isinstance(event, Note)
            case Content(text):
                return self._on_content(text)
            case Call():
                return self._on_call(event)
            case CallOpened(name):
                self._live_call_id = _new_call_id()
                return [*self.answer.release(), CallBegan(self._live_call_id, name, "")]
            case Damaged(text, start):
                return self._refuse("damaged_call", start, event.name, f"it cannot be read: {text}")
            case Note(kind, dropped):
                (self._report.dropped if dropped else self._report.repairs)[kind] += 1
                if dropped and self._live_call_id:
                    raise TurnFailure(INVALID_CALL, "The token limit cut off a call that was being streamed.")
            case Reasoning() if self._retry is None:
                self._queue.append(event)
        return ()

    def _on_content(self, text: str) -> ReplyEvents:
        policy, answer = self._policy, self.answer
        has_called = bool(self._accepted_calls or self._queue)
        events: ReplyEvents = ()
        if has_called and self._is_constrained and policy.required:
            pass  # After the calls, our grammar allows the start of prose only so that the model can stop.
        elif self._is_forced or (policy.required and not has_called):
            # Prose where a call is due. Halting now leaves the most tokens for the retry that forces the call.
            if text.strip():
                self._report.dropped["prose"] += 1
                self.halted = True
        elif self._queue:
            self._queue.append(Content(text))
        elif policy.answer_validator and not self.sent_calls:
            events = answer.record(text)
            self.halted = answer.is_held and self._may_interrupt and self._should_restart(answer.recorded)
        else:
            events = answer.send(text)
            if policy.accepts_any_text and not answer.has_stops:
                self._passing_types.add(Content)
        self.halted |= answer.stop_string is not None
        return events

    def _should_restart(self, tokens: list[str]) -> bool:
        """Whether to stop a free answer and write it under the output schema, where it is sure to fit and can stream.

        JSON is restarted at its first token. Prose gets a few tokens first, in case it leads to a call.
        """
        if tokens[0].lstrip().startswith(_CONTAINER_STARTS if self._policy.permitted else _JSON_STARTS):
            return self._rules.resumes_under_schema
        return len(tokens) >= self._policy.preamble_tokens

    def _on_call(self, call: Call) -> ReplyEvents:
        policy, repair = self._policy, self.repair
        validator = self._validator_of(call)
        schema_error = validator(call.arguments) if validator else None
        if not policy.permits(call.name):
            cause = f"the tool {call.name!r} is not permitted: {call.name} {call.arguments}"
            return self._refuse("forbidden_call", call.start, call.name, cause)
        if schema_error and call.name in policy.strict:
            cause = f"its arguments break the strict schema ({schema_error}): {call.name} {call.arguments}"
            return self._refuse("forbidden_call", call.start, call.name, cause, keeps_tool=True)
        if repair:
            is_no_better = repair.fallback and (schema_error or call.name != repair.tool)
            if is_no_better or self._is_repeat(call):
                return ()
        if schema_error:
            earlier = self._accepted_in_section(call.start)
            self._enqueue_repair(Retry("repair", "broken_schema", call.name, call.start, earlier, fallback=call))
            return ()
        self._accepted_calls.append(call)
        if repair:
            self.repair = None
            self.halted = True
        elif self._queue:
            self._queue.append(call)
            return ()
        return self._send(call)

    def _is_repeat(self, call: Call) -> bool:
        """A model that is asked again may repeat an earlier call, and no tool may run twice because of that."""
        accepted = self._accepted_calls
        return any(call.name == other.name and same_json(call.arguments, other.arguments) for other in accepted)

    def _validator_of(self, call: Call) -> SchemaValidator | None:
        """A tool that is not strict is validated only while a bad call could still be replaced by a better one."""
        is_replaceable = (self.repair and self.repair.fallback) or not (self._is_forced or self._live_call_id)
        is_enforced = call.name in self._policy.strict or (self._rules.enforces_every_schema and is_replaceable)
        return self._policy.validator_of(call.name) if is_enforced else None

    def _send(self, call: Call) -> ReplyEvents:
        if not self._allows_another_call:
            self._report.dropped["extra_call"] += 1
            return ()
        self.sent_calls.append(call)
        self.answer.follows_a_call = True
        live_id, self._live_call_id = self._live_call_id, None
        id = live_id or _new_call_id()
        ended = CallEnded(ToolCall(id, call.name, call.arguments))
        return [ended] if live_id else [*self.answer.release(), CallBegan(id, call.name, call.arguments), ended]

    def _refuse(self, kind: str, start: int, name: str | None, cause: str, keeps_tool: bool = False) -> ReplyEvents:
        """Drop a bad call, and queue its repair. With `keeps_tool`, the repair must call the same tool."""
        self._report.dropped[kind] += 1
        description = f"The model wrote a tool call, but {cause}"[:_MAX_QUOTED_CHARACTERS]
        if self._live_call_id:
            raise TurnFailure(INVALID_CALL, description)
        self.last_refused_tool = name
        if not self._policy.permitted:
            self._called_when_forbidden = True
        elif not self._is_forced:
            self.first_refusal = self.first_refusal or description
            tool = name if keeps_tool else None
            self._enqueue_repair(Retry("repair", "damaged_call", tool, start, self._accepted_in_section(start)))
        return ()

    def _enqueue_repair(self, repair: Retry) -> None:
        self._queue.append(repair)
        self._passing_types.clear()

    def _give_up(self, repair: Retry) -> ReplyEvents:
        """The repair failed, or cannot be made. Send the call as first written, where that is allowed."""
        if repair.fallback is None:
            return ()
        self._accepted_calls.append(repair.fallback)
        return self._send(repair.fallback)

    def _accepted_in_section(self, start: int) -> list[Call]:
        """This generation's valid calls in the section of calls that begins at the offset `start`."""
        return [call for call in self._accepted_calls[self._accepted_before :] if call.start == start]


def _new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
