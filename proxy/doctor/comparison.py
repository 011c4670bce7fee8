"""What the trials of a request mean together, and the totals over all requests."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, get_args

from proxy.doctor.request_file import Case
from proxy.doctor.trial import Trial

Change = Literal["worse", "fixed", "better", "still faulty", "same"]
CHANGES: tuple[Change, ...] = get_args(Change)
"""In the order in which an operator needs to see them."""
SIDES = ("Directly", "Through tokensieve")


@dataclass
class Comparison:
    case: Case
    direct: list[Trial] = field(default_factory=list)
    proxied: list[Trial] = field(default_factory=list)

    @property
    def change(self) -> Change:
        before, after = sound(self.direct), sound(self.proxied)
        is_sound_now = after == len(self.proxied)
        if after == before:
            return "same" if is_sound_now else "still faulty"
        return "worse" if after < before else "fixed" if is_sound_now else "better"

    @property
    def telling_pair(self) -> tuple[Trial, Trial]:
        """The two replies that show the change best."""
        change = self.change
        is_direct_sound, is_proxied_sound = change in ("worse", "same"), change in ("fixed", "better", "same")
        return _one_of(self.direct, is_direct_sound), _one_of(self.proxied, is_proxied_sound)

    @property
    def is_alike(self) -> bool:
        """Some reply through the proxy says what some direct one says."""
        return not set(map(_gist, self.direct)).isdisjoint(map(_gist, self.proxied))

    @property
    def varies(self) -> bool:
        return any(0 < sound(side) < len(side) for side in (self.direct, self.proxied))

    @property
    def is_unanswered(self) -> bool:
        return all(trial.is_unanswered for trial in self.direct)


def sound(trials: Sequence[Trial]) -> int:
    return sum(not trial.problems for trial in trials)


def _one_of(trials: list[Trial], is_sound: bool) -> Trial:
    return next((trial for trial in trials if is_sound != bool(trial.problems)), trials[0])


def _gist(trial: Trial) -> str:
    """Servers space their text and arguments in their own ways."""
    messages = [choice.message() for _, choice in sorted(trial.reply.choices.items())]
    return "".join(json.dumps(messages).replace("\\n", "").split())


def caveats(comparisons: Sequence[Comparison]) -> list[str]:
    """What the totals alone would hide."""
    said = []
    if count := sum(each.is_unanswered for each in comparisons):
        said.append(f"Not answered by the server: {count}. These prove nothing.")
    if count := sum(each.change == "same" and not each.is_alike for each in comparisons):
        said.append(f"Sound both ways, but with other words or calls: {count}. --report shows them.")
    if count := sum(each.change == "worse" and each.varies for each in comparisons):
        said.append(f"Worse, but varying between repeats: {count}. To rule out chance, raise --repeats.")
    return said


class Totals:
    """Each row has a label, the figure for the server alone, and the figure through the proxy."""

    def __init__(self, comparisons: Sequence[Comparison]) -> None:
        self.changes = Counter(comparison.change for comparison in comparisons)
        pairs = [pair for each in comparisons for pair in zip(each.direct, each.proxied, strict=True)]
        direct, proxied = ([pair[side] for pair in pairs] for side in (0, 1))
        self.replies, self.sound = len(pairs), (sound(direct), sound(proxied))
        before, after = (Counter(kind for trial in side for kind in trial.problems) for side in (direct, proxied))
        self.problems = [(kind, before[kind], after[kind]) for kind, _ in (before + after).most_common()]
        self.costs = [
            *_costs("", [pair for pair in pairs if not any(trial.reply.error for trial in pair)]),
            *_costs(", if both are sound", [pair for pair in pairs if sound(pair) == 2]),
        ]


def headline(count: Counter[Change]) -> str:
    parts = [f"{count['fixed']} fixed", *[f"{count['better']} better"] * bool(count["better"])]
    same = f"{count['same'] + count['still faulty']} the same"
    parts.append(same + f" ({count['still faulty']} still faulty)" * bool(count["still faulty"]))
    return ", ".join([*parts, f"{count['worse']} worse"])


def _costs(which: str, pairs: list[tuple[Trial, Trial]]) -> list[tuple[str, str, str]]:
    """Only like is compared with like: an error is quick and costs no tokens."""
    tokens = [[trial.reply.completion_tokens or 0 for trial in pair] for pair in pairs]
    rows = []
    if counted := [pair for pair in tokens if all(pair)]:
        direct, proxied = (f"{sum(side) / len(side):,.1f}" for side in zip(*counted, strict=True))
        rows.append((f"Mean output tokens{which}", direct, proxied))
    if pairs:
        direct, proxied = (f"{median(trial.seconds for trial in side):,.2f}" for side in zip(*pairs, strict=True))
        rows.append((f"Median seconds{which}", direct, proxied))
    return rows
