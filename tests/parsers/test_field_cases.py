import json

import pytest

from tests.outside import shared_cases
from tests.parsers.support import decoded, parse_every_way


@pytest.mark.parametrize("case", shared_cases("field.jsonl"))
def test_field_case(case):
    result = parse_every_way(
        case["format"], case["raw_output"], case["tools"], case["generation_prompt"], case["finish"]
    )
    # As text, so that 1 is not True.
    assert json.dumps(decoded(result), sort_keys=True) == json.dumps(case["expected"], sort_keys=True)
