"""Runs the built-in checks, and prints a row for each and then the remedies.

The proxy must pass every check that is not optional, and must never do worse than the server alone.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import click

from engine_adapter import UPSTREAM_TIMEOUT, EngineError
from proxy.audit.request_reader import CHAT
from proxy.doctor.checks import CHECKS, BuiltinCheck, CheckReply, is_rambling
from proxy.doctor.comparison import Comparison
from proxy.doctor.request_file import SavedRequest
from proxy.doctor.sending import MALFORMED, NO_REPLY, SendResult, send
from proxy.doctor.target import Target
from proxy.errors import INVALID_CALL, INVALID_OUTPUT, REQUIRED_CALL_MISSING
from proxy.terminal import visible

_COLUMN_WIDTH = 28
_MAX_FINDING_CHARS = 400

# The words for a failure, by its error code or by the kind of fault.
_TURN_FAILURES = {REQUIRED_CALL_MISSING: "no call", INVALID_CALL: "an invalid call", INVALID_OUTPUT: "invalid JSON"}
_BROKEN_REPLIES = {NO_REPLY: "no reply", MALFORMED: "a malformed stream"}
_LEAKS = {"call_in_text": "a call in the text", "leaked_markup": "leaked markup"}

_SEE_THE_LOG = "The request itself failed: see the server's log."
_CORRECTED = "Point clients at `tokensieve serve`, which corrects this."
_SAME_DIRECTLY = "The server alone fails this too, so nothing is lost."
_WORSE = "This is worse than the server alone."

# Two valid answers differ a little in their words and spaces, so the proxy's may be this much longer.
_SPARE_TOKENS = 6
_SPARE_SHARE = 0.25
_MIN_EVENTS_OF_A_STREAM = 4


@dataclass(frozen=True)
class CheckFailure:
    """Why a check failed, either directly or through the proxy."""

    text: str
    """A few words for the table, then perhaps a colon and the details."""
    remedy: str


CheckOutcome = CheckReply | CheckFailure
"""The reply if the check passed, and otherwise the failure."""


@dataclass(frozen=True)
class _Advice:
    """What to tell the operator about a check that failed on at least one side."""

    finding: str
    remedy: str
    fails_the_run: bool


async def run_checks(target: Target) -> tuple[list[Comparison], bool]:
    """Gives a comparison for each check, and whether the run has failed."""
    findings_by_remedy: dict[str, list[str]] = defaultdict(list)
    comparisons = []
    has_failed = False
    click.echo(f"\n{'Check':{_COLUMN_WIDTH}}{'Directly':{_COLUMN_WIDTH}}Through tokensieve")
    for check in CHECKS:
        comparison, advice = await _run_check(target, check)
        comparisons.append(comparison)
        if advice:
            findings_by_remedy[advice.remedy].append(f"{check.name}, {visible(advice.finding)[:_MAX_FINDING_CHARS]}")
            has_failed |= advice.fails_the_run
    notes = ["\n".join([*findings, f"    {remedy}"]) for remedy, findings in findings_by_remedy.items()]
    click.echo("\n" + ("\n".join(notes) or "Every check passes, both directly and through tokensieve."))
    return comparisons, has_failed


async def _run_check(target: Target, check: BuiltinCheck) -> tuple[Comparison, _Advice | None]:
    """Each cell of the row is printed as soon as it is known, which shows what a slow server is working on."""
    model = await target.model()
    body = check.body(model.card.id)
    checker = await target.checker(CHAT, body, model)
    click.echo(f"{check.name:{_COLUMN_WIDTH}}", nl=False)
    try:
        theirs = await send(target.client, target.direct_url, CHAT, body, checker, is_rambling)
        direct = _judge(check, theirs)
        _print_cell(check, direct, _COLUMN_WIDTH)
        ours = await send(target.client, target.proxy_url, CHAT, body, checker, is_rambling)
        proxied = fail_if_degraded(check, direct, _judge(check, ours))
        _print_cell(check, proxied, 0)
    finally:
        click.echo()
    request = SavedRequest(": ".join(filter(None, [target.backend.name, check.name])), CHAT, body)
    comparison = Comparison(request, [_with_outcome(theirs, direct)], [_with_outcome(ours, proxied)])
    return comparison, _advise(check, direct, proxied)


def _judge(check: BuiltinCheck, result: SendResult) -> CheckOutcome:
    if error := result.reply.error:
        return _failure_from(check, error)
    for kind, words in _LEAKS.items():
        if kind in result.problems:
            return CheckFailure(f"{words}: {result.reply.choice().text or result.problems[kind]}", check.remedy)
    reply = CheckReply.of(result)
    fault = check.find_fault(reply)
    return CheckFailure(fault, check.remedy) if fault else reply


def _failure_from(check: BuiltinCheck, error: EngineError) -> CheckFailure:
    """A timeout is raised and so ends the run, since each later check would wait just as long."""
    if error.code == UPSTREAM_TIMEOUT:
        raise EngineError(error.status, f"{error.message} If the server is only slow, raise that flag.")
    if error.code in _TURN_FAILURES:
        return CheckFailure(f"{_TURN_FAILURES[error.code]}: {error.message}", check.remedy)
    words = _BROKEN_REPLIES.get(error.code or "", f"error {error.status}")
    return CheckFailure(f"{words}: {error.message}", _SEE_THE_LOG if error.status >= 500 else check.remedy)


def fail_if_degraded(check: BuiltinCheck, direct: CheckOutcome, proxied: CheckOutcome) -> CheckOutcome:
    """Valid JSON through the proxy still fails if it takes clearly more tokens than directly, or no longer streams."""
    if not (check.output and isinstance(direct, CheckReply) and isinstance(proxied, CheckReply)):
        return proxied
    # Reasoning that the client receives is not waste, and its length varies widely.
    if direct.tokens and proxied.tokens and not proxied.has_reasoning:
        max_tokens = direct.tokens * (1 + _SPARE_SHARE) + _SPARE_TOKENS
        if proxied.tokens > max_tokens:
            return CheckFailure(f"costs {proxied.tokens} tokens: against {direct.tokens} directly", check.remedy)
    if direct.text_events >= _MIN_EVENTS_OF_A_STREAM and proxied.text_events == 1:
        return CheckFailure(f"not streamed: one event, against {direct.text_events} directly", check.remedy)
    return proxied


def _advise(check: BuiltinCheck, direct: CheckOutcome, proxied: CheckOutcome) -> _Advice | None:
    if isinstance(proxied, CheckReply):
        if isinstance(direct, CheckReply):
            return None
        return _Advice(f"directly: {direct.text}", _CORRECTED, fails_the_run=False)
    finding = f"through tokensieve: {proxied.text}"
    if isinstance(direct, CheckReply):
        return _Advice(finding, f"{_WORSE} {proxied.remedy}", fails_the_run=True)
    if check.optional:
        return _Advice(finding, _SAME_DIRECTLY, fails_the_run=False)
    return _Advice(finding, proxied.remedy, fails_the_run=True)


def _with_outcome(result: SendResult, outcome: CheckOutcome) -> SendResult:
    """For the report, the check's outcome replaces the `Checker`'s findings: only the check knows the right reply."""
    if isinstance(outcome, CheckReply):
        return replace(result, problems={})
    kind, _, detail = outcome.text.partition(": ")
    return replace(result, problems={kind: detail})


def _print_cell(check: BuiltinCheck, outcome: CheckOutcome, width: int) -> None:
    if isinstance(outcome, CheckFailure):
        text = f"FAIL {outcome.text.partition(':')[0]}"
    elif check.output and outcome.tokens:
        text = f"ok, {outcome.tokens} tokens, {'streamed' if outcome.text_events > 1 else 'at once'}"
    else:
        text = "ok"
    color = "red" if isinstance(outcome, CheckFailure) else "green"
    click.secho(visible(text)[: _COLUMN_WIDTH - 2].ljust(width), fg=color, nl=False)
