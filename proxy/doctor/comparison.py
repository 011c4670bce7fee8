"""Compares a request's results directly and through the proxy, and adds up the comparisons of all requests."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, get_args

from proxy.doctor.request_file import SavedRequest
from proxy.doctor.sending import SendResult

ProxyEffect = Literal["worse", "fixed", "better", "still faulty", "same"]
EFFECTS: tuple[ProxyEffect, ...] = get_args(ProxyEffect)
"""What the proxy can do to a request's replies, with what an operator most needs to see first."""
SIDES = ("Directly", "Through tokensieve")


@dataclass
class Comparison:
    """One request, and the result of each repeat on each side."""

    request: SavedRequest
    direct: list[SendResult] = field(default_factory=list)
    proxied: list[SendResult] = field(default_factory=list)

    @property
    def effect(self) -> ProxyEffect:
        before, after = count_valid(self.direct), count_valid(self.proxied)
        is_valid_now = after == len(self.proxied)
        if after == before:
            return "same" if is_valid_now else "still faulty"
        if after < before:
            return "worse"
        return "fixed" if is_valid_now else "better"

    @property
    def example_pair(self) -> tuple[SendResult, SendResult]:
        """The two replies that show the effect best."""
        direct = _example(self.direct, is_valid=self.effect in ("worse", "same"))
        proxied = _example(self.proxied, is_valid=self.effect in ("fixed", "better", "same"))
        return direct, proxied

    @property
    def is_alike(self) -> bool:
        """Whether some reply through the proxy has the same words and calls as some direct one."""
        return not set(map(_normalized, self.direct)).isdisjoint(map(_normalized, self.proxied))

    @property
    def varies(self) -> bool:
        """Whether the repeats on one side were partly valid and partly faulty."""
        return any(0 < count_valid(side) < len(side) for side in (self.direct, self.proxied))

    @property
    def is_unanswered(self) -> bool:
        return all(result.is_unanswered for result in self.direct)


def count_valid(results: Sequence[SendResult]) -> int:
    """How many results have no problem. The output calls these "sound", as shadow mode's metric does."""
    return sum(not result.problems for result in results)


def _example(results: list[SendResult], is_valid: bool) -> SendResult:
    return next((result for result in results if is_valid != bool(result.problems)), results[0])


def _normalized(result: SendResult) -> str:
    """The reply without white space, since servers space their text and arguments in their own ways."""
    messages = [choice.message() for _, choice in sorted(result.reply.choices.items())]
    return "".join(json.dumps(messages).replace("\\n", "").split())


def caveats(comparisons: Sequence[Comparison]) -> list[str]:
    """Notes on what the totals alone would hide."""
    notes = []
    if count := sum(each.is_unanswered for each in comparisons):
        notes.append(f"Not answered by the server: {count}. These prove nothing.")
    if count := sum(each.effect == "same" and not each.is_alike for each in comparisons):
        notes.append(f"Sound both ways, but with other words or calls: {count}. --report shows them.")
    if count := sum(each.effect == "worse" and each.varies for each in comparisons):
        notes.append(f"Worse, but varying between repeats: {count}. To rule out chance, raise --repeats.")
    return notes


class Totals:
    """The figures over all requests. A row of `problems` or `costs` has a label, then a figure for each side."""

    def __init__(self, comparisons: Sequence[Comparison]) -> None:
        self.effects = Counter(comparison.effect for comparison in comparisons)
        pairs = [pair for each in comparisons for pair in zip(each.direct, each.proxied, strict=True)]
        direct, proxied = ([pair[side] for pair in pairs] for side in (0, 1))
        self.replies = len(pairs)
        self.valid = (count_valid(direct), count_valid(proxied))
        before, after = (Counter(kind for result in side for kind in result.problems) for side in (direct, proxied))
        self.problems = [(kind, before[kind], after[kind]) for kind, _ in (before + after).most_common()]
        self.costs = [
            *_cost_rows("", [pair for pair in pairs if not any(result.reply.error for result in pair)]),
            *_cost_rows(", if both are sound", [pair for pair in pairs if count_valid(pair) == 2]),
        ]


def headline(count: Counter[ProxyEffect]) -> str:
    parts = [f"{count['fixed']} fixed"]
    if count["better"]:
        parts.append(f"{count['better']} better")
    same = f"{count['same'] + count['still faulty']} the same"
    if count["still faulty"]:
        same += f" ({count['still faulty']} still faulty)"
    return ", ".join([*parts, same, f"{count['worse']} worse"])


def _cost_rows(which: str, pairs: list[tuple[SendResult, SendResult]]) -> list[tuple[str, str, str]]:
    """The rows for tokens and time. The caller leaves out pairs with an error, which is quick and costs no tokens."""
    tokens = [[result.reply.completion_tokens or 0 for result in pair] for pair in pairs]
    rows = []
    if counted := [pair for pair in tokens if all(pair)]:
        direct, proxied = (f"{sum(side) / len(side):,.1f}" for side in zip(*counted, strict=True))
        rows.append((f"Mean output tokens{which}", direct, proxied))
    if pairs:
        direct, proxied = (f"{median(result.seconds for result in side):,.2f}" for side in zip(*pairs, strict=True))
        rows.append((f"Median seconds{which}", direct, proxied))
    return rows
