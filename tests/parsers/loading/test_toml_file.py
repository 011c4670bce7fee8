"""A declaration goes to TOML and back, and a wrong one is refused with the place of its error."""

import json
import re

import pytest

import parsers
from parsers.loading.tables import FormatError
from parsers.loading.toml_file import from_toml, named_format, to_toml
from tests.outside import SHARED, shared_text
from tests.parsers.detection.templates import INVENTED, detected

REAL = [str(path.relative_to(SHARED)) for path in sorted(SHARED.glob("templates/**/*.jinja"))] or ["any.jinja"]


def declared(name):
    return to_toml(parsers.FORMATS[name])


@pytest.mark.parametrize("name", parsers.FORMATS)
def test_a_declared_format_loads_back_equal(name):
    assert from_toml(declared(name).encode()) == parsers.FORMATS[name]


@pytest.mark.parametrize("name", [*INVENTED, *REAL])
def test_a_detected_format_loads_back_equal(name):
    format = detected(INVENTED.get(name) or shared_text(name))
    assert from_toml(to_toml(format).encode()) == format


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same(encoding):
    text = declared("deepseek-v3").replace('"<think>\\n"', '"""<think>\n"""').replace("\n", "\r\n")
    assert from_toml(text.encode(encoding)) == parsers.FORMATS["deepseek-v3"]


ACME = """\
name = "acme"
ends = ["<|done|>"]

[[reasoning]]
opener = "<mull>"
closer = "</mull>"

[[calls]]
call = {opener = "<do>{name}<with>", closer = "</do>", body = {kind = "json"}}

[[calls]]
call.opener = "<act>"
call.closer = "</act>"
call.body = {kind = "envelope", before = '{"do": "{name}", "with": ', after = "}"}

[[calls]]
call.opener = "<use {name}>"
call.closer = "</use>"
call.body = {kind = "tags", opener = "<in {key}>", closer = "</in>"}
"""


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"</mull>"', '"</mull>', "line 6"),
        ('"<mull>"', "“<mull>”", "line 5"),
        ("ends =", "endz =", "endz: unknown key. Did you mean ends?"),
        ('closer = "</do>"', 'close = "</do>"', "calls[0].call.close: unknown key. Did you mean closer?"),
        (
            'closer = "</mull>"',
            'closer = "</mull>"\nends = []',
            "reasoning[0].ends: unknown key. It belongs at the top",
        ),
        ('name = "acme"', "", "name: this key is missing"),
        ('["<|done|>"]', '"<|done|>"', "ends: expected an array, not a string"),
        ('"<|done|>"', "7", "ends[0]: expected a string, not a whole number"),
        ('"acme"', '"acme"\nfirst_index = true', "first_index: expected a whole number, not true or false"),
        ("[[reasoning]]", "[reasoning]", "reasoning: expected an array, not a table. Put its heading in double"),
        ('"json"', '"jason"', "calls[0].call.body.kind: unknown value 'jason'. Did you mean json?"),
        ('kind = "tags", ', "", "calls[2].call.body.kind: this key is missing"),
        ("<do>{name}", "<do>{nmae}", "calls[0].call.opener: unknown hole {nmae}. Did you mean {name}?"),
        ("<do>{name}", "<do>{{name}}", "calls[0].call.opener: unknown hole {{name}"),
        ("<with>", "<with {key}>", "calls[0].call.opener: the hole {key} has no place here"),
        ("<mull>", "<mull {id}>", "reasoning[0].opener: the hole {id} has no place here"),
        ("<do>{name}", "<do>", "calls[0].call.opener: it needs a {name} hole"),
        ("<do>{name}", "{name}", "calls[0].call.opener: it must begin with a marker"),
        ("<act>", "<act/>", "calls[1].call.opener: it needs a {name} hole"),
        ("<in {key}>", "{key}", "calls[2].call.body.opener: it must begin with a marker"),
        ("<in {key}>", "<in>", "calls[2].call.body.opener: it needs a {key} hole"),
        ('"</mull>"', '" "', "reasoning[0].closer: it is empty"),
        ('"<mull>"', "'<mull>\\n'", "reasoning[0].opener: it holds a backslash and an n"),
        ('after = "}"', 'after = "]"', "calls[1].call.body: before, the arguments and after must make one JSON"),
        ("'{\"do", "' {\"do", "calls[1].call.body: before, the arguments and after must make one JSON"),
        ('"{name}", "with', '"it", "with', 'calls[1].call.body.before: the envelope needs "{name}"'),
        ('"acme"', '"acme"\nalways_answers = true', "always_answers: it needs an [answer]"),
        ("<do>{name}<with>", "<do>{name}{id}<with>", "calls[0]: the sample "),
        ('"</mull>"', '"<do>"', "reasoning[0]: the sample "),
    ],
)
def test_an_error_is_refused_by_its_line_or_key(old, new, said):
    assert len(from_toml(ACME.encode()).calls) == 3
    with pytest.raises(FormatError, match=re.escape(said)):
        from_toml(ACME.replace(old, new, 1).encode())


def test_another_encoding_is_refused_by_its_line():
    with pytest.raises(FormatError, match="line 5: this is not UTF-8"):
        from_toml(ACME.replace("<mull>", "«mull»").encode("cp1252"))


def test_a_format_in_a_capture_keeps_the_same_rules():
    stored = json.dumps(parsers.dump_format(from_toml(ACME.encode())))
    assert parsers.load_format(json.loads(stored)) == from_toml(ACME.encode())
    for old, new in (('"ends"', '"endz"'), ("<with>", "<with {key}>"), ('"</mull>"', '""'), ('"}"', '"]"')):
        with pytest.raises(FormatError):
            parsers.load_format(json.loads(stored.replace(old, new)))


def test_a_name_comes_before_a_file_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hermes").write_text(ACME)
    assert (named_format("hermes").name, named_format("./hermes").name) == ("hermes", "acme")
    with pytest.raises(ValueError, match="Did you mean qwen-xml"):
        named_format("qwen3-xml")
    with pytest.raises(ValueError, match="Is a directory"):
        named_format(".")
