"""One run of `doctor`: it says what was detected, runs the checks or the operator's requests, and writes the report."""

from collections.abc import Sequence
from contextlib import AsyncExitStack

import click

from proxy.cli.doctor import DoctorSettings
from proxy.doctor.comparison import Comparison, caveats, count_valid
from proxy.doctor.report import check_writable, write_report
from proxy.doctor.request_file import SavedRequest, SavedRequests, read_saved_requests
from proxy.doctor.run_checks import run_checks
from proxy.doctor.run_requests import RoutedRequest, print_summary, run_requests
from proxy.doctor.target import Target, open_target
from proxy.settings import Settings
from proxy.terminal import visible

_INTERRUPTED_STATUS = 130


async def run(settings: DoctorSettings, backends: Sequence[Settings]) -> int:
    """Examine `backends`, which are some or all of the settings' models, and give the exit status."""
    if settings.report:
        check_writable(settings.report)
    notes: list[str] = []
    if settings.requests:
        comparisons, status = await _with_requests(read_saved_requests(settings.requests), settings, backends, notes)
    else:
        comparisons, status = await _with_checks(backends, notes)
    if settings.report:
        write_report(settings.report, comparisons, notes)
        click.echo(visible(f"The report is in {settings.report}."))
    return status


async def _with_checks(backends: Sequence[Settings], notes: list[str]) -> tuple[list[Comparison], int]:
    comparisons: list[Comparison] = []
    status = 0
    for backend in backends:
        click.echo(nl=bool(comparisons))  # A blank line goes between two models.
        async with open_target(backend) as target:
            await _describe(target, notes)
            found, failed = await run_checks(target)
        comparisons += found
        if failed:
            status = 1
    return comparisons, status


async def _with_requests(
    saved: SavedRequests, settings: DoctorSettings, backends: Sequence[Settings], notes: list[str]
) -> tuple[list[Comparison], int]:
    routed = [
        (index, request)
        for request in saved.found
        if (index := _backend_index(request, backends, settings)) is not None
    ]
    if unserved := len(saved.found) - len(routed):
        saved.skipped["the model is not in the config file, or has no upstream (--model sends all to one)"] = unserved
    for cause, count in saved.skipped.items():
        _note(f"Skipped {count}: {cause}.", notes)
    if not routed:
        raise click.ClickException("No request is left to send.")
    async with AsyncExitStack() as stack:
        targets = {}
        for index in sorted({index for index, _ in routed}):
            targets[index] = await stack.enter_async_context(open_target(backends[index]))
            await _describe(targets[index], notes)
        _note(f"Requests: {len(routed)}, from {settings.requests}. Repeats: {settings.repeats} each way.", notes)
        # Discovery comes first, so that a server that fails later cannot end the run and lose its results.
        work = [
            RoutedRequest(request, targets[index], await targets[index].model(request.body.get("model")))
            for index, request in routed
        ]
        comparisons = await run_requests(work, settings.repeats, settings.concurrency)
    if is_partial := len(comparisons) < len(routed):
        _note(f"Interrupted after {len(comparisons)} of them.", notes)
    for caveat in caveats(comparisons):
        _note(caveat, notes)
    print_summary(comparisons)
    if is_partial:
        return comparisons, _INTERRUPTED_STATUS
    return comparisons, 0 if _has_passed(comparisons) else 1


def _has_passed(comparisons: Sequence[Comparison]) -> bool:
    """Some reply must be valid too, since with the server down no request is worse than before."""
    if any(each.effect == "worse" or each.is_unanswered for each in comparisons):
        return False
    return any(count_valid(each.proxied) for each in comparisons)


def _backend_index(request: SavedRequest, backends: Sequence[Settings], settings: Settings) -> int | None:
    """Which backend gets the request, if any. The only model, or the one that --model picks, takes every name."""
    is_picked = len(backends) == 1 and settings.model in (backends[0].name, *backends[0].aliases)
    if is_picked or len(settings.backends) == 1:
        return 0
    asked = request.body.get("model")
    return next((index for index, backend in enumerate(backends) if asked in (backend.name, *backend.aliases)), None)


async def _describe(target: Target, notes: list[str]) -> None:
    name = target.backend.name
    summary = (await target.model()).summary()
    _note(f"[{name}] {summary}" if name else summary, notes)
    if len(target.entries) > 1 and not name:
        click.echo(f"The server has {len(target.entries)} models. --model picks the one to check.")


def _note(text: str, notes: list[str]) -> None:
    """Print a line, and keep it for the report."""
    click.echo(visible(text))
    notes.append(text)
