"""`tokensieve doctor`: what was detected, then the same probes sent to the server directly and through the proxy."""

from collections import defaultdict

import click
import httpx

from engine_adapter.contract import Headers
from proxy.doctor.attempt import Fault, attempt
from proxy.doctor.probes import PROBES, Probe
from proxy.gateway import Gateway
from proxy.server.lifecycle import connect, serving
from proxy.settings import Settings
from proxy.terminal import visible

_COLUMN = 28
_ONLY_DIRECTLY = "Point clients at `tokensieve serve`, which corrects this."


async def run(settings: Settings) -> int:
    """The exit status: 0 if every probe passes through the proxy."""
    model, direct_url, headers = await _detect(settings)
    own = {"host": "127.0.0.1", "port": 0, "api_key": [], "store": "off", "drain_delay": 0, "grace_period": 0}
    timeout = httpx.Timeout(settings.first_token_timeout, connect=settings.connect_timeout)
    faults_by_remedy: dict[str, list[str]] = defaultdict(list)
    async with (
        serving(settings.model_copy(update=own)) as proxy_url,
        httpx.AsyncClient(headers=dict(headers), timeout=timeout, trust_env=False) as client,
    ):
        click.echo(f"\n{'Probe':{_COLUMN}}{'Directly':{_COLUMN}}Through tokensieve")
        for probe in PROBES:
            direct, proxied = await _row(client, [direct_url, f"{proxy_url}/v1"], probe, model)
            if proxied:
                faults_by_remedy[proxied.remedy].append(f"{probe.name}, through tokensieve: {_detail(proxied)}")
            elif direct:
                faults_by_remedy[_ONLY_DIRECTLY].append(f"{probe.name}, directly: {_detail(direct)}")
    notes = ["\n".join([*faults, f"    {remedy}"]) for remedy, faults in faults_by_remedy.items()]
    click.echo("\n" + ("\n".join(notes) or "Tool calling works, both directly and through tokensieve."))
    return 0 if faults_by_remedy.keys() <= {_ONLY_DIRECTLY} else 1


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


async def _row(client: httpx.AsyncClient, urls: list[str], probe: Probe, model: str) -> list[Fault | None]:
    """Each cell is printed once it is known, which shows what a slow server is working on."""
    click.echo(f"{probe.name:{_COLUMN}}", nl=False)
    faults = []
    try:
        for url, width in zip(urls, (_COLUMN, 0), strict=True):
            faults.append(fault := await attempt(client, url, probe, model))
            text = f"FAIL {visible(fault.text).partition(':')[0]}" if fault else "ok"
            click.secho(text[: _COLUMN - 2].ljust(width), fg="red" if fault else "green", nl=False)
    finally:
        click.echo()
    return faults


def _detail(fault: Fault) -> str:
    return visible(fault.text)[:400]
