"""The cases in the shared folder: outputs seen in the field, and outputs that parsers are known to misread."""

import json

import pytest

from tests.outside import shared_cases
from tests.parsers.support import decoded, format_of, is_damaged, parse_every_way, setting_of


@pytest.mark.parametrize("case", shared_cases("parser-faults.jsonl"))
def test_fault_case(case):
    result = decoded(parse_every_way(format_of(case), case["raw_output"], *setting_of(case)))
    if is_damaged(case):
        assert case.get("or_damaged") and not result["tool_calls"]
    else:
        assert json.dumps(result, sort_keys=True) == json.dumps(case["expected"], sort_keys=True)


@pytest.mark.parametrize("case", shared_cases("field.jsonl"))
def test_field_case(case):
    result = parse_every_way(
        case["format"], case["raw_output"], case["tools"], case["generation_prompt"], case["finish"]
    )
    # As text, so that 1 is not True.
    assert json.dumps(decoded(result), sort_keys=True) == json.dumps(case["expected"], sort_keys=True)
