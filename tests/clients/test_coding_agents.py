"""Codex CLI and opencode edit a file. Their settings are those of docs/clients.md, with telemetry and updates off."""

import json

import pytest

from tests.e2e.manual import blocks, pointed_at
from tests.scripted import call, scripted, thought

TASK = "Translate notes.txt."
PATCH = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-hello\n+hej då\n*** End Patch\n"

CODEX_OFFLINE = """check_for_update_on_startup = false
{documented}
[analytics]
enabled = false

[feedback]
enabled = false

[features]
apps = false
plugins = false
daemon_auto_start = false
"""

OPENCODE_OFFLINE = ["AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH"]


def example(language, url):
    (block,) = blocks("docs/clients.md", language)
    return pointed_at(url, block)


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes.txt").write_text("hello\n")
    return tmp_path / "notes.txt"


def model_that_calls(*calls):
    """A model that makes these calls, one a turn, and then answers. Without tools it is being asked for a title."""

    def model(seen):
        if "Tools:" not in seen.prompt:
            return "A title"
        turn = seen.prompt.count("<|im_start|>tool\n")
        return thought(f"Step {turn}.") + (calls[turn] if turn < len(calls) else "The file is changed.")

    return model


@pytest.fixture
def codex(run_client, home):
    async def run(proxy, model):
        (home / ".codex").mkdir()
        documented = example("toml", proxy.url).replace('"local"', f'"{model}"')
        (home / ".codex/config.toml").write_text(CODEX_OFFLINE.format(documented=documented))
        return await run_client("codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK)

    return run


@pytest.mark.parametrize("stream_arguments", [False, True], ids=["held", "live"])
@pytest.mark.parametrize(
    ("model", "edit"),
    [
        ("local", call("exec_command", cmd="echo hej då > notes.txt")),
        # Codex offers its custom tool only to a model whose name it knows.
        ("gpt-5.5", call("apply_patch", input=PATCH)),
    ],
    ids=["function", "custom tool"],
)
async def test_codex_edits_a_file(tokenizer, codex, notes, model, edit, stream_arguments):
    async with scripted(tokenizer, stream_arguments=stream_arguments) as proxy:
        proxy.engine.script(model_that_calls(edit))
        output = await codex(proxy, model)
    assert notes.read_text() == "hej då\n", proxy.prompt[-1500:]
    assert "The file is changed." in output and thought("Step 0.") in proxy.prompt


async def test_codex_runs_a_tool_in_a_namespace(tokenizer, codex):
    async with scripted(tokenizer) as proxy:
        proxy.engine.script(model_that_calls(call("goals__get_goal")))
        await codex(proxy, "local")
    assert f'{call("goals__get_goal")}<|im_end|>\n<|im_start|>tool\n{{"goal":null' in proxy.prompt


@pytest.mark.parametrize("package", ["openai-compatible", "openai", "anthropic"])
async def test_opencode_edits_a_file(tokenizer, run_client, notes, package):
    edit = call("edit", filePath=str(notes), oldString="hello", newString="hej då")
    async with scripted(tokenizer) as proxy:
        proxy.engine.script(model_that_calls(call("read", filePath=str(notes)), edit))
        config = json.loads(example("json", proxy.url).replace("openai-compatible", package))
        config |= {"enabled_providers": ["tokensieve"], "share": "disabled"}
        offline = {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFFLINE}
        output = await run_client(
            "opencode", "run", "--pure", TASK, OPENCODE_CONFIG_CONTENT=json.dumps(config), **offline
        )
    assert notes.read_text() == "hej då\n", proxy.prompt[-1500:]
    assert "The file is changed." in output and thought("Step 0.") in proxy.prompt
