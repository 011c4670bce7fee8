"""A config file: how it is read, and several models behind one URL."""

import re
from contextlib import AsyncExitStack

import httpx
import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.config import ConfigError, ConfigFile
from proxy.server.lifecycle import serving
from tests.fakes import CHATML, HERMES, FakeLlamaCpp, FakeVllm, build_tokenizer
from tests.proxy.server.bodies import CHAT, COUNT, MESSAGES, RESPONSES, body
from tests.serving import free_port, samples, until

TWO = """\
# Our models.
port = 9000
stall-timeout = 7
api_key = "secret"

[models.coder]
upstream = "http://127.0.0.1:8000"
aliases = [
  "claude-haiku-4-5",
]
stall_timeout = 9

[models."Qwen/Qwen3-0.6B"]
context-length = 2048
"""


@pytest.fixture
def read(tmp_path):
    def read(text, **flags):
        (path := tmp_path / "tokensieve.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return ConfigFile(path).settings(flags)

    return read


def test_a_table_wins_over_a_flag_which_wins_over_the_top(read):
    settings = read(TWO, stall_timeout="8", connect_timeout="3")
    coder, qwen = settings.backends
    assert (settings.port, settings.api_key, read(TWO).models[1].stall_timeout) == (9000, ["secret"], 7)
    assert (coder.stall_timeout, qwen.stall_timeout, coder.connect_timeout) == (9, 8, 3)
    assert (coder.aliases, coder.upstream_model, coder.context_length) == (["claude-haiku-4-5"], None, None)
    assert (qwen.upstream, qwen.model, qwen.context_length) == (None, "Qwen/Qwen3-0.6B", 2048)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_reads_alike_however_it_is_saved(read, encoding, newline):
    assert read(TWO.replace("\n", newline).encode(encoding)) == read(TWO)
    with pytest.raises(ConfigError, match="line 11:"):
        read(TWO.replace("= 9\n", "= -9\n").replace("\n", newline).encode(encoding))


def test_a_path_starts_at_the_files_folder(read, tmp_path):
    (tmp_path / "acme.toml").write_text(CliRunner().invoke(main, ["formats", "hermes"]).output)
    (tmp_path / "chat.jinja").write_text(HERMES)
    (tmp_path / "glm").mkdir()
    first, second = read(
        '[models.a]\nformat = "acme.toml"\nchat-template = "chat.jinja"\n[models.b]\nformat = "glm"'
    ).models
    assert (first.format.declaration.name, first.chat_template) == ("hermes", tmp_path / "chat.jinja")
    assert second.format == "glm"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stall-timeout", "stal-timeout", "line 3: 'stal-timeout' is not a setting. Did you mean stall-timeout?"),
        ("upstream", "upstrem", "line 7: 'upstrem' is not a setting. Did you mean upstream?"),
        ("aliases", "alias", "line 8: 'alias' is not a setting. Did you mean aliases?"),
        ("stall_timeout = 9", "port = 1", "line 11: port is for the whole server"),
        ("port = 9000", 'aliases = ["a"]', "line 2: aliases belongs in a [models.NAME] table"),
        ("port = 9000", "port = 99999", "line 2: port: Input should be less than or equal to 65535"),
        ('"secret"', '"sécret"', "line 4: api_key: a key must be printable ASCII"),
        ('"http://127.0.0.1:8000"', '"localhost"', "line 7: upstream: expected a URL"),
        ('"Qwen/Qwen3-0.6B"', "qwen3.5", 'line 13: a name with a dot in it needs quotes, as in [models."qwen3.5"]'),
        ('"claude-haiku-4-5"', '"coder"', "line 8: the name 'coder' is used twice"),
        ("context-length = 2048", 'mode = "chat"', "line 13: --mode chat needs --upstream"),
        ("port = 9000", 'tokenizer = "a/b"', "line 13: this model would share one tokenizer with 'coder'"),
        ("port = 9000", "stall_timeout = 1", "line 3: stall-timeout is given twice"),
        ("port = 9000", "port = ", "is not TOML: Invalid value (at line 2"),
        (TWO, "[[models]]\nname = 'a'", "line 1: write each model as a table"),
        (TWO, "[model.a]\nformat = 'glm'", "line 1: write each model as a table"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, old, new, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as raised:
        read(TWO.replace(old, new, 1))
    assert "cret" not in str(raised.value)


def test_the_command_names_a_missing_file_and_a_second_upstream(tmp_path):
    missing = CliRunner().invoke(main, ["serve", "--config", str(tmp_path / "absent.toml")])
    assert (missing.exit_code, "No such file" in missing.output) == (2, True)
    twice = CliRunner().invoke(main, ["serve", "--upstream", "http://127.0.0.1:1", "--upstream", "http://127.0.0.1:2"])
    assert (twice.exit_code, "--config" in twice.output) == (2, True)


@pytest.fixture
async def configured(read):
    async with AsyncExitStack() as stack:

        async def start(text):
            url = await stack.enter_async_context(serving(read(text, port=0, grace_period=0)))
            return await stack.enter_async_context(httpx.AsyncClient(base_url=url, trust_env=False, verify=False))

        yield start


@pytest.fixture
async def other(tmp_path):
    async with FakeLlamaCpp(build_tokenizer(tmp_path / "other", template=CHATML), model="other.gguf") as other:
        yield other


@pytest.fixture
def both(fake, other):
    return f"""
    [models.coder]
    upstream = "{fake.url}"
    aliases = ["claude-haiku-4-5"]
    [models.writer]
    upstream = "{other.url}"
    reasoning-key = "reasoning"
    """


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_each_name_reaches_its_own_server(configured, both, fake, other, path):
    client = await configured(both)
    for asked, name, server in [
        ("coder", "coder", fake),
        ("claude-haiku-4-5", "coder", fake),
        ("writer", "writer", other),
    ]:
        before = len(server.generations)
        reply = await client.post(path, json=body(path, model=asked))
        assert (reply.json()["model"], len(server.generations)) == (name, before + 1)
    assert fake.generations[0].body["model"] == "fake-model"
    unknown = await client.post(path, json=body(path, model="fake-model"))
    assert (unknown.status_code, "/v1/models" in unknown.text) == (404, True)
    names = [entry["id"] for entry in (await client.get("/v1/models")).json()["data"]]
    assert names == ["coder", "claude-haiku-4-5", "writer"]
    counts = samples((await client.get("/metrics")).text, summed_over=("route", "status"))
    assert [counts[f"tokensieve_requests_total{{model={name}}}"] for name in ("coder", "writer", "")] == [2, 1, 2]
    assert counts["fake_requests_total{tokensieve_upstream=coder}"] == 2


async def test_a_passed_route_finds_its_server_by_the_name(configured, both, fake):
    client = await configured(both)
    assert (await client.post("/v1/completions", json={"model": "claude-haiku-4-5", "prompt": "Hi"})).is_success
    assert fake.generations[0].body == {"model": "fake-model", "prompt": "Hi"}
    assert "`model`" in (await client.post("/v1/completions", json={"prompt": "Hi"})).text


async def test_one_dead_upstream_leaves_the_others_ready(configured, fake):
    dead = f'[models.dead]\nupstream = "http://127.0.0.1:{free_port()}"\n'
    client = await configured(f'{dead}[models.coder]\nupstream = "{fake.url}"')

    async def is_ready():
        return (await client.get("/readyz")).is_success

    await until(is_ready)
    assert (await client.get("/readyz")).json()["models"] == {"dead": "waiting for the engine", "coder": "ok"}
    assert (await client.post(CHAT, json=body(model="coder"))).status_code == 200
    assert (await client.post(CHAT, json=body(model="dead"))).json()["error"]["code"] == "upstream_unreachable"
    fake.healthy = False
    assert (await client.get("/readyz")).status_code == 503


async def test_each_server_gets_only_its_own_key(configured, folder):
    async with FakeVllm(folder, key="one") as first, FakeVllm(folder, key="two") as second:
        tables = (
            f'[models.{each.key}]\nupstream = "{each.url}"\nupstream-key = "{each.key}"' for each in (first, second)
        )
        client = await configured("\n".join(['api-key = "ours"', *tables]))
        for name in ("one", "two"):
            for path in (CHAT, COUNT):
                assert (await client.post(path, json=body(path, model=name), headers={"x-api-key": "ours"})).is_success
        await client.get("/metrics")
        for server in (first, second):
            assert {seen.headers.get("Authorization") for seen in server.requests} <= {None, f"Bearer {server.key}"}


async def test_tables_for_a_model_and_its_adapters_share_a_discovery_and_need_no_callers_key(configured, folder):
    async def renderings(*names):
        async with FakeVllm(folder, key="theirs", adapters=["sql", "chess"]) as server:
            tables = "".join(f'[models.{name}]\nupstream = "{server.url}"\n' for name in names)
            client = await configured(f'upstream-key = "theirs"\n{tables}')

            async def all_are_ready():
                return set((await client.get("/readyz")).json().get("models", {}).values()) == {"ok"}

            await until(all_are_ready)
            return sum(seen.path == "/tokenize" for seen in server.requests)

    assert await renderings("fake-model", "sql", "chess") == await renderings("sql", "chess") > 0


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_no_model_stands_in_for_one_that_a_table_names(configured, fake, path):
    client = await configured(f'[models.sql]\nupstream = "{fake.url}"\nmodel = "sql-lora"\n')
    refusal = await client.post(path, json=body(model="sql", prompt="Hi"))
    assert (refusal.status_code, refusal.json()["error"]["code"], fake.generations) == (404, "model_not_found", [])
    assert (await client.get("/readyz")).status_code == 503


def test_a_table_can_opt_out_of_the_upstream_key(read):
    tables = '[models.a]\nupstream = "http://a"\n[models.b]\nupstream = "http://b"\nupstream-key = ""\n'
    assert [each.upstream_key for each in read(tables, upstream_key="k").backends] == ["k", None]


async def test_an_adapter_shares_its_parents_discovery(proxy, folder):
    async with FakeVllm(folder, adapters=["sql", "law"]) as fake:
        client = await proxy(upstream=fake.url, tokenizer=folder)
        await client.post(CHAT, json=body(model="sql"))
        fake.requests.clear()
        reply = await client.post(CHAT, json=body(model="law"))
        assert reply.json()["model"] == fake.generations[-1].body["model"] == "law"
        assert len(fake.requests) < 5


class TwoBases(FakeVllm):
    def entries(self):
        [first] = super().entries()
        return [first, first | {"id": "second", "root": "/elsewhere"}]


async def test_one_tokenizer_is_never_used_for_another_base_model(proxy, folder, tmp_path):
    async with TwoBases(folder, root="/absent") as fake:
        client = await proxy(upstream=fake.url, tokenizer=folder)
        refusal = await client.post(CHAT, json=body())
        assert (refusal.json()["error"]["code"], fake.generations) == ("ambiguous_tokenizer", [])
        assert (await client.get("/readyz")).status_code == 503

        wrong = build_tokenizer(tmp_path, ["<a>", "<b>", "<c>"], template=CHATML)
        client = await proxy(upstream=fake.url, tokenizer=wrong, model="second")
        assert (await client.post(CHAT, json=body())).json()["choices"][0]["message"]["content"] == "Hello!"
        assert fake.generations[0].prompt == fake.vocabulary.render(body()["messages"])
