"""Things that tests use and the repository does not hold. A test skips, with the reason, when one is absent."""

import json
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_CALLER = "ibm-granite/granite-4.0-350m"


def program(name):
    """A program from `.ci/install`, or from the PATH."""
    found = next(ROOT.glob(f".tools/*/bin/{name}"), None) or shutil.which(name)
    return str(found) if found else pytest.skip(f"{name} is not installed")


def shared_text(path):
    file = SHARED / path
    return file.read_text() if file.exists() else pytest.skip(f"{file} is absent")


def shared_cases(name):
    """The lines of a case file, for `parametrize`."""
    file = SHARED / "cases" / name
    if not file.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{file} is absent"))]
    cases = [json.loads(line) for line in file.read_text().splitlines()]
    return [pytest.param(case, id=case.get("id", str(number))) for number, case in enumerate(cases)]
