"""What the check of one relayed reply came to."""

from dataclasses import dataclass, field
from typing import Literal

from proxy.audit.checker import Checker, Findings
from proxy.audit.reply import Reply
from proxy.errors import ApiError

Result = Literal[
    "sound", "faulty", "cut_off",
    "server_error", "incomplete", "refused_request", "unreadable_reply", "unknown_model", "over_budget", "check_failed",
]  # fmt: skip
"""The first three were checked. The others say why a reply was not."""


@dataclass(slots=True)
class Verdict:
    """Filled in as the check goes on."""

    result: Result = "incomplete"
    reply_ended_at: float | None = None
    """On the clock of `time.monotonic`. The check's own time is not the request's."""
    model: str | None = None
    """A name from the config file or the server's list."""
    checker: Checker | None = None
    reply: Reply = field(default_factory=Reply)
    findings: Findings = field(default_factory=lambda: Findings([]))
    refusal: ApiError | None = None
    """What we would have answered to a request that the server took."""
