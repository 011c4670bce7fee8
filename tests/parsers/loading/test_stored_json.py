"""Captures outlive the version that wrote them, and each holds a format."""

import pytest

import parsers
from parsers.declaration import Between, CallSyntax, Format, Section, TagsBody

FIRST_LAYOUT = {
    "name": "derived",
    "models": "",
    "calls": [
        {
            "call": {
                "opener": "<do {name}>",
                "body": {
                    "opener": "<in {key} {type}>",
                    "closer": "</in>",
                    "variants": [],
                    "string_type": "raw",
                    "other_type": "json",
                    "null": "None",
                    "quote": {"opener": "<![", "closer": "]]>"},
                    "json_values": False,
                    "kind": "tags",
                },
                "closer": "</do>",
                "variants": [],
            },
            "opener": "<jobs>",
            "closer": "</jobs>",
            "separator": None,
            "required": True,
        }
    ],
    "reasoning": [{"opener": "<mull>", "closer": "</mull>"}],
    "answer": None,
    "always_answers": False,
    "messages": None,
    "ends": ["<|done|>"],
    "call_id": None,
    "first_index": 0,
}


def test_a_format_stored_in_the_first_layout_opens_whole():
    body = TagsBody("<in {key} {type}>", "</in>", (), "raw", "json", "None", Between("<![", "]]>"))
    assert parsers.load_format(FIRST_LAYOUT) == Format(
        name="derived",
        calls=(Section(CallSyntax("<do {name}>", body, "</do>"), "<jobs>", "</jobs>", separator=None, required=True),),
        reasoning=(Between("<mull>", "</mull>"),),
        ends=("<|done|>",),
    )


@pytest.mark.parametrize("format", parsers.FORMATS.values(), ids=parsers.FORMATS)
def test_a_declared_format_is_stored_by_name(format):
    assert parsers.dump_format(format) == format.name
    assert parsers.load_format(format.name) == format
