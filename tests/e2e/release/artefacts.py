"""The first release's files, and the `tokensieve` command."""

import json
from importlib.metadata import entry_points
from pathlib import Path

from click.testing import CliRunner

FIRST_RELEASE = Path(__file__).with_name("0.1.0")
COMMAND = entry_points(group="console_scripts")["tokensieve"].load()


def load(name):
    return json.loads((FIRST_RELEASE / name).read_bytes())


def tokensieve(*arguments, input=None):
    """Run the command in this process, which saves a second of imports. The width keeps tables from wrapping."""
    return CliRunner().invoke(COMMAND, list(map(str, arguments)), input=input, env={"COLUMNS": "400", "NO_COLOR": "1"})
