"""Telling the user how to add the engine extra, when the bundled engine is asked for and is not installed.

The command uses the installer that made this environment, and the source that tokensieve was installed from. It never
gives the bare package name, for which an index could supply a stranger's package.
"""

import json
import re
import shlex
import sys
from importlib.metadata import Distribution, distribution
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click

_ENGINE_MODULES = ("accelerate", "numpy", "psutil", "safetensors", "torch")


def require_engine_extra() -> None:
    if not all(map(find_spec, _ENGINE_MODULES)):
        command = engine_command(distribution("tokensieve"), Path(sys.prefix), sys.executable)
        raise click.ClickException(
            f"The bundled engine is not installed. Use --upstream URL, or install it with: {command}"
        )


def engine_command(package: Distribution, environment: Path, python: str) -> str:
    if (environment / "pipx_metadata.json").exists():
        installer = ["pipx", "install", "--force"]
    elif (environment / "uv-receipt.toml").exists():
        installer = ["uv", "tool", "install"]
    elif (package.read_text("INSTALLER") or "").strip() == "uv":
        installer = ["uv", "pip", "install", "--python", python]
    else:
        installer = [python, "-m", "pip", "install"]
    if source := _source(package):
        return shlex.join([*installer, *source])
    return shlex.join([*installer, ".[engine]"]) + "  # in a clone of the repository"


def _source(package: Distribution) -> list[str] | None:
    """The installer's arguments for our source. None if no source was recorded, or it has since been deleted."""
    record = json.loads(package.read_text("direct_url.json") or "{}")
    if not (url := record.get("url")):
        return None
    path = Path(unquote(urlsplit(url).path))
    if url.startswith("file:") and not path.exists():
        return None
    if record.get("dir_info", {}).get("editable"):
        return ["--editable", f"{path}[engine]"]
    if vcs := record.get("vcs_info"):
        # The pip that comes with Python 3.11 refuses a repository's URL that has no host.
        url = f"{vcs['vcs']}+{re.sub('^file:///', 'file://localhost/', url)}@{vcs['commit_id']}"
    return [f"tokensieve[engine] @ {url}"]
