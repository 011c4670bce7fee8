"""`--capture` writes a private file for each request, in a folder of bounded size."""

import json
import shutil
import stat

import pytest
from click.testing import CliRunner

from proxy.cli import main
from tests.bodies import WEATHER, request_body
from tests.fakes import FakeVllm, Script
from tests.proxy.server.bodies import CALL, CHAT, MESSAGES, RESPONSES, TOOLS, body
from tests.scripted import going_on
from tests.serving import CLIENT, child, until

OUTPUT = f"<think>\nHm.\n</think>\nOne moment.{CALL}"


def captures(folder):
    return [json.loads(path.read_bytes()) for path in sorted(folder.glob("*.capture.json"))]


async def test_a_capture_is_private_whole_and_can_be_replayed(proxy, fake, tmp_path):
    client = await proxy(capture=tmp_path / "new", api_key=["hush"])
    fake.script(OUTPUT)
    reply = await client.post(CHAT, json=body(tools=TOOLS), headers={"x-api-key": "hush"})
    (file,) = (tmp_path / "new").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
    assert reply.headers["X-Request-Id"] in file.name
    assert "hush" not in file.read_text()
    (choice,) = captures(file.parent)[0]["choices"]
    assert choice["attempts"][0]["prompt"] == fake.generations[0].prompt
    assert "".join(choice["attempts"][0]["pieces"]).startswith(OUTPUT)
    message = reply.json()["choices"][0]["message"]
    assert choice["result"] == {
        "content": message["content"],
        "reasoning_content": message["reasoning"],
        "tool_calls": [call["function"] for call in message["tool_calls"]],
    }
    shown = CliRunner().invoke(main, ["replay", str(file)], env={"COLUMNS": "200"}).stdout
    assert 'call: get_weather {"city": "Paris"}' in shown


async def test_a_failed_request_is_captured_with_every_generation(proxy, fake, tmp_path):
    client = await proxy(capture=tmp_path)
    fake.script("No.")
    await client.post(CHAT, json=body(tools=TOOLS, tool_choice="required"))
    (capture,) = captures(tmp_path)
    assert capture["error"]["status"] == 422
    assert len(capture["choices"][0]["attempts"]) == len(fake.generations) > 1


async def test_the_oldest_captures_make_room_and_other_files_are_left_alone(proxy, fake, tmp_path):
    (tmp_path / "notes.json").write_text("x" * 10_000)
    for run in range(2):
        client = await proxy(capture=tmp_path, capture_max_bytes=2000)
        for number in range(6):
            await client.post(CHAT, json=body(), headers={"X-Request-Id": f"{run}-{number}"})
    fake.script(Script("a" * 2000, per_chunk=500))
    assert (await client.post(CHAT, json=body())).status_code == 200  # too large to keep
    kept = [capture["id"] for capture in captures(tmp_path)]
    assert kept == [f"1-{number}" for number in range(6)][-len(kept) :]
    assert 1000 < sum(path.stat().st_size for path in tmp_path.glob("*.capture.json")) <= 2000
    assert (tmp_path / "notes.json").exists()


async def test_a_capture_that_cannot_be_saved_does_not_fail_the_request(proxy, tmp_path, caplog):
    client = await proxy(capture=tmp_path / "gone")
    shutil.rmtree(tmp_path / "gone")
    assert (await client.post(CHAT, json=body())).status_code == 200
    assert "not saved" in caplog.text


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_a_capture_holds_the_request_also_if_it_was_refused(proxy, tmp_path, path):
    client = await proxy(capture=tmp_path)
    sent = [body(path, "Half of \ud83d", seed=2**62), body(path, temperature="hot")]
    for content in (*map(json.dumps, sent), "{not JSON"):
        await client.post(path, content=content)
    saved = captures(tmp_path)
    assert [(each["route"], each["request"]) for each in saved] == [(path, each) for each in (*sent, "{not JSON")]
    assert [each["error"] and each["error"]["status"] for each in saved] == [None, 400, 400]
    shown = CliRunner().invoke(main, ["replay", str(sorted(tmp_path.iterdir())[1])]).stdout
    assert "The request failed with 400" in shown and '"temperature": "hot"' in shown


async def test_captures_can_be_limited_to_faulty_turns(proxy, fake, tmp_path):
    client = await proxy(capture=tmp_path, capture_only_faults=True)
    turns = {
        "sound": ([OUTPUT], {}),
        "json": (["<think>Hm.</think>Well,", "{}"], {"response_format": {"type": "json_object"}}),
        "repaired": ([CALL.removesuffix("</tool_call>")], {}),
        "forced": (["No.", going_on(CALL)], {"tool_choice": "required"}),
        "leaked": (['[get_weather(city="Paris")]'], {"tools": [{"type": "function", "function": WEATHER}]}),
        "refused": ([""], {"n": 0}),
    }
    for name, (scripts, fields) in turns.items():
        fake.script(*scripts)
        reply = await client.post(CHAT, json=body(**{"tools": TOOLS} | fields), headers={"X-Request-Id": name})
        assert reply.is_success == (name != "refused")
    assert [capture["id"] for capture in captures(tmp_path)] == ["repaired", "forced", "leaked", "refused"]


async def test_a_caller_whom_the_upstream_turns_away_leaves_no_capture(proxy, fake, tmp_path):
    fake.key = "theirs"
    client = await proxy(capture=tmp_path)
    assert (await client.post(CHAT, json=body())).status_code == 401
    assert captures(tmp_path) == []


def test_each_worker_has_a_numbered_folder(folder, tmp_path):
    flags = ["--workers", 2, "--store", "off", "--capture", tmp_path]
    upstream = FakeVllm(folder, root=str(folder / "absent"))  # With no tokenizer to load, the workers start sooner.
    with upstream.in_thread() as fake, child("serve", "--upstream", fake.url, *flags) as process:
        process.wait_for_output("Serving on")
        assert CLIENT.post(process.url + CHAT, json=body()).is_success
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
    assert [each["request"] for worker in tmp_path.iterdir() for each in captures(worker)] == [body()]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            RESPONSES,
            {"tools": [{"type": "mcp", "server_label": "a", "authorization": "hush", "headers": {"k": "hush"}}]},
        ),
        (MESSAGES, {"mcp_servers": [{"type": "url", "name": "a", "authorization_token": "hush"}]}),
    ],
)
async def test_a_capture_holds_no_credentials_from_the_body(proxy, tmp_path, path, fields):
    client = await proxy(capture=tmp_path / "new")
    await client.post(path, json=request_body(path) | fields)
    await until(lambda: captures(tmp_path / "new"))
    (capture,) = captures(tmp_path / "new")
    assert fields.keys() <= capture["request"].keys() and "hush" not in json.dumps(capture)
