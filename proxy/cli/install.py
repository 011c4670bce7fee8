"""An extra is installed from where we were installed. By name alone, an index could supply a stranger's package."""

import json
import shlex
from importlib.metadata import distribution


def engine_command() -> str:
    record = distribution("tokensieve").read_text("direct_url.json")
    if record is None:
        return "pip install '.[engine]' (in a clone of the repository)"
    source = json.loads(record)
    url = source["url"]
    if vcs := source.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return shlex.join(["pip", "install", f"tokensieve[engine] @ {url}"])
