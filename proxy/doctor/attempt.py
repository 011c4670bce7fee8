"""One probe, sent to one URL. Whose fault a failure is decides its remedy, and a server that hangs ends the check."""

from dataclasses import dataclass

import click
import httpx

from engine_adapter.contract import EngineError
from engine_adapter.wire.faults import TIMED_OUT
from proxy.doctor.answer import Answer, read_answer
from proxy.doctor.probes import Probe
from proxy.errors import INVALID_CALL, INVALID_OUTPUT, REQUIRED_CALL_MISSING

_SERVER_FAULT = "The request itself failed: see the server's log."
_MODEL_FAULTS = {REQUIRED_CALL_MISSING: "no call", INVALID_CALL: "an invalid call", INVALID_OUTPUT: "invalid JSON"}
_IF_SLOW = "If the server is only slow, raise that flag."


@dataclass(frozen=True)
class Fault:
    text: str
    """A few words, then perhaps a colon and the details."""
    remedy: str


async def attempt(client: httpx.AsyncClient, url: str, probe: Probe, model: str) -> Answer | Fault:
    """The answer, if it passes. A timeout is raised, since each later probe would wait as long."""
    try:
        async with client.stream("POST", f"{url}/chat/completions", json=probe.body(model)) as response:
            answer = await read_answer(response)
        text = probe.fault(answer)
    except httpx.ReadTimeout:
        silence = f"The upstream sent nothing for {client.timeout.read:g} s (--first-token-timeout)."
        raise click.ClickException(f"{silence} {_IF_SLOW}") from None
    except EngineError as error:
        if error.code == TIMED_OUT:
            raise EngineError(error.status, f"{error.message} {_IF_SLOW}") from None
        if error.code in _MODEL_FAULTS:
            return Fault(f"{_MODEL_FAULTS[error.code]}: {error.message}", probe.remedy)
        return Fault(f"error {error.status}: {error.message}", _SERVER_FAULT if error.status >= 500 else probe.remedy)
    except httpx.HTTPError as error:
        return Fault(f"no reply: {str(error) or type(error).__name__}", _SERVER_FAULT)
    except (ValueError, TypeError, LookupError, AttributeError):
        return Fault("a malformed stream", _SERVER_FAULT)
    return Fault(text, probe.remedy) if text else answer
