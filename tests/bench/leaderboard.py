"""Single-turn cases of the Berkeley Function Calling Leaderboard, as Chat requests.

The cases and their answers are the work of the Gorilla project at UC Berkeley and its contributors, under the Apache
License 2.0. They are read from the `bfcl-eval` wheel, which is fetched once and never installed.
"""

import json
import random
import subprocess
import sys
import zipfile
from dataclasses import dataclass

import jsonschema

from tests.outside import ROOT

VERSION = "2026.3.23"
SHARES = {
    "simple_python": 40,
    "multiple": 30,
    "parallel": 30,
    "parallel_multiple": 30,
    "irrelevance": 12,
    "live_simple": 25,
    "live_multiple": 15,
    "live_parallel": 5,
    "live_parallel_multiple": 5,
    "live_irrelevance": 8,
}
"""How many of 200 cases come from each category."""
MOST_CHARACTERS = 4000
"""Of a case's messages and tools. A few live cases are five times as long, and would take most of the time."""
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


@dataclass(frozen=True)
class Case:
    id: str
    messages: list
    functions: dict
    """Each function's description and JSON schema, by name."""
    expected: list
    """For each call, its name and the accepted values of each argument. It is empty where no tool fits the question."""

    @property
    def tools(self):
        return [{"type": "function", "function": function} for function in self.functions.values()]


def cases(count):
    """Always the same ones. The categories take turns, so that a short run is the start of a long one."""
    places = []
    with zipfile.ZipFile(_wheel()) as wheel:
        for category, share in SHARES.items():
            usable = list(filter(_is_usable, _category(wheel, category)))
            random.Random(category).shuffle(usable)
            places += [((rank + 0.5) / share, case) for rank, case in enumerate(usable)]
    return [case for _, case in sorted(places, key=lambda place: place[0])[:count]]


def _wheel():
    path = ROOT / ".tools" / "bfcl" / f"bfcl_eval-{VERSION}-py3-none-any.whl"
    if not path.exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
        subprocess.run([*download, "--dest", path.parent, f"bfcl-eval=={VERSION}"], check=True)
    return path


def _category(wheel, category):
    def entries(folder):
        return map(json.loads, wheel.read(f"bfcl_eval/{folder}/BFCL_v4_{category}.json").splitlines())

    answers = () if "irrelevance" in category else entries("data/possible_answer")
    calls_by_id = {answer["id"]: answer["ground_truth"] for answer in answers}
    for entry in entries("data"):
        (messages,) = entry["question"]
        functions = [
            function | {"name": _chat_name(function["name"]), "parameters": _json_schema(function["parameters"])}
            for function in entry["function"]
        ]
        calls = calls_by_id[entry["id"]] if answers else ()
        expected = [(_chat_name(name), accepted) for call in calls for name, accepted in call.items()]
        yield Case(entry["id"], messages, {function["name"]: function for function in functions}, expected)


def _chat_name(name):
    """OpenAI allows no dot in a name, so the leaderboard does the same for its Chat models."""
    return name.replace(".", "_")


def _json_schema(described):
    """The leaderboard names types as Python does."""
    schema = described | {"type": JSON_TYPES.get(described["type"], described["type"])}
    if "items" in schema:
        schema["items"] = _json_schema(schema["items"])
    if "properties" in schema:
        schema["properties"] = {name: _json_schema(member) for name, member in schema["properties"].items()}
    return schema


def _is_usable(case):
    is_short = len(json.dumps([case.messages, case.tools])) <= MOST_CHARACTERS
    return is_short and case.functions and all(_can_be_met(each["parameters"]) for each in case.functions.values())


def _can_be_met(schema):
    """A few schemas list strings as the only values of an integer or an array. Every call would break those."""
    is_type = jsonschema.Draft202012Validator.TYPE_CHECKER.is_type
    parts = [*schema.get("properties", {}).values(), *([schema["items"]] if "items" in schema else [])]
    return all(is_type(value, schema["type"]) for value in schema.get("enum", ())) and all(map(_can_be_met, parts))
