"""Sends the operator's own requests, directly and through the proxy, and prints what came of them."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from engine_adapter import Json
from proxy.audit.request_reader import CHAT
from proxy.doctor.comparison import EFFECTS, SIDES, Comparison, ProxyEffect, Totals, count_valid, headline
from proxy.doctor.request_file import SavedRequest
from proxy.doctor.sending import SendResult, send
from proxy.doctor.target import Target
from proxy.model import Model
from proxy.server.lifecycle import all_of
from proxy.terminal import visible

_WARM_UP = {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1}
_COLOURS = {"worse": "red", "fixed": "green", "better": "green", "still faulty": "yellow"}
"""Only requests with these effects get a row."""
_MAX_ROWS = 20
_MAX_DETAIL_CHARS = 200
_PIPED_WIDTH = 1000
"""When the output is piped, a capture's name must stay on one line, for grep and for `replay`."""


@dataclass(frozen=True)
class RoutedRequest:
    """A request, and where it goes."""

    request: SavedRequest
    target: Target
    model: Model


async def run_requests(work: Sequence[RoutedRequest], repeats: int, concurrency: int) -> list[Comparison]:
    """Gives the comparisons in the order of `work`. After Ctrl-C, it gives those that were finished."""
    finished: dict[int, Comparison] = {}
    waiting = enumerate(work)  # The tasks below share this iterator as their queue.
    effects = Counter[ProxyEffect]()
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=2 * repeats * len(work))

        async def take_from_the_queue() -> None:
            for number, routed in waiting:
                finished[number] = await _compare(routed, range(number, number + repeats), advance)
                effects[finished[number].effect] += 1
                progress.update(bar, description=headline(effects))

        def advance() -> None:
            progress.advance(bar)

        try:
            one_for_each_model = {(each.target.proxy_url, each.model.card.id): each for each in work}
            for routed in one_for_each_model.values():
                await _warm_up(routed.target, routed.model)
            await all_of(*(take_from_the_queue() for _ in range(concurrency)))
        except asyncio.CancelledError:
            if not finished:
                raise
    return [finished[number] for number in sorted(finished)]


async def _warm_up(target: Target, model: Model) -> None:
    """The proxy's discovery and the server's first batch must not count as the first request's time."""
    await send(target.client, target.proxy_url, CHAT, _WARM_UP | {"model": model.card.id}, None)


async def _compare(routed: RoutedRequest, rounds: range, advance: Callable[[], None]) -> Comparison:
    request, target, model = routed.request, routed.target, routed.model
    body = _with_usage(request) | {"model": model.card.id}
    comparison = Comparison(request)
    checker = await target.checker(request.route, body, model)
    sides = [(target.direct_url, comparison.direct), (target.proxy_url, comparison.proxied)]
    for round_number in rounds:
        # The side that goes second finds the prompt in the server's cache, so the sides take turns to go first.
        for url, results in reversed(sides) if round_number % 2 else sides:
            results.append(await send(target.client, url, request.route, body, checker))
            advance()
    return comparison


def _with_usage(request: SavedRequest) -> Json:
    """A Chat stream counts its tokens only if it is asked to."""
    options = request.body.get("stream_options") or {}
    if request.route == CHAT and request.body.get("stream") is True and isinstance(options, dict):
        return request.body | {"stream_options": options | {"include_usage": True}}
    return request.body


def print_summary(comparisons: Sequence[Comparison]) -> None:
    totals = Totals(comparisons)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    effects = _table("Request", "Change")
    for effect in (effect for effect in EFFECTS if effect in _COLOURS):
        found = [comparison for comparison in comparisons if comparison.effect == effect]
        word = Text(effect, _COLOURS[effect])
        shown = found if effect == "worse" else found[:_MAX_ROWS]
        for each in shown:
            effects.add_row(visible(each.request.place), word, _cell(each.direct), _cell(each.proxied))
        if len(shown) < len(found):
            effects.add_row(f"{len(found) - len(shown)} more", word)
    if effects.row_count:
        console.print(effects)
    figures = _table("")
    figures.add_row("Sound replies", *(f"{count} of {totals.replies}" for count in totals.valid))
    for label, direct, proxied in (*totals.problems, *totals.costs):
        figures.add_row(label, str(direct), str(proxied))
    console.print(figures)
    for each in (comparison for comparison in comparisons if comparison.effect == "worse"):
        for kind, detail in each.example_pair[1].problems.items():
            console.print(visible(f"{each.request.place}, {kind}: {detail[:_MAX_DETAIL_CHARS]}"), soft_wrap=True)
    console.print(f"{headline(totals.effects)}.", style="bold", soft_wrap=True)


def _table(*titles: str) -> Table:
    return Table(*(Column(title, overflow="fold") for title in (*titles, *SIDES)), box=box.SIMPLE_HEAD, pad_edge=False)


def _cell(results: Sequence[SendResult]) -> str:
    kinds = dict.fromkeys(kind for result in results for kind in result.problems)
    return ", ".join([f"{count_valid(results)}/{len(results)} sound", *kinds])
