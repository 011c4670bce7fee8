import pytest

from proxy.errors import ApiError
from proxy.server.body import parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_saved_by_any_editor_is_read(encoding):
    assert parse('{"city": "Malmö"}\r\n'.encode(encoding), 8) == {"city": "Malmö"}


def test_long_integers_stay_exact():
    assert parse(b'{"id": 123456789012345678901234567890}', 8) == {"id": 123456789012345678901234567890}


def test_half_an_emoji_becomes_a_replacement_character_and_a_whole_one_stays():
    assert parse(rb'{"\udc00": ["cut \ud83d", "whole \ud83d\ude00"]}', 8) == {"\ufffd": ["cut \ufffd", "whole 😀"]}


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,\n "b" 2}', "line 2 column 6"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"a": NaN}', "not finite"),
        (b'{"a": [1e999]}', "not finite"),
        (b'{"a": [[[1]]]}', "--max-depth"),
        pytest.param(b"[" * 200_000, "--max-depth", id="past the parser's own limit"),
        pytest.param(b'{"a": ' + b"9" * 50_000 + b"}", "digits", id="an integer that takes quadratic time"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(raw, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        parse(raw, 3)
    assert refusal.value.status == 400


def test_nesting_up_to_the_limit_is_read():
    assert parse(b'{"a": [[1]]}', 3) == {"a": [[1]]}
