"""The flags of `tokensieve doctor`. The checks themselves are in `proxy.doctor`."""

from pathlib import Path

import click
from pydantic import Field, PositiveInt

from proxy.cli.flags import flags_of
from proxy.settings import Settings
from proxy.terminal import visible


class DoctorSettings(Settings):
    """The flags of `serve`, and those that only `doctor` has."""

    requests: Path | None = Field(
        None, description="Your own requests, to send in place of the checks: JSON Lines, or a folder of captures."
    )
    repeats: PositiveInt = Field(3, description="How often each of those is sent, both directly and through the proxy.")
    concurrency: PositiveInt = Field(1, le=256, description="How many of them are in progress at once.")
    report: Path | None = Field(None, description="An HTML file to write, with a chart and the replies that differ.")


@flags_of(DoctorSettings)
def doctor(settings: DoctorSettings) -> None:
    """Check calls and JSON output on --upstream, directly and through the proxy. Takes the flags of serve."""
    backends = _backends_to_check(settings, click.get_current_context().params["model"])
    if not settings.requests and (useless := sorted(settings.model_fields_set & {"repeats", "concurrency"})):
        raise click.UsageError(f"--{useless[0]} needs --requests FILE.")
    import uvloop

    from proxy.doctor.main import run
    from proxy.server import logs

    logs.configure("error")
    raise SystemExit(uvloop.run(run(settings, backends)))


def _backends_to_check(settings: Settings, picked: str | None) -> list[Settings]:
    """Only backends with an upstream are checked, since the bundled engine has no chat route to compare with."""
    backends = settings.backends
    if settings.models and picked:
        backends = [backend for backend in backends if picked in (backend.name, *backend.aliases)]
        if not backends:
            names = ", ".join(str(backend.name) for backend in settings.models)
            raise click.UsageError(visible(f"--model: the config file has no such model. It has {names}."))
    if not any(backend.upstream for backend in backends):
        raise click.UsageError("doctor needs --upstream URL, or a model with an upstream in --config FILE.")
    return [backend for backend in backends if backend.upstream]
