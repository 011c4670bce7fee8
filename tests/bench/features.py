"""The CPU that each optional feature and each command takes, for a small input, a usual one and ten times that."""

import json
import resource
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from proxy.server.content_encoding import zstd
from tests.bench.scale import model_folder
from tests.bench.scale_workloads import NO_LIMIT, Work, argument, history, passage, reasoning, reply, tool
from tests.bench.table import print_table
from tests.bodies import request_body
from tests.fakes import FakeLlamaCpp, FakeVllm
from tests.replies import CHAT, MESSAGES, RESPONSES
from tests.scripted import call
from tests.serving import CLIENT, TOKENSIEVE, child, environment

DIALECTS = {"Chat": CHAT, "Responses": RESPONSES, "Messages": MESSAGES}
HEADER = ["feature", "usual size", "size 1", "usual", "ten times"]


@contextmanager
def serving(folder, *flags, server=FakeVllm, **variables):
    with (
        server(folder, context_length=10**7).in_thread() as engine,
        child("serve", "--upstream", engine.url, *flags, **variables) as proxy,
    ):
        yield engine, proxy


def cpu_when_idle(proxy):
    """Captures and shadow mode's checks go on after the reply."""
    while True:
        before = proxy.cpu_seconds()
        time.sleep(0.2)
        if proxy.cpu_seconds() - before < 0.001:
            return before


def send(engine, proxy, work, compress=False):
    engine.script(*filter(None, [work.script, work.retry]))
    body, headers = json.dumps(work.body).encode(), {"Content-Type": "application/json"}
    if compress:
        body, headers = zstd.compress(body), headers | {"Content-Encoding": "zstd"}
    answer = CLIENT.post(proxy.url + work.path, content=body, headers=headers, timeout=600)
    assert answer.is_success and work.expected in answer.text, answer.text[-1000:]
    engine.requests.clear()
    engine.generations.clear()
    return answer


def request_row(name, usual, make, engine, proxy, **options):
    send(engine, proxy, make(2), **options)
    times = []
    for work in map(make, (1, usual, 10 * usual)):
        before = cpu_when_idle(proxy)
        send(engine, proxy, work, **options)
        times.append((cpu_when_idle(proxy) - before) * 1000)
    return [name, usual, *times]


def without_tools(make):
    """With tools, the scripted server's own chat route would not stream token by token."""

    def changed(size):
        work = make(size)
        return replace(work, body={key: value for key, value in work.body.items() if not key.startswith("tool")})

    return changed


def counting(path, route):
    return lambda size: replace(history(path)(size), path=path + route, expected="input_tokens")


def stored_chain(engine, proxy):
    def make(size):
        body = request_body(RESPONSES, "Go on.")
        for _ in range(size):
            stored = send(engine, proxy, Work(RESPONSES, body | {"input": passage(1000)})).json()
            body = body | {"previous_response_id": stored["id"]}
        return Work(RESPONSES, body)

    return make


def manual(size):
    """Markdown that quotes the format's markers in spans, fences and tables."""
    quoted = call("get_weather", city="Oslo")
    section = f"Open a call with `<tool_call>`:\n\n```\n{quoted}\n```\n\n| <think> | opens reasoning |\n|---|---|\n\n"
    return "".join(section + "Then wait for the result. " * 32 + "\n\n" for _ in range(size)) + "Done."


def repaired_call(size):
    """A bad call in a tag format, to a tool of `size` parameters, is written again under a grammar."""
    properties = {f"{name}{n}": each for n in range(size) for name, each in tool()["parameters"]["properties"].items()}
    properties = dict(list(properties.items())[: size - 1]) | {"days": {"type": "integer", "maximum": 7}}
    plan = {"name": "plan", "parameters": {"type": "object", "properties": properties}}
    arguments = "<parameter=days>\n{}\n</parameter>\n</function>\n</tool_call>"
    first = "<tool_call>\n<function=plan>\n" + arguments.format(30)
    return Work(CHAT, request_body(CHAT, tools=[plan]), first, "days", retry=arguments.format(3))


def request_rows(folder):
    options = {
        "No option": ([], {}),
        "--shadow": (["--shadow"], {}),
        "--capture": (["--capture", Path(folder, "captures")], {}),
        "Tracing": ([], {"OTEL_TRACES_EXPORTER": "console"}),
    }
    for option, (flags, variables) in options.items():
        with serving(folder, *flags, **variables) as rig:
            # The scripted server has only the Chat route, and shadow mode needs the server's own.
            for dialect, path in {"Chat": CHAT}.items() if option == "--shadow" else DIALECTS.items():
                turns, stream = without_tools(history(path)), without_tools(reply(path, reasoning, stream=True))
                yield request_row(f"{option}: turns of history, {dialect}", 100, turns, *rig)
                yield request_row(f"{option}: KB streamed, {dialect}", 10, stream, *rig)
    with serving(folder) as rig:
        yield request_row("A zstd body: turns", 100, history(RESPONSES), *rig, compress=True)
        yield request_row("input_tokens: turns", 100, counting(RESPONSES, "/input_tokens"), *rig)
        yield request_row("count_tokens: turns", 100, counting(MESSAGES, "/count_tokens"), *rig)
        yield request_row("previous_response_id: turns", 30, stored_chain(*rig), *rig)
        yield request_row("KB of quoted markers", 10, reply(CHAT, manual, stream=True), *rig)
    with serving(folder, "--strict-tools", "--format", "qwen-xml", server=FakeLlamaCpp) as rig:
        yield request_row("--strict-tools, a repair: parameters", 20, repaired_call, *rig)


def command_milliseconds(*arguments):
    def spent():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    subprocess.run([TOKENSIEVE, *map(str, arguments)], env=environment(), capture_output=True, check=True)
    return (spent() - before) * 1000


def command_rows(folder):
    def file(text):
        path = Path(tempfile.mkdtemp(dir=folder), "input")
        path.write_text(text)
        return path

    def row(name, usual, arguments):
        return [name, usual, *(command_milliseconds(*arguments(size)) for size in (1, usual, 10 * usual))]

    declaration = subprocess.run([TOKENSIEVE, "formats", "hermes"], capture_output=True, text=True, check=True).stdout
    yield row("parse: KB", 100, lambda size: ["parse", "--format", "hermes", file(argument(size))])
    yield row("parse --format FILE: KB", 100, lambda size: ["parse", "--format", file(declaration), file(manual(size))])
    yield row(
        "parse --tools: tools",
        100,
        lambda size: [
            "parse",
            "--format",
            "hermes",
            "--tools",
            file(json.dumps([tool() for _ in range(size)])),
            file("Hi"),
        ],
    )
    captures = Path(folder, "for-replay")
    with serving(folder, "--capture", captures) as (engine, proxy):

        def replay(size):
            send(engine, proxy, reply(CHAT, reasoning)(size))
            cpu_when_idle(proxy)
            return ["replay", max(captures.glob("**/*.json"), key=lambda path: path.stat().st_mtime)]

        def doctor(size):
            bodies = (request_body(CHAT, passage(4000), limit=NO_LIMIT) for _ in range(size))
            engine.script("Done.")
            requests = file("\n".join(map(json.dumps, bodies)))
            return ["doctor", "--upstream", engine.url, "--requests", requests, "--report", Path(folder, "report.html")]

        yield row("replay: KB", 10, replay)
        yield row("doctor --requests: requests", 10, doctor)


def main():
    with tempfile.TemporaryDirectory() as folder:
        model_folder(folder)
        print_table("The proxy's CPU for one request, ms", HEADER, list(request_rows(folder)))
        print_table("A command's CPU, ms", HEADER, list(command_rows(folder)))


if __name__ == "__main__":
    main()
