"""The `doctor` command."""

import click

from proxy.cli.flags import flags_of
from proxy.settings import Settings


@flags_of(Settings)
def doctor(settings: Settings) -> None:
    """Check calls and JSON output on --upstream, directly and through the proxy. Takes the flags of serve."""
    if not settings.upstream:
        raise click.UsageError("doctor needs --upstream URL.")
    import uvloop

    from proxy.doctor import run
    from proxy.server import logs

    logs.configure("error")
    raise SystemExit(uvloop.run(run(settings)))
