"""What a probe's two outcomes mean together. The proxy must pass, and must do no worse than the server alone."""

from dataclasses import dataclass

from proxy.doctor.answer import Answer
from proxy.doctor.attempt import Fault
from proxy.doctor.checks import Probe

_CORRECTED = "Point clients at `tokensieve serve`, which corrects this."
_SAME_DIRECTLY = "The server alone fails this too, so nothing is lost."
_WORSE = "This is worse than the server alone."

# Two valid answers differ a little in their words and spaces.
_SPARE_TOKENS, _SPARE_SHARE = 6, 0.25
_EVENTS_OF_A_STREAM = 4


@dataclass(frozen=True)
class Verdict:
    finding: str
    remedy: str
    fails: bool


def with_losses(probe: Probe, direct: Answer | Fault, proxied: Answer | Fault) -> Answer | Fault:
    """Valid JSON is still a fault if it costs clearly more than directly, or no longer streams."""
    if not (probe.output and isinstance(direct, Answer) and isinstance(proxied, Answer)):
        return proxied
    # Reasoning that the client receives is not waste, and its length varies widely.
    if direct.tokens and proxied.tokens and not proxied.reasoned:
        most = direct.tokens * (1 + _SPARE_SHARE) + _SPARE_TOKENS
        if proxied.tokens > most:
            return Fault(f"costs {proxied.tokens} tokens: against {direct.tokens} directly", probe.remedy)
    if direct.text_events >= _EVENTS_OF_A_STREAM and proxied.text_events == 1:
        return Fault(f"not streamed: one event, against {direct.text_events} directly", probe.remedy)
    return proxied


def verdict(probe: Probe, direct: Answer | Fault, proxied: Answer | Fault) -> Verdict | None:
    if isinstance(proxied, Answer):
        return Verdict(f"directly: {direct.text}", _CORRECTED, fails=False) if isinstance(direct, Fault) else None
    finding = f"through tokensieve: {proxied.text}"
    if isinstance(direct, Answer):
        return Verdict(finding, f"{_WORSE} {proxied.remedy}", fails=True)
    if probe.optional:
        return Verdict(finding, _SAME_DIRECTLY, fails=False)
    return Verdict(finding, proxied.remedy, fails=True)
