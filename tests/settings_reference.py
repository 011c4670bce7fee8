"""Writes docs/settings.md from the settings themselves: `python -m tests.settings_reference`."""

from engine_adapter.local.options import EngineOptions
from proxy.cli.flags import Setting, flag_name
from proxy.settings import Settings
from tests.outside import ROOT

PAGE = ROOT / "docs/settings.md"
INTRODUCTION = """\
# Settings

<!-- Written by `python -m tests.settings_reference` from proxy/settings.py. -->

These are the flags of `tokensieve serve` and `tokensieve doctor`. `tokensieve engine` takes `--host`, `--port`
(8000 by default) and those of the bundled engine.

Every flag is also an environment variable: `--max-requests` is `TOKENSIEVE_MAX_REQUESTS`. A flag wins over its
variable, and an empty variable counts as unset. For a flag that repeats, the variable holds the values with spaces or
line breaks between them. A switch takes `true` or `false`, and a `SIZE` is bytes or a form such as `64MiB`.

Give keys as variables, since other users of a machine can read a process's flags. The `TOKENSIEVE_PORT=tcp://…` that
Kubernetes sets near a Service named `tokensieve` is ignored.
"""


def row(setting):
    usage = f"{flag_name(setting.name)} {setting.metavar}".strip().replace("|", "\\|")
    default = f"`{setting.default}`" if setting.default else ""
    return f"| `{usage}` | {default} | {setting.field.description}{' May be repeated.' * setting.repeats} |\n"


def page():
    text = INTRODUCTION
    for group in reversed(Settings.__bases__):
        title = "The bundled engine" if group is EngineOptions else group.__doc__
        text += f"\n## {title}\n\n| Flag | Default | Meaning |\n|---|---|---|\n"
        text += "".join(row(Setting(*item)) for item in group.model_fields.items())
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
