"""Outputs that parsers are known to misread."""

import json

import pytest

import parsers
from parsers.events import Damaged
from tests.outside import shared_cases, shared_text
from tests.parsers.support import decoded, events_of, parse_every_way


def format_of(case):
    return case.get("format") or parsers.detect_format(shared_text(f"templates/more/{case['template']}"))


@pytest.mark.parametrize("case", shared_cases("parser-faults.jsonl"))
def test_fault_case(case):
    format, text, setting = (
        format_of(case),
        case["raw_output"],
        [case[key] for key in ("tools", "generation_prompt", "finish")],
    )
    result = decoded(parse_every_way(format, text, *setting))
    if any(isinstance(event, Damaged) for event in events_of(format, [text], *setting)):
        assert case.get("or_damaged") and not result["tool_calls"]
    else:
        assert json.dumps(result, sort_keys=True) == json.dumps(case["expected"], sort_keys=True)
