"""Sends one request to one URL, and finds what is wrong with its reply."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

import httpx

from engine_adapter import MAX_EVENT_BYTES, UPSTREAM_TIMEOUT, EngineError, Json, dumps, error_from_response
from proxy.audit.checker import Checker, TooCostly
from proxy.audit.received import Reply
from proxy.audit.reply_reader import ReplyReader, UnreadableReply

NO_REPLY, MALFORMED, CUT_OFF = "no_reply", "malformed_reply", "cut_off"
_MEANING_OF_CUT_OFF = "the token limit came before the call or the answer"


@dataclass
class SendResult:
    """What came of sending a request once."""

    reply: Reply
    seconds: float
    problems: dict[str, str] = field(default_factory=dict)
    """A detail for each kind of problem: a fault that the checker found, `cut_off`, or an error of the request."""
    was_abandoned: bool = False
    """We stopped reading before the reply's end."""

    @property
    def is_unanswered(self) -> bool:
        return self.reply.error is not None and self.reply.error.code in (NO_REPLY, UPSTREAM_TIMEOUT)

    def add_error(self, error: EngineError) -> None:
        self.reply.error = error
        kind = error.code if error.code in (NO_REPLY, MALFORMED) else f"error_{error.status}"
        self.problems[str(kind)] = error.message


async def send(
    client: httpx.AsyncClient,
    url: str,
    route: str,
    body: Json,
    checker: Checker | None,
    should_abandon: Callable[[Reply], bool] = lambda _: False,
) -> SendResult:
    """Without a checker, only an error counts as a problem. Reading stops early once `should_abandon` says so."""
    result = SendResult(Reply(), seconds=0)
    start = monotonic()
    try:
        async with client.stream("POST", url + route.removeprefix("/v1"), content=dumps(body)) as response:
            await _read_reply(response, route, result, should_abandon)
    except EngineError as error:
        result.add_error(error)
    except httpx.ReadTimeout:
        silence = f"The upstream sent nothing for {client.timeout.read:g} s (--first-token-timeout)."
        result.add_error(EngineError(504, silence, code=UPSTREAM_TIMEOUT))
    except httpx.HTTPError as error:
        result.add_error(EngineError(502, str(error) or type(error).__name__, code=NO_REPLY))
    except UnreadableReply:
        result.add_error(EngineError(502, "The reply is not in the route's dialect.", code=MALFORMED))
    result.seconds = monotonic() - start
    if checker and not result.problems:
        await _add_findings(result, checker)
    return result


async def _read_reply(
    response: httpx.Response, route: str, result: SendResult, should_abandon: Callable[[Reply], bool]
) -> None:
    if not response.is_success:
        raise error_from_response(response.status_code, response.headers, await response.aread())
    reader = ReplyReader(route, response.headers.get("Content-Type", ""), MAX_EVENT_BYTES)
    reply = result.reply = reader.reply
    async for chunk in response.aiter_bytes():
        reader.feed(chunk)
        if should_abandon(reply):
            result.was_abandoned = True
            return
    if error := reader.close().error:
        raise error
    if not reply.is_whole:
        raise EngineError(502, "The reply ended with no finish reason.", code=MALFORMED)


async def _add_findings(result: SendResult, checker: Checker) -> None:
    try:
        findings = await checker.check(result.reply)
    except TooCostly:
        result.problems["unchecked"] = "a schema cannot be applied within the limits on time and memory"
        return
    for fault in findings.faults:
        result.problems.setdefault(fault.kind, fault.detail)
    if findings.is_cut_off:
        result.problems[CUT_OFF] = _MEANING_OF_CUT_OFF
