"""One request, sent once to one URL, and what was wrong with its reply."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

import httpx

from engine_adapter import MAX_EVENT_BYTES, UPSTREAM_TIMEOUT, EngineError, Json, dumps, error_from_response
from proxy.audit.checker import Checker, TooCostly
from proxy.audit.reading import ReplyReader, UnreadableReply
from proxy.audit.reply import Reply

NO_REPLY, MALFORMED, CUT_OFF = "no_reply", "malformed_reply", "cut_off"
_MEANING_OF_CUT_OFF = "the token limit came before the call or the answer"


@dataclass
class Trial:
    reply: Reply
    seconds: float
    problems: dict[str, str] = field(default_factory=dict)
    """The first detail of each kind: the checker's, `cut_off`, or a failure of the request itself."""
    was_left: bool = False
    """We had heard enough before the end."""

    @property
    def is_unanswered(self) -> bool:
        return self.reply.error is not None and self.reply.error.code in (NO_REPLY, UPSTREAM_TIMEOUT)

    def add_error(self, error: EngineError) -> None:
        self.reply.error = error
        is_ours = error.code in (NO_REPLY, MALFORMED)
        self.problems[str(error.code) if is_ours else f"error_{error.status}"] = error.message


async def send(
    client: httpx.AsyncClient,
    url: str,
    route: str,
    body: Json,
    checker: Checker | None,
    is_enough: Callable[[Reply], bool] = lambda _: False,
) -> Trial:
    """With no checker, only the request's own failure is a problem."""
    trial, start = Trial(Reply(), 0), monotonic()
    try:
        async with client.stream("POST", url + route.removeprefix("/v1"), content=dumps(body)) as response:
            await _read(response, route, trial, is_enough)
    except EngineError as error:
        trial.add_error(error)
    except httpx.ReadTimeout:
        silence = f"The upstream sent nothing for {client.timeout.read:g} s (--first-token-timeout)."
        trial.add_error(EngineError(504, silence, code=UPSTREAM_TIMEOUT))
    except httpx.HTTPError as error:
        trial.add_error(EngineError(502, str(error) or type(error).__name__, code=NO_REPLY))
    except UnreadableReply:
        trial.add_error(EngineError(502, "The reply is not in the route's dialect.", code=MALFORMED))
    trial.seconds = monotonic() - start
    if checker and not trial.problems:
        await _check(trial, checker)
    return trial


async def _read(response: httpx.Response, route: str, trial: Trial, is_enough: Callable[[Reply], bool]) -> None:
    if not response.is_success:
        raise error_from_response(response.status_code, response.headers, await response.aread())
    reader = ReplyReader(route, response.headers.get("Content-Type", ""), MAX_EVENT_BYTES)
    reply = trial.reply = reader.reply
    async for chunk in response.aiter_bytes():
        reader.feed(chunk)
        if is_enough(reply):
            trial.was_left = True
            return
    if error := reader.close().error:
        raise error
    if not reply.is_whole:
        raise EngineError(502, "The reply ended with no finish reason.", code=MALFORMED)


async def _check(trial: Trial, checker: Checker) -> None:
    try:
        findings = await checker.check(trial.reply)
    except TooCostly:
        trial.problems["unchecked"] = "a schema cannot be applied within the limits on time and memory"
        return
    for fault in findings.faults:
        trial.problems.setdefault(fault.kind, fault.detail)
    if findings.is_cut_off:
        trial.problems[CUT_OFF] = _MEANING_OF_CUT_OFF
