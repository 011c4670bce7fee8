"""Checking a model's JSON against a schema that is enforced. No schema makes us fetch anything.

A check runs in this process only if its work is known to be small. Any other runs in a child process with limits on
time and memory, because native code cannot be interrupted.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from threading import Lock
from typing import Any, TypeVar

from cachetools import LRUCache, cached

from engine_adapter import Json, loads_utf8
from parsers import LARK_KEYWORD, RUST_PATTERNS_KEYWORD, standard_schema, without_rare_formats
from proxy.offload import in_thread
from proxy.validation import process
from proxy.validation.cost import compiles_quickly, cost_of, max_checks_per_value
from proxy.validation.request_schemas import unusable_schema_error

T = TypeVar("T")

TOO_COSTLY = "it cannot be checked within the limits on time and memory"
MAX_CHECKS = 50_000
_MAX_STEPS = 2_000_000
_STEPS_PER_ERROR = 100
_CACHED_BYTES = 32 * 2**20
_CHILD_TIMEOUT_SECONDS = 30
_waiting_threads = ThreadPoolExecutor(2, "check")
"""The threads that wait for child processes. They are separate, so that slow checks hold up nothing else."""


def compile_schema(schema: Json, what: str, param: str, every_format: bool = False) -> "SchemaValidator":
    """The cached validator for a schema.

    Unless `every_format` is set or the schema names an old draft, a rare string format is not enforced, since a server
    may be unable to constrain a model to it.
    """
    text = json.dumps(schema)
    try:
        return _cached(text, every_format)
    except (ValueError, RecursionError) as error:
        raise unusable_schema_error(error, what, param) from None


async def off_the_loop(work: Callable[[], T]) -> T:
    """Run, in a thread, work that makes a check which is not quick."""
    return await in_thread(work, _waiting_threads)


class SchemaValidator:
    """A compiled schema. Called with a JSON text, it says what is wrong with it, or returns None."""

    def __init__(self, text: str, every_format: bool) -> None:
        self.size = 4096 + 3 * len(text) + 600 * text.count(",")
        """Roughly how many bytes the schema and its validator take."""
        schema = json.loads(text)
        if not (every_format or "/draft-0" in str(schema.get("$schema"))):
            schema = without_rare_formats(schema)
        self._rust_patterns = RUST_PATTERNS_KEYWORD in schema
        self._schema = schema if self._rust_patterns else standard_schema(schema)
        self._grammar_keyword = LARK_KEYWORD if LARK_KEYWORD in text else None
        self._cost = cost_of(self._schema)
        self._validator = None
        if self._cost.visits > MAX_CHECKS and max_checks_per_value(self._schema) > MAX_CHECKS:
            raise ValueError(f"its references expand to more than {MAX_CHECKS} checks of one value")
        if compiles_quickly(text, self._schema):
            self._validator = process.validator_for(self._schema, self._rust_patterns)

    def is_quick(self, output: str) -> bool:
        """Whether this text is checked in this process. If not, the call blocks until a child process answers."""
        return self._validator is not None and self._cost.of(output) <= _MAX_STEPS

    def __call__(self, output: str) -> str | None:
        try:
            value = loads_utf8(output)
            if self._validator is None or not self.is_quick(output):
                return self._in_a_child(value)
            if self._validator.is_valid(value):
                return None
            if self._cost.of(output, _STEPS_PER_ERROR) > _MAX_STEPS:
                return process.UNFIT
            return process.first_error(self._validator, value)
        except (ValueError, RecursionError) as error:
            return process.error_message(error)

    def _in_a_child(self, value: Any) -> str | None:
        job = json.dumps([self._schema, value, self._rust_patterns, self._grammar_keyword]).encode()
        command = [sys.executable, "-S", "-P", "-m", process.__name__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            child = subprocess.run(
                command, input=job, capture_output=True, env=environment, timeout=_CHILD_TIMEOUT_SECONDS
            )
            printed = child.stdout
        except (OSError, subprocess.TimeoutExpired):
            printed = b""
        verdict: str | None = json.loads(printed.splitlines()[-1]) if printed else TOO_COSTLY
        return verdict


_cached = cached(LRUCache(_CACHED_BYTES, attrgetter("size")), lock=Lock())(SchemaValidator)
