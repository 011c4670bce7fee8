"""Sends the operator's own requests, directly and through the proxy."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from engine_adapter import Json
from proxy.audit.routes import CHAT
from proxy.doctor.comparison import Change, Comparison, headline
from proxy.doctor.request_file import Case
from proxy.doctor.target import Target
from proxy.doctor.trial import send
from proxy.model import Model
from proxy.server.lifecycle import all_of

_WARM_UP = {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1}


@dataclass(frozen=True)
class RoutedCase:
    """A request, and where it goes."""

    case: Case
    target: Target
    model: Model


async def resend(work: Sequence[RoutedCase], repeats: int, concurrency: int) -> list[Comparison]:
    """In the order of the work. After Ctrl-C, those that were finished."""
    finished: dict[int, Comparison] = {}
    waiting, changes = enumerate(work), Counter[Change]()
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=2 * repeats * len(work))

        async def take_from_the_queue() -> None:
            for number, routed in waiting:
                finished[number] = await _compare(routed, range(number, number + repeats), advance)
                changes[finished[number].change] += 1
                progress.update(bar, description=headline(changes))

        def advance() -> None:
            progress.advance(bar)

        try:
            for routed in {(each.target.proxy_url, each.model.card.id): each for each in work}.values():
                await _warm_up(routed.target, routed.model)
            await all_of(*(take_from_the_queue() for _ in range(concurrency)))
        except asyncio.CancelledError:
            if not finished:
                raise
    return [finished[number] for number in sorted(finished)]


async def _warm_up(target: Target, model: Model) -> None:
    """The proxy's discovery and the server's first batch must not count as the first request's time."""
    await send(target.client, target.proxy_url, CHAT, _WARM_UP | {"model": model.card.id}, None)


async def _compare(routed: RoutedCase, turns: range, advance: Callable[[], None]) -> Comparison:
    case, target, model = routed.case, routed.target, routed.model
    body, comparison = _with_usage(case) | {"model": model.card.id}, Comparison(case)
    checker = await target.checker(case.route, body, model)
    sides = [(target.direct_url, comparison.direct), (target.proxy_url, comparison.proxied)]
    for turn in turns:
        # The second finds the prompt in the server's cache, so the sides take turns to go first.
        for url, trials in reversed(sides) if turn % 2 else sides:
            trials.append(await send(target.client, url, case.route, body, checker))
            advance()
    return comparison


def _with_usage(case: Case) -> Json:
    """A Chat stream counts its tokens only if it is asked to."""
    options = case.body.get("stream_options") or {}
    if case.route == CHAT and case.body.get("stream") is True and isinstance(options, dict):
        return case.body | {"stream_options": options | {"include_usage": True}}
    return case.body
