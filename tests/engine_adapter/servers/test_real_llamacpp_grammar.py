"""The GBNF of a forced call on a real llama.cpp, which says nothing when it cannot parse a grammar."""

import pytest

import parsers
from tests.engine_adapter.gguf_model import gguf_of
from tests.engine_adapter.real_servers import llama_server
from tests.outside import SMALL_MODEL, program
from tests.parsers.writing.gbnf_support import ARITHMETIC, SCHEMAS, following, forced, one_of, read_valid_call
from tests.serving import CLIENT

CONTROL_TOKENS = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", '<|"|>')
WEEK = one_of({"type": "integer", "minimum": 1, "maximum": 7}, "days")
LARGE = {
    "counts": one_of({"type": "array", "maxItems": 5000, "items": {"type": "string", "minLength": 3000}}),
    "lengths": one_of({"type": "string", "maxLength": 1500}),
    "loops": one_of({"type": "string", "pattern": "^((a*|b?)*c{0,1400}){90}[\\x00-\\x1fa-fé]$"}),
    "arithmetic": following(ARITHMETIC),
}


@pytest.fixture(scope="module")
def server():
    program("llama-server")
    with llama_server(gguf_of(SMALL_MODEL, CONTROL_TOKENS)) as process:
        yield process


def complete(server, prompt, grammar, **options):
    request = {"prompt": prompt, "grammar": grammar, "preserved_tokens": CONTROL_TOKENS, "return_tokens": True}
    reply = CLIENT.post(f"{server.url}/completion", json=request | {"temperature": 0} | options, timeout=120)
    return reply.raise_for_status().json()


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "glm", "gemma4", "pythonic"])
def test_a_model_that_would_write_30_is_constrained_to_the_range(server, name):
    format = parsers.FORMATS[name]
    forcing = forced(format, {"book": WEEK})
    reply = complete(server, f"Book 30 days.\n{forcing.lead}", forcing.grammar, n_predict=60)
    assert reply["stop_type"] == "eos"
    read_valid_call(format, forcing.lead + reply["content"].removesuffix("<|im_end|>"), {"book": WEEK})


def test_a_marker_may_be_its_control_token(server):
    format, tools = parsers.FORMATS["glm"], {"say": one_of({"type": "string"})}
    forcing, ids = forced(format, tools), range(3, 3 + len(CONTROL_TOKENS))
    # The value's closer is the last of them, so it is the most likely.
    closers = [[id, 50 * id] for id, text in zip(ids, CONTROL_TOKENS, strict=True) if text.startswith("</")]
    reply = complete(server, forcing.lead, forcing.grammar, n_predict=40, logit_bias=closers)
    assert {id for id, _ in closers} <= set(reply["tokens"])
    read_valid_call(format, forcing.lead + reply["content"], tools)


@pytest.mark.parametrize("name", [name for name, format in parsers.FORMATS.items() if format.calls])
def test_every_format_s_grammar_is_parsed(server, name):
    tools = {f"zq_{tool}": schema for tool, schema in (SCHEMAS | LARGE).items()}
    grammar = forced(parsers.FORMATS[name], tools).grammar
    assert "z" in complete(server, "1, 2, 3,", grammar, n_predict=12)["content"]
