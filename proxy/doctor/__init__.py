"""`tokensieve doctor`: what was detected, then the same probes sent to the server directly and through the proxy."""

from collections import defaultdict

import click
import httpx

from engine_adapter.contract import Headers
from proxy.backends import connect
from proxy.doctor.answer import Answer
from proxy.doctor.attempt import Fault, attempt
from proxy.doctor.probes import PROBES, Probe
from proxy.doctor.verdict import Verdict, verdict, with_losses
from proxy.gateway import Gateway
from proxy.server.lifecycle import serving
from proxy.settings import Settings
from proxy.terminal import visible

_COLUMN = 28


async def run(settings: Settings) -> int:
    """The exit status: 0 if the proxy passes every probe that it must, and does no worse than the server alone."""
    model, direct_url, headers = await _detect(settings)
    own = {"host": "127.0.0.1", "port": 0, "api_key": [], "store": "off", "drain_delay": 0, "grace_period": 0}
    own |= {"workers": 1, "shadow": False}
    timeout = httpx.Timeout(settings.first_token_timeout, connect=settings.connect_timeout)
    findings_by_remedy: dict[str, list[str]] = defaultdict(list)
    failed = False
    async with (
        serving(settings.model_copy(update=own)) as proxy_url,
        httpx.AsyncClient(headers=dict(headers), timeout=timeout, trust_env=False) as client,
    ):
        click.echo(f"\n{'Probe':{_COLUMN}}{'Directly':{_COLUMN}}Through tokensieve")
        for probe in PROBES:
            if found := await _row(client, direct_url, f"{proxy_url}/v1", probe, model):
                findings_by_remedy[found.remedy].append(f"{probe.name}, {visible(found.finding)[:400]}")
                failed |= found.fails
    notes = ["\n".join([*findings, f"    {remedy}"]) for remedy, findings in findings_by_remedy.items()]
    click.echo("\n" + ("\n".join(notes) or "Every probe passes, both directly and through tokensieve."))
    return int(failed)


async def _detect(settings: Settings) -> tuple[str, str, Headers]:
    """Print what was found. Returns the model to probe, the URL of the server's own API, and its credentials."""
    upstream = connect(settings)
    headers = upstream.transport.own_headers
    try:
        server = await upstream.engine(headers)
        names = [entry["id"] for entry in await upstream.models(headers)]
        wanted = settings.model if "model" in settings.model_fields_set else next(iter(names), None)
        _, card = await upstream.find(wanted, headers)
        gateway = Gateway(upstream, settings)
        await gateway.load_local()
        click.echo(visible(await gateway.describe(card.id, headers)))
        if len(names) > 1:
            click.echo(f"The server has {len(names)} models. --model picks the one to check.")
        return card.id, upstream.transport.url + server.prefix, headers
    finally:
        await upstream.close()


async def _row(client: httpx.AsyncClient, direct_url: str, proxy_url: str, probe: Probe, model: str) -> Verdict | None:
    """Each cell is printed once it is known, which shows what a slow server is working on."""
    click.echo(f"{probe.name:{_COLUMN}}", nl=False)
    try:
        direct = await attempt(client, direct_url, probe, model)
        _print_cell(probe, direct, _COLUMN)
        proxied = with_losses(probe, direct, await attempt(client, proxy_url, probe, model))
        _print_cell(probe, proxied, 0)
    finally:
        click.echo()
    return verdict(probe, direct, proxied)


def _print_cell(probe: Probe, outcome: Answer | Fault, width: int) -> None:
    if isinstance(outcome, Fault):
        text = f"FAIL {outcome.text.partition(':')[0]}"
    elif probe.output and outcome.tokens:
        text = f"ok, {outcome.tokens} tokens, {'streamed' if outcome.text_events > 1 else 'at once'}"
    else:
        text = "ok"
    color = "red" if isinstance(outcome, Fault) else "green"
    click.secho(visible(text)[: _COLUMN - 2].ljust(width), fg=color, nl=False)
