"""What came of a probe at one URL. Whose fault a failure is decides its remedy, and a hung server ends the check."""

from dataclasses import dataclass

from engine_adapter import UPSTREAM_TIMEOUT, EngineError
from proxy.doctor.answer import Answer
from proxy.doctor.checks import Probe
from proxy.doctor.trial import MALFORMED, NO_REPLY, Trial
from proxy.errors import INVALID_CALL, INVALID_OUTPUT, REQUIRED_CALL_MISSING

_SERVER_FAULT = "The request itself failed: see the server's log."
_MODEL_FAULTS = {REQUIRED_CALL_MISSING: "no call", INVALID_CALL: "an invalid call", INVALID_OUTPUT: "invalid JSON"}
_BROKEN = {NO_REPLY: "no reply", MALFORMED: "a malformed stream"}
_LEAKS = {"call_in_text": "a call in the text", "leaked_markup": "leaked markup"}


@dataclass(frozen=True)
class Fault:
    text: str
    """A few words, then perhaps a colon and the details."""
    remedy: str


def outcome_of(probe: Probe, trial: Trial) -> Answer | Fault:
    """The answer, if it passes. A timeout is raised, since each later probe would wait as long."""
    if error := trial.reply.error:
        return _failure(probe, error)
    for kind, words in _LEAKS.items():
        if kind in trial.problems:
            return Fault(f"{words}: {trial.reply.choice().text or trial.problems[kind]}", probe.remedy)
    text = probe.fault(answer := Answer.of(trial))
    return Fault(text, probe.remedy) if text else answer


def _failure(probe: Probe, error: EngineError) -> Fault:
    if error.code == UPSTREAM_TIMEOUT:
        raise EngineError(error.status, f"{error.message} If the server is only slow, raise that flag.")
    if error.code in _MODEL_FAULTS:
        return Fault(f"{_MODEL_FAULTS[error.code]}: {error.message}", probe.remedy)
    words = _BROKEN.get(error.code or "", f"error {error.status}")
    return Fault(f"{words}: {error.message}", _SERVER_FAULT if error.status >= 500 else probe.remedy)
