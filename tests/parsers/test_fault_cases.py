"""Outputs that parsers are known to misread."""

import json

import pytest

import parsers
from parsers.events import Damaged
from tests.outside import shared_cases, shared_text
from tests.parsers.support import decoded, events_of, parse_every_way


def format_of(case):
    return case.get("format") or parsers.detect_format(shared_text(f"templates/more/{case['template']}"))


def setting_of(case):
    return case["tools"], case["generation_prompt"], case["finish"]


def is_damaged(case):
    events = events_of(format_of(case), [case["raw_output"]], *setting_of(case))
    return any(isinstance(event, Damaged) for event in events)


@pytest.mark.parametrize("case", shared_cases("parser-faults.jsonl"))
def test_fault_case(case):
    result = decoded(parse_every_way(format_of(case), case["raw_output"], *setting_of(case)))
    if is_damaged(case):
        assert case.get("or_damaged") and not result["tool_calls"]
    else:
        assert json.dumps(result, sort_keys=True) == json.dumps(case["expected"], sort_keys=True)
