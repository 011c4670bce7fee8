"""The examples in the docs are read as the docs say."""

import ast
import inspect
import re
import textwrap
from dataclasses import replace

import parsers
from parsers import declaration
from parsers.loading.toml_file import from_toml
from tests.outside import ROOT
from tests.parsers.support import decoded, parse, tool

PAGE = (ROOT / "docs" / "formats.md").read_text()
TOOLS = [tool("weather", city="string")]
MEANING = {
    "content": None,
    "reasoning_content": "Cold?",
    "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}],
}


def test_every_format_has_a_sample_that_reads_as_stated():
    samples = dict(re.findall(r"### (\S+)\n\n.*\n\n````text\n((?s:.*?))\n````", PAGE))
    assert samples.keys() == parsers.FORMATS.keys() - {"none"}
    for name, sample in samples.items():
        without_reasoning = {} if parsers.reasoning_span(parsers.FORMATS[name]) else {"reasoning_content": None}
        assert decoded(parse(name, [sample], TOOLS)) == MEANING | without_reasoning


def test_every_field_of_a_declaration_is_described():
    for owner in (node for node in ast.parse(inspect.getsource(declaration)).body if isinstance(node, ast.ClassDef)):
        for field, following in zip(owner.body, [*owner.body[1:], None], strict=True):
            if isinstance(field, ast.AnnAssign) and field.target.id != "kind":
                assert isinstance(following, ast.Expr), f"{owner.name}.{field.target.id} has no docstring"


def test_the_example_declaration_works():
    names = dict(vars(declaration))
    exec(textwrap.dedent(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]), names)
    output = '<mull>Cold?</mull><jobs><do>weather<with>{"city": "Oslo"}</do></jobs><|done|>'
    assert decoded(parse(names["ACME"], [output], TOOLS)) == MEANING
    from_file = from_toml(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1].encode())
    assert from_file == replace(names["ACME"], models="")


def test_the_example_session_works():
    page = (ROOT / "docs" / "architecture.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["events"]
