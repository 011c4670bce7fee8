"""Sends the built-in probes, and prints a row for each and then the remedies."""

from collections import defaultdict
from dataclasses import replace

import click

from proxy.audit.routes import CHAT
from proxy.doctor.answer import Answer, rambles
from proxy.doctor.attempt import Fault, outcome_of
from proxy.doctor.checks import PROBES, Probe
from proxy.doctor.comparison import Comparison
from proxy.doctor.request_file import Case
from proxy.doctor.target import Target
from proxy.doctor.trial import Trial, send
from proxy.doctor.verdict import Verdict, verdict, with_losses
from proxy.terminal import visible

_COLUMN = 28


async def probe_all(target: Target) -> tuple[list[Comparison], bool]:
    """Also says whether the proxy failed a probe that it must pass, or did worse than the server alone."""
    findings_by_remedy: dict[str, list[str]] = defaultdict(list)
    comparisons, failed = [], False
    click.echo(f"\n{'Probe':{_COLUMN}}{'Directly':{_COLUMN}}Through tokensieve")
    for probe in PROBES:
        comparison, found = await _row(target, probe)
        comparisons.append(comparison)
        if found:
            findings_by_remedy[found.remedy].append(f"{probe.name}, {visible(found.finding)[:400]}")
            failed |= found.fails
    notes = ["\n".join([*findings, f"    {remedy}"]) for remedy, findings in findings_by_remedy.items()]
    click.echo("\n" + ("\n".join(notes) or "Every probe passes, both directly and through tokensieve."))
    return comparisons, failed


async def _row(target: Target, probe: Probe) -> tuple[Comparison, Verdict | None]:
    """Each cell is printed once it is known, which shows what a slow server is working on."""
    model = await target.model()
    body = probe.body(model.card.id)
    checker = await target.checker(CHAT, body, model)
    click.echo(f"{probe.name:{_COLUMN}}", nl=False)
    try:
        theirs = await send(target.client, target.direct_url, CHAT, body, checker, rambles)
        direct = outcome_of(probe, theirs)
        _print_cell(probe, direct, _COLUMN)
        ours = await send(target.client, target.proxy_url, CHAT, body, checker, rambles)
        proxied = with_losses(probe, direct, outcome_of(probe, ours))
        _print_cell(probe, proxied, 0)
    finally:
        click.echo()
    name = ": ".join(filter(None, [target.backend.name, probe.name]))
    comparison = Comparison(Case(name, CHAT, body), [_as_judged(theirs, direct)], [_as_judged(ours, proxied)])
    return comparison, verdict(probe, direct, proxied)


def _as_judged(trial: Trial, outcome: Answer | Fault) -> Trial:
    """A probe knows what the right reply is, which the checker does not."""
    kind, _, detail = outcome.text.partition(": ") if isinstance(outcome, Fault) else ("", "", "")
    return replace(trial, problems={kind: detail} if kind else {})


def _print_cell(probe: Probe, outcome: Answer | Fault, width: int) -> None:
    if isinstance(outcome, Fault):
        text = f"FAIL {outcome.text.partition(':')[0]}"
    elif probe.output and outcome.tokens:
        text = f"ok, {outcome.tokens} tokens, {'streamed' if outcome.text_events > 1 else 'at once'}"
    else:
        text = "ok"
    color = "red" if isinstance(outcome, Fault) else "green"
    click.secho(visible(text)[: _COLUMN - 2].ljust(width), fg=color, nl=False)
