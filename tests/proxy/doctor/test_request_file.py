"""A file of requests reads alike however it was saved."""

import json
from pathlib import Path

import click
import pytest

from proxy.doctor.request_file import read_saved_requests
from tests.bodies import WEATHER, request_body
from tests.outside import ROOT
from tests.replies import CHAT, MESSAGES, PATHS, RESPONSES

BODIES = [request_body(path, "Café\u2028?\r\n", tools=[WEATHER], seed=2**70) for path in PATHS]
LINES = [json.dumps(body, ensure_ascii=False) for body in BODIES]
OLD_CAPTURE = ROOT / "tests/proxy/cli/captures/v1-hermes.json"


def lines_of(records):
    return "\n".join(map(json.dumps, records)).encode()


def wrapped(route_key, body_key, route=str, body=dict, **more):
    return lines_of(
        {route_key: route(path), body_key: body(each), **more} for path, each in zip(PATHS, BODIES, strict=True)
    )


WAYS = {
    "lines": "\n".join(LINES).encode(),
    "a byte-order mark and CRLF": "\r\n".join([*LINES, ""]).encode("utf-8-sig"),
    "UTF-16": "\r\n".join(LINES).encode("utf-16"),
    "UTF-16 with no mark": "\n".join(LINES).encode("utf-16-le"),
    "blank lines": "\n \n\t".join(["", *LINES, ""]).encode(),
    "joined files": b"".join(line.encode("utf-8-sig") for line in LINES),
    "an array": json.dumps(BODIES).encode(),
    "an indented array": json.dumps(BODIES, indent=2).encode(),
    "indented bodies": "\n".join(json.dumps(body, indent=2) for body in BODIES).encode(),
    "batch lines": wrapped("url", "body", custom_id="1", method="POST"),
    "a log": wrapped("path", "request", route=lambda path: f"http://host{path}?beta=true", body=json.dumps),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "requests").write_bytes(data)
        return read_saved_requests(tmp_path / "requests")

    return read


@pytest.mark.parametrize("way", WAYS)
def test_every_way_gives_the_same_requests(read, way):
    assert [(case.route, case.body) for case in read(WAYS[way]).found] == list(zip(PATHS, BODIES, strict=True))


def test_a_request_is_named_by_its_line(read):
    assert [case.place for case in read(WAYS["blank lines"]).found] == ["line 3", "line 5", "line 7"]


@pytest.mark.parametrize(
    ("record", "route"),
    [
        (request_body(MESSAGES), CHAT),
        (request_body(MESSAGES, system="Be brief."), MESSAGES),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, MESSAGES),
        ({"custom_id": "1", "params": request_body(MESSAGES)}, MESSAGES),
        ({"input": "Hi"}, RESPONSES),
        ({"messages": "wrong", "tools": 7}, CHAT),
    ],
)
def test_the_dialect_is_told_from_the_body(read, record, route):
    assert [case.route for case in read(lines_of([record])).found] == [route]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (
            f"{LINES[0]}\r\n\r\n{LINES[1][:-1]}\r\n{LINES[2]}".encode("utf-16"),
            "line 3: the JSON that starts here is cut",
        ),
        (f"{LINES[0]}\n{LINES[1][:30]}\n".encode(), "line 2: this is not JSON"),
        (b'{\n "input": "Hi",\n "seed": seven\n}', "line 3: this is not JSON .*column 10, which reads 'seven'"),
        (b'```json\n{"input": "Hi"}\n```', "line 1: this is not JSON .*which reads '```json'"),
        (b'[\n{"input": "Hi"},\n{"prompt": "Hi"}\n]', "line 3: expected a request's body"),
        (b'{"input": "Hi"}\n7', "line 2: expected a request's body"),
        ('{"input": "Hi"}\n{"input": "Café"}'.encode("latin-1"), "line 2: this is not UTF-8"),
        (b'{"input":' + b"[" * 100_000, "line 1: this JSON is nested too deeply"),
        (b"\n", "holds no request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(read, data, said):
    with pytest.raises(click.ClickException, match=said):
        read(data)


def test_a_folder_gives_its_captures_in_order_and_says_what_it_skips(tmp_path):
    old = json.loads(OLD_CAPTURE.read_bytes())
    records = {
        "1/1-a.capture.json": old | {"request": BODIES[0]},
        "0/2-b.capture.json": old | {"route": MESSAGES, "request": {"max_tokens": "refused"}},
        "0/3-c.capture.json": old,
        "0/.4-d.capture.partial": "half",
        "..data/1-a.capture.json": old | {"request": BODIES[0]},
        "0/5-e.capture.json": old | {"route": RESPONSES, "request": {"previous_response_id": "resp_1"}},
        "0/batch.jsonl": {"url": "/v1/embeddings", "body": {"input": "Hi"}},
    }
    for name, record in records.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(record))
    cases = read_saved_requests(tmp_path)
    assert [(case.place, case.route) for case in cases.found] == list(zip(records, [CHAT, MESSAGES], strict=False))
    assert list(cases.skipped.values()) == [1, 1, 1]


def test_a_capture_that_is_deleted_meanwhile_is_passed_over(tmp_path, monkeypatch):
    for name, line in zip(("1.json", "2.NDJSON"), LINES, strict=False):
        (tmp_path / name).write_text(line)
    read_bytes = Path.read_bytes

    def after_a_deletion(file):
        (tmp_path / "1.json").unlink(missing_ok=True)
        return read_bytes(file)

    monkeypatch.setattr(Path, "read_bytes", after_a_deletion)
    assert [case.place for case in read_saved_requests(tmp_path).found] == ["2.NDJSON"]
