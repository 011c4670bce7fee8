"""Following references, and visiting every subschema and nothing else."""

import pytest

from parsers.schema.special_keywords import LARK_KEYWORD, has_grammar
from parsers.schema.tidy import tidy_schema
from parsers.schema.walk import SUBSCHEMA_KEYWORDS, map_schemas, resolve_ref


def without_titles(schema):
    return map_schemas(schema, lambda node: {key: node[key] for key in node if key != "title"})


@pytest.mark.parametrize("keyword", SUBSCHEMA_KEYWORDS)
def test_every_subschema_is_changed(keyword):
    def holding(schema):
        # A subschema's own name is no keyword.
        return {
            keyword: {"one": schema, "list": [schema], "named": {"title": schema}}[SUBSCHEMA_KEYWORDS[keyword].holds]
        }

    assert without_titles(holding({"title": "a"})) == holding({})


def test_data_is_left_alone_but_what_a_reference_could_point_at_is_not():
    data = {"const": {"title": "a"}, "enum": [{"title": "a"}]}
    assert without_titles(data | {"components": {"A": {"title": "a"}}}) == data | {"components": {"A": {}}}


@pytest.mark.parametrize(
    ("reference", "target"),
    [("#/a~1b/0", {"type": "null"}), ("#/c%20d", False), ("#/a~1b/7", True), ("#anchor", True), ("other.json", True)],
)
def test_a_reference_is_followed_only_inside_the_document(reference, target):
    assert resolve_ref(reference, {"a/b": [{"type": "null"}], "c d": False}) == target


def test_a_malformed_schema_is_walked_all_the_same():
    schema = {"properties": {"a": [{}], "b": {"properties": None, "anyOf": [7], LARK_KEYWORD: 7}}, "allOf": None}
    assert has_grammar(schema)
    assert tidy_schema(schema) == {"properties": {"a": True, "b": {"anyOf": [True]}}}
