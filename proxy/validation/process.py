"""Building a jsonschema-rs validator, and the child process that runs one where its work has no known bound.

A new child starts for each check, so this module imports little.
"""

import json
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

import jsonschema_rs

UNFIT = "it does not fit the schema"
CPU_SECONDS, DESCRIBING_SECONDS = 1.0, 0.05
_MAX_BYTES = 512 * 2**20
# Look-arounds need backtracking, so a schema that has them gets it, within a bound.
_REGEX_ENGINES = (jsonschema_rs.RegexOptions(), jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000))


class _RustPattern:
    """A `pattern` keyword in the syntax of Rust's engine. The validator's own keyword reads JavaScript's syntax."""

    def __init__(self, schema: Any, pattern: str, path: Any) -> None:
        from pydantic_core import SchemaValidator, core_schema

        self._pattern = pattern
        self._text = SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))

    def validate(self, text: Any) -> None:
        if isinstance(text, str) and not self._text.isinstance_python(text):
            raise ValueError(f"{text[:100]!r} does not match {self._pattern!r}")


def validator_for(schema: Any, rust_patterns: bool, keywords: dict[str, Any] | None = None) -> Any:
    """Compile the schema, with the safest regex engine that takes it. Raises ValueError if none does."""
    if rust_patterns:
        with suppress(ValueError):  # Rust's engine has no look-arounds, but one of those below has.
            return validator_for(schema, False, {"pattern": _RustPattern, **(keywords or {})})
    errors = []
    # Clients write draft 7's tuples without naming that draft.
    for make in (jsonschema_rs.validator_for, jsonschema_rs.Draft7Validator):
        for engine in _REGEX_ENGINES:
            try:
                return make(schema, pattern_options=engine, retriever=_refuse, keywords=keywords, validate_formats=True)
            except ValueError as error:
                errors.append(error)
    # This error is from the schema's own draft, with the engine that takes the most patterns.
    raise errors[1]


def first_error(validator: Any, value: Any) -> str | None:
    """Say what is wrong with the value. This costs far more than `is_valid`, as it explains each failing branch."""
    try:
        validator.validate(value)
    except ValueError as error:
        return error_message(error)
    return None


def error_message(error: Exception) -> str:
    return str(getattr(error, "message", error))[:300]


def _refuse(address: str) -> NoReturn:
    raise ValueError("a remote $ref is never fetched")


def _verdicts(schema: Any, value: Any, rust_patterns: bool, grammar_keyword: str | None) -> Iterator[str | None]:
    """Yield ever more exact verdicts, where None means valid. If the process is killed, the last one stands."""
    try:
        validator = validator_for(schema, rust_patterns)
    except ValueError as error:
        yield f"the schema itself is not valid: {error_message(error)}"
        return
    if validator.is_valid(value):
        yield None  # A grammar that is too costly to match is not enforced.
        if grammar_keyword:
            from proxy.validation.lark_keyword import FollowsGrammar

            yield first_error(validator_for(schema, rust_patterns, {grammar_keyword: FollowsGrammar}), value)
    else:
        yield UNFIT
        signal.setitimer(signal.ITIMER_PROF, DESCRIBING_SECONDS)
        yield first_error(validator, value)


def main() -> None:
    """Read one job from standard input, and print each verdict as a line of JSON."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    # Nothing handles this timer's signal, so it ends the process even inside native code.
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        for verdict in _verdicts(*json.load(sys.stdin.buffer)):
            print(json.dumps(verdict), flush=True)
    except ValueError as error:
        print(json.dumps(error_message(error)))


if __name__ == "__main__":
    main()
