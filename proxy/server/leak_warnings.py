"""Telling the operator that replies hold markup, often enough to be seen and no more."""

import logging

from cachetools import TTLCache

from proxy.server.outcome import Outcome

log = logging.getLogger(__name__)

QUIET_SECONDS = 600
_WHAT = {"call": "something shaped like a tool call", "special_token": "one of the model's special tokens"}


class LeakWarnings:
    def __init__(self) -> None:
        self._recent = TTLCache[tuple[str | None, str], bool](256, QUIET_SECONDS)

    def record(self, outcome: Outcome, request_id: str) -> None:
        for kind in outcome.leaks:
            if (outcome.format, kind) not in self._recent:
                self._recent[outcome.format, kind] = True
                log.warning(
                    "A reply's content holds %s, so the format may be wrong. Name another with --format, or print "
                    "this one with `tokensieve formats`, mend it, and pass it as --format FILE.",
                    _WHAT[kind],
                    extra={
                        "fields": {"id": request_id, "model": outcome.model, "format": outcome.format, "leak": kind}
                    },
                )
