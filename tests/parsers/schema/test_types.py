"""Typing raw values by their schema, and mending JSON that breaks it."""

import json
import random

import jsonschema
import pytest

from tests.parsers.support import decoded, parse

DEFINITIONS = {
    "Count": {"$ref": "#/$defs/a~1b"},
    "a/b": {"type": "integer"},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "boolean"}]},
    "Tree": {"type": "object", "properties": {"size": {"$ref": "#/$defs/Count"}, "next": {"$ref": "#/$defs/Tree"}}},
}


def tools_with(schema):
    parameters = {"type": "object", "properties": {"x": schema}, "$defs": DEFINITIONS}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Count"}, " 3\n", 3),
        ({"$ref": "#/$defs/Loop"}, "TRUE", True),
        ({"$ref": "#/$defs/Tree"}, '{"next": {"size": "2"}}', {"next": {"size": 2}}),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "3", "3"),
        ({"oneOf": [{"enum": ["auto"]}, {"type": "number"}]}, "auto", "auto"),
        ({"oneOf": [{"enum": ["auto"]}, {"type": "number"}]}, "2.5", 2.5),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "true"]}, "true", "true"),
        ({"const": "7"}, "7", "7"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "", ""),
        ({"type": ["string", "integer"]}, "3.10", "3.10"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "integer"}, "1e999x", "1e999x"),
        ({"type": "number"}, "nan", "nan"),
        ({"type": "array", "items": {"type": "string"}}, "[1.50, 'a']", ["1.50", "a"]),
        ({"type": "array", "items": [{"type": "integer"}, {"type": "string"}]}, '["1", "2"]', [1, "2"]),
        ({}, "[1]", [1]),
        ({}, "two words", "two words"),
    ],
)
def test_a_raw_value_takes_its_type_from_the_schema(schema, text, value):
    output = f"<tool_call>f<arg_key>x</arg_key><arg_value>{text}</arg_value></tool_call>"
    arguments = decoded(parse("glm", output, tools_with(schema)))["tool_calls"][0]["arguments"]
    assert json.dumps(arguments) == json.dumps({"x": value})


def test_a_key_that_only_one_alternative_declares_is_typed_by_it():
    parameters = {"anyOf": [{"properties": {"a": {"type": "string"}}}, {"properties": {"b": {"type": "integer"}}}]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    output = "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
    assert decoded(parse("glm", [output], tools))["tool_calls"][0]["arguments"] == {"a": "1"}


def random_schema(rng, depth=0):
    kinds = ["string", "integer", "number", "boolean", "null"]
    options = [{}, {"type": rng.choice(kinds)}, {"type": rng.sample(kinds, 2)}, {"enum": rng.sample(SCALARS, 3)}]
    if depth < 3:
        one, other = random_schema(rng, depth + 1), random_schema(rng, depth + 1)
        options += [{"items": one}, {"properties": {"a": one}, "additionalProperties": other}, {"prefixItems": [one]}]
        options += [{key: [one, other]} for key in ("anyOf", "oneOf", "allOf")]
    return rng.choice(options)


SCALARS = ["3", "true", "null", "[1]", "a", 3, 3.0, 2.5, True, None]


def random_value(rng, depth=0):
    if depth > 1 or rng.random() < 0.6:
        return rng.choice(SCALARS)
    members = [random_value(rng, depth + 1) for _ in range(2)]
    return rng.choice([members, dict(zip("ab", members, strict=True))])


def test_valid_arguments_are_never_touched():
    rng, tried = random.Random(6), 0
    while tried < 1500:
        schema, value = random_schema(rng), random_value(rng)
        if jsonschema.Draft202012Validator(schema).is_valid(value):
            arguments, tried = json.dumps({"x": value}), tried + 1
            result = parse("mistral", [f"[TOOL_CALLS]f[ARGS]{arguments}"], tools_with(schema))
            assert result["tool_calls"][0]["arguments"] == arguments, schema
