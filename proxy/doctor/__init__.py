"""`tokensieve doctor`: what was detected, then the same requests sent to the server directly and through the proxy."""

from collections.abc import Sequence
from contextlib import AsyncExitStack

import click

from proxy.cli.doctor import DoctorSettings
from proxy.doctor.comparison import Comparison, caveats, sound
from proxy.doctor.probing import probe_all
from proxy.doctor.report import check_writable, write_report
from proxy.doctor.request_file import Case, Cases, read_cases
from proxy.doctor.resending import RoutedCase, resend
from proxy.doctor.summary import print_summary
from proxy.doctor.target import Target, examining
from proxy.settings import Settings
from proxy.terminal import visible

_INTERRUPTED = 130


async def run(settings: DoctorSettings, backends: Sequence[Settings]) -> int:
    """Examines these of the settings' models, and gives the exit status."""
    if settings.report:
        check_writable(settings.report)
    notes: list[str] = []
    if settings.requests:
        comparisons, status = await _with_requests(read_cases(settings.requests), settings, backends, notes)
    else:
        comparisons, status = await _with_probes(backends, notes)
    if settings.report:
        write_report(settings.report, comparisons, notes)
        click.echo(visible(f"The report is in {settings.report}."))
    return status


async def _with_probes(backends: Sequence[Settings], notes: list[str]) -> tuple[list[Comparison], int]:
    comparisons, status = list[Comparison](), 0
    for backend in backends:
        click.echo(nl=bool(comparisons))
        async with examining(backend) as target:
            await _describe(target, notes)
            found, failed = await probe_all(target)
        comparisons, status = comparisons + found, status | failed
    return comparisons, status


async def _with_requests(
    cases: Cases, settings: DoctorSettings, backends: Sequence[Settings], notes: list[str]
) -> tuple[list[Comparison], int]:
    routed = [(index, case) for case in cases.found if (index := _place_of(case, backends, settings)) is not None]
    if unserved := len(cases.found) - len(routed):
        cases.skipped["the model is not in the config file, or has no upstream (--model sends all to one)"] = unserved
    for cause, count in cases.skipped.items():
        _note(f"Skipped {count}: {cause}.", notes)
    if not routed:
        raise click.ClickException("No request is left to send.")
    async with AsyncExitStack() as stack:
        targets = {}
        for index in sorted({index for index, _ in routed}):
            targets[index] = await stack.enter_async_context(examining(backends[index]))
            await _describe(targets[index], notes)
        _note(f"Requests: {len(routed)}, from {settings.requests}. Repeats: {settings.repeats} each way.", notes)
        # Discovery comes first, so that a server that fails later cannot end the run and lose its results.
        work = [RoutedCase(case, targets[at], await targets[at].model(case.body.get("model"))) for at, case in routed]
        comparisons = await resend(work, settings.repeats, settings.concurrency)
    if is_partial := len(comparisons) < len(routed):
        _note(f"Interrupted after {len(comparisons)} of them.", notes)
    for caveat in caveats(comparisons):
        _note(caveat, notes)
    print_summary(comparisons)
    return comparisons, _INTERRUPTED if is_partial else int(not _is_proof(comparisons))


def _is_proof(comparisons: Sequence[Comparison]) -> bool:
    """No worse is not enough: with the server down, every request is no worse than before."""
    if any(each.change == "worse" or each.is_unanswered for each in comparisons):
        return False
    return any(sound(each.proxied) for each in comparisons)


def _place_of(case: Case, backends: Sequence[Settings], settings: Settings) -> int | None:
    """As in `serve`, a lone model takes every name. So does the one that `--model` picks."""
    is_picked = len(backends) == 1 and settings.model in (backends[0].name, *backends[0].aliases)
    if is_picked or len(settings.backends) == 1:
        return 0
    asked = case.body.get("model")
    return next((at for at, backend in enumerate(backends) if asked in (backend.name, *backend.aliases)), None)


async def _describe(target: Target, notes: list[str]) -> None:
    name, summary = target.backend.name, (await target.model()).summary()
    _note(f"[{name}] {summary}" if name else summary, notes)
    if len(target.entries) > 1 and not name:
        click.echo(f"The server has {len(target.entries)} models. --model picks the one to check.")


def _note(text: str, notes: list[str]) -> None:
    click.echo(visible(text))
    notes.append(text)
