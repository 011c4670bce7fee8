"""`doctor` with the operator's own requests, a config file and a report."""

import json
import re
import signal
import stat
from html.parser import HTMLParser
from itertools import count

import pytest
from click.testing import CliRunner

from proxy.cli import main
from tests.bodies import WEATHER, request_body
from tests.fakes import FakeVllm, Refusal, Script
from tests.proxy.doctor.test_checks import able_model
from tests.replies import CHAT, MESSAGES
from tests.scripted import call, going_on, hermes_tokenizer
from tests.serving import CLIENT, TOKENSIEVE, Child, child, environment

CALL = call("get_weather", city="Paris")
HOSTILE = '</pre><script>alert(1)</script><img src="x"> &amp; \x1b[2J\u202e[/bold]'


def ask(text, path=CHAT, **fields):
    return request_body(path, text, **{"tools": [WEATHER], "stream": True} | fields)


def chatty(seen):
    """A model that calls only once the call has been begun for it, which only the proxy can do."""
    return going_on(CALL)(seen) if re.search(r"<tool_call>[^>]*\Z", seen.prompt) else "Hello."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return hermes_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def fake(folder):
    with FakeVllm(folder, parser=True).in_thread() as fake:
        fake.script(chatty)
        yield fake


@pytest.fixture
def doctor(tmp_path):
    def run(requests, *flags):
        if isinstance(requests, list):
            (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
            requests = tmp_path / "requests.jsonl"
        arguments = ["doctor", *(["--requests", requests] if requests else []), *flags]
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return run


def rows(result):
    cells = [re.split(r"\s{2,}", line.strip()) for line in result.stdout.splitlines()]
    return {row[0]: row[1:] for row in cells if len(row) > 2}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_it_says_what_is_fixed_the_same_and_worse(doctor, fake):
    requests = [ask("Hi"), ask("Hi", choice="required"), ask("Hi", functions=[WEATHER]), ask("Hi", MESSAGES)]
    result = doctor(requests, "--upstream", fake.url, "--repeats", 2, "--concurrency", 3)
    found = rows(result)
    assert "line 1" not in found
    assert found["line 2"] == ["fixed", "0/2 sound, missing_call", "2/2 sound"]
    assert found["line 3"] == ["worse", "2/2 sound", "0/2 sound, error_400"]
    assert found["line 4"] == ["fixed", "0/2 sound, error_404", "2/2 sound"]
    assert (found["Sound replies"], found["missing_call"]) == (["4 of 8", "6 of 8"], ["2", "0"])
    direct, proxied = map(float, found["Mean output tokens"])
    assert direct < proxied and len(set(found["Mean output tokens, if both are sound"])) == 1
    assert "line 3, error_400: 'functions' is not supported" in result.stdout and "chance" not in result.stdout
    assert result.stdout.endswith("2 fixed, 1 the same, 1 worse.\n") and result.exit_code == 1


def test_repeats_count_a_fault_that_comes_and_goes_and_the_sides_take_turns(doctor, fake):
    direct_turns = count()
    fake.script(lambda seen: "" if seen.path == CHAT and next(direct_turns) == 1 else "Hello.")
    result = doctor([ask("Hi", model="gpt-4o", stream=False)], "--upstream", fake.url)
    assert (rows(result)["line 1"][0], result.exit_code) == ("fixed", 0)
    assert [seen.path == CHAT for seen in fake.generations[1:]] == [True, False, False, True, True, False]
    assert {seen.body["model"] for seen in fake.generations} == {"fake-model"}


def test_a_turn_that_is_cut_off_through_the_proxy_is_not_called_fixed(doctor, fake):
    result = doctor([ask("Hi"), ask("Hi", choice="required", limit=8)], "--upstream", fake.url, "--repeats", 1)
    assert rows(result)["line 2"] == ["still faulty", "0/1 sound, missing_call", "0/1 sound, cut_off"]
    assert result.stdout.endswith("0 fixed, 2 the same (1 still faulty), 0 worse.\n") and result.exit_code == 0


def test_a_server_that_fails_every_request_proves_nothing(doctor, fake):
    fake.script(Refusal(500))
    assert doctor([ask("Hi")], "--upstream", fake.url).exit_code == 1


def test_a_server_that_stops_answering_fails_the_run_and_earlier_results_are_kept(doctor, fake):
    fake.script(lambda seen: Script(fault="stall") if "Wait" in seen.prompt else "Hello.")
    result = doctor([ask("Hi"), ask("Wait")], "--upstream", fake.url, "--repeats", 1, "--first-token-timeout", 2)
    assert "Not answered by the server: 1." in result.stdout
    assert (rows(result)["Sound replies"], result.exit_code) == (["1 of 2", "1 of 2"], 1)


def test_it_says_when_worse_may_be_chance(doctor, fake):
    outputs = iter([CALL, CALL.replace('"Paris"', "[]"), CALL])
    fake.script(lambda seen: next(outputs) if seen.path != CHAT and "Paris" in seen.prompt else CALL)
    result = doctor([ask("Paris?")], "--upstream", fake.url)
    assert rows(result)["line 1"] == ["worse", "3/3 sound", "2/3 sound, invalid_call"]
    assert "Worse, but varying between repeats: 1." in result.stdout and result.exit_code == 1


def test_valid_replies_that_differ_are_counted_and_shown(doctor, fake, tmp_path):
    fake.script(lambda seen: CALL if seen.path == CHAT and "Paris" in seen.prompt else "Hello.")
    result = doctor([ask("Hi"), ask("Paris?")], "--upstream", fake.url, "--report", tmp_path / "report.html")
    assert "Sound both ways, but with other words or calls: 1." in result.stdout and result.exit_code == 0
    assert re.findall(r"line \d", Page(tmp_path / "report.html").text) == ["line 2"]


def test_the_report_needs_nothing_else_and_keeps_text_as_text(doctor, fake, tmp_path):
    fake.script(lambda seen: HOSTILE if seen.path == CHAT else chatty(seen))
    requests = [ask(HOSTILE + "\ud83d", choice="required"), ask("Hi", **{f"{HOSTILE}_path": "x"})]
    result = doctor(requests, "--upstream", fake.url, "--repeats", 1, "--report", tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert '</pre><script>alert(1)</script><img src="x"> &amp; \\u001b[2J\\u202e' in page.text
    assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href"}
    assert "1 fixed, 0 the same, 1 worse" in page.text and 'get_weather {"city": "Paris"}' in page.text
    assert stat.S_IMODE((tmp_path / "report.html").stat().st_mode) == 0o600
    assert (page.text + result.stdout).replace("\n", "").replace("\u2003", "").isprintable()


def test_the_built_in_checks_can_be_reported_too(doctor, fake, tmp_path):
    fake.script(lambda seen: "No." if seen.path == CHAT and "Say hello" in seen.prompt else able_model(seen))
    assert doctor(None, "--upstream", fake.url, "--report", tmp_path / "report.html").exit_code == 0
    assert re.search(r"1 fixed, 10 the same, 0 worse.*a required call.*No\.", Page(tmp_path / "report.html").text, re.S)


def test_what_shadow_mode_captured_is_sent_again_and_left_alone(doctor, fake, tmp_path):
    flags = ["--upstream", fake.url, "--shadow", "--capture", tmp_path / "captures", "--capture-only-faults"]
    with child("serve", *flags) as proxy:
        for choice in ("auto", "required"):
            assert CLIENT.post(proxy.url + CHAT, json=ask("Hi", choice=choice)).is_success
        assert "This is shadow mode" in proxy.output()
    result = doctor(tmp_path / "captures", *flags)
    [capture] = (tmp_path / "captures").iterdir()
    assert rows(result)[capture.name] == ["fixed", "0/3 sound, missing_call", "3/3 sound"]


@pytest.mark.parametrize(("flags", "sent"), [((), (1, 1)), (("--model", "big"), (0, 3))])
def test_a_config_file_routes_each_request_unless_a_model_is_picked(doctor, fake, folder, tmp_path, flags, sent):
    with FakeVllm(folder, parser=True, model="l-1", key="k").in_thread() as large:
        tables = f'[models.small]\nupstream = "{fake.url}"\n[models.own]\n'
        tables += f'[models.large]\nupstream = "{large.url}"\nupstream-key = "k"\naliases = ["big"]'
        (tmp_path / "models.toml").write_text(tables)
        requests = [ask("Hi", model=name) for name in ("small", "big", "own")]
        result = doctor(requests, "--config", tmp_path / "models.toml", "--repeats", 1, *flags)
    assert tuple(sum(seen.path == CHAT for seen in each.generations) for each in (fake, large)) == sent
    assert ("Skipped 1: the model is not" in result.stdout, result.exit_code) == (not flags, 0)


def test_every_model_of_a_config_file_is_checked(doctor, fake, tmp_path):
    fake.script(able_model)
    (tmp_path / "models.toml").write_text(f'upstream = "{fake.url}"\n[models.a]\n[models.b]\nmode = "chat"')
    output = doctor(None, "--config", tmp_path / "models.toml").stdout
    assert re.findall(r"(?m)^\[(\w)] fake-model on vLLM: (\w+) mode", output) == [("a", "raw"), ("b", "chat")]
    assert "It has a, b." in doctor(None, "--config", tmp_path / "models.toml", "--model", "c").stderr


@pytest.mark.parametrize(
    ("requests", "flags", "said"),
    [
        ([ask("Hi"), "Hi"], [], "line 2: expected a request's body"),
        ("absent.jsonl", [], "absent.jsonl"),
        ([ask("Hi")], ["--report", "absent/report.html"], "--report: cannot write"),
        (None, ["--repeats", 2], "--repeats needs --requests"),
    ],
)
def test_a_mistake_is_one_line_and_nothing_is_sent(doctor, fake, requests, flags, said):
    result = doctor(requests, "--upstream", fake.url, *flags)
    [line] = result.stderr.splitlines()
    assert said in line and result.exit_code and fake.requests == []


def test_after_ctrl_c_it_reports_what_was_finished(fake, tmp_path):
    fake.script(lambda seen: Script(fault="stall") if "Wait" in seen.prompt else "Hello.")
    (tmp_path / "requests.json").write_text(json.dumps([ask("Hi"), ask("Wait")]))
    command = ["env", "--default-signal=INT", TOKENSIEVE, "doctor", "--upstream", fake.url]
    variables = environment(FORCE_COLOR="1", TERM="xterm")
    with Child([*command, "--requests", tmp_path / "requests.json"], 0, variables) as process:
        process.wait_until(lambda: any("Wait" in seen.prompt for seen in fake.generations)).wait_for_output("6/12")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert "Interrupted after 1 of them" in process.output() and "Sound replies" in process.output()
