"""The JSON that orjson alone cannot read or write: big integers, lone surrogates and deep nesting."""

import json
import random
from types import MappingProxyType

import orjson
import pytest

from engine_adapter.json_text import (
    NestedTooDeeply,
    as_utf8,
    dumps,
    dumps_for_server,
    loads,
    loads_exactly,
    loads_utf8,
    same_json,
    verbatim_json,
)

LONE = "\ud83d"
BIG = 2**64 + 1
both_writers = pytest.mark.parametrize("write", [dumps, dumps_for_server])


@both_writers
@pytest.mark.parametrize("number", [2**64 - 1, 2**64, -(2**63) - 1, 10**100])
def test_a_big_integer_is_written_exactly(write, number):
    assert write({"n": [number, True, None, 1.5]}) == b'{"n":[%d,true,null,1.5]}' % number


def test_a_lone_surrogate_is_escaped_for_a_client():
    assert dumps({f"k{LONE}": f"v{LONE}"}) == rb'{"k\ud83d":"v\ud83d"}'


def test_a_lone_surrogate_is_replaced_for_a_server():
    assert dumps_for_server({f"k{LONE}": f"v{LONE}🦩"}).decode() == '{"k\ufffd":"v\ufffd🦩"}'


@both_writers
@pytest.mark.parametrize("number", [1, BIG], ids=["orjson", "fallback"])
def test_any_mapping_or_collection_is_written(write, number):
    value = MappingProxyType({"a": frozenset({1}), "b": range(2), "c": (number,)})
    assert json.loads(write(value)) == {"a": [1], "b": [0, 1], "c": [number]}


@both_writers
def test_a_key_that_is_a_number_becomes_text(write):
    assert write({5: -1.0}) == b'{"5":-1.0}'


@both_writers
def test_a_value_that_json_has_no_form_for_is_an_error(write):
    with pytest.raises(TypeError):
        write([object()])


@both_writers
@pytest.mark.parametrize("number", [1, BIG], ids=["orjson", "fallback"])
def test_verbatim_text_is_embedded_unchanged(write, number):
    text = '{"a":  1.50, "b": 123456789012345678901234567890}'
    assert write([verbatim_json(text), number]).decode() == f"[{text},{number}]"


def test_a_lone_surrogate_in_verbatim_text_is_escaped():
    assert json.loads(dumps(verbatim_json(f'"{LONE}"'))) == LONE


@both_writers
@pytest.mark.parametrize(("opener", "closer"), [("[", "]"), ('{"a":', "}")])
@pytest.mark.parametrize("depth", [300, 800])
def test_what_could_be_read_is_written_however_deep_it_is(write, opener, closer, depth):
    text = f"{opener * depth}1{closer * depth}"
    value = loads_exactly(text)
    with pytest.raises(orjson.JSONEncodeError):
        orjson.dumps(value)
    assert write(value).decode() == text


def test_only_loads_exactly_promises_a_big_integer():
    assert loads_exactly(b"[%d]" % BIG) == [BIG]
    assert loads(b"[%d]" % BIG) == [pytest.approx(BIG)]


def test_loads_takes_a_lone_surrogate_and_bytes_that_are_not_utf8():
    assert loads(rb'{"\ud83d": "\ud83d"}') == {LONE: LONE}
    assert loads(b'"a\xff"') == "a\ufffd"


def test_loads_exactly_takes_a_byte_order_mark():
    assert loads_exactly(b"\xef\xbb\xbf{}") == {}


@pytest.mark.parametrize("read", [loads, loads_exactly])
def test_unreadable_text_raises_only_a_value_error(read):
    with pytest.raises(ValueError, match="Expecting"):
        read(b'{"a":')
    with pytest.raises(NestedTooDeeply):
        read(b"[" * 10**6)


@pytest.mark.parametrize("spelling", [LONE, r"\ud83d", r"\uD83D"])
def test_loads_utf8_replaces_a_lone_surrogate_however_it_is_spelled(spelling):
    assert loads_utf8(f'{{"{spelling}": ["{spelling} ", "\\ud83e\\udda9", {BIG}]}}') == {"?": ["? ", "🦩", BIG]}
    assert as_utf8(f"é{LONE}") == "é?"


@pytest.mark.parametrize("constant", ["NaN", "Infinity", "-Infinity"])
def test_loads_utf8_refuses_what_is_not_standard_json(constant):
    with pytest.raises(ValueError, match="is not JSON"):
        loads_utf8(f"[{constant}]")


def test_same_json_compares_values_and_takes_integers_of_any_length():
    digits = "1" * 5000
    assert same_json(f'{{"a": {digits}, "b": "\\u00e9"}}', f'{{"b":"é","a":{digits}}}')
    assert not same_json(f"[{digits}1]", f"[{digits}2]")
    assert not same_json("[1]", '["1"]')


def random_text(rng):
    # The space keeps two lone surrogates from meeting as a pair.
    return "".join(rng.choices(["a", '"', "\\", "\n", "\0", "é", "🦩", f"{LONE} ", " \udc00"], k=rng.randrange(4)))


def random_value(rng, depth=4):
    kind = rng.choice(["scalar", "list", "object"]) if depth else "scalar"
    if kind == "list":
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == "object":
        return {f"{at}{random_text(rng)}": random_value(rng, depth - 1) for at in range(rng.randrange(4))}
    integer = rng.choice([1, -1]) * rng.getrandbits(rng.choice([8, 63, 64, 65, 200]))
    return rng.choice([None, True, False, integer, rng.random() * 10 ** rng.randint(-30, 30), random_text(rng)])


@pytest.mark.parametrize("seed", range(5))
def test_random_values_mean_what_they_do_to_the_standard_library(seed):
    rng = random.Random(seed)
    for _ in range(300):
        value = random_value(rng)
        # Texts are compared, since `True == 1 == 1.0` would hide a change of type.
        expected = json.dumps(value, ensure_ascii=False)
        for_server = expected.replace(LONE, "\ufffd").replace("\udc00", "\ufffd")
        assert json.dumps(json.loads(dumps(value).decode()), ensure_ascii=False) == expected
        assert json.dumps(json.loads(dumps_for_server(value).decode()), ensure_ascii=False) == for_server
        assert json.dumps(loads_exactly(dumps(value)), ensure_ascii=False) == expected
        assert json.dumps(loads_utf8(expected), ensure_ascii=False) == as_utf8(expected)
