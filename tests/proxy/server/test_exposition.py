"""Whatever the upstream's page of metrics holds, ours stays valid."""

import time
from random import Random

import pytest

from proxy.server.exposition import join_pages
from tests.serving import samples

OURS = b"# HELP tokensieve_requests_total Requests.\n# TYPE tokensieve_requests_total counter\n"
VALID = rb"""# HELP vllm:wait Seconds, \\ and\nmore.
# TYPE vllm:wait histogram
vllm:wait_bucket{le="+Inf",model="a \"b\" } # c\\"} 2.0
vllm:wait_sum{model="a",} 1.5e-07 1700000000000
vllm:wait_count{} 2
# HELP bare
bare NaN
tokensieve_engine_steps_total -Inf
"""


def test_a_valid_page_is_unchanged():
    assert join_pages(VALID, OURS) == VALID + OURS


@pytest.mark.parametrize(
    ("theirs", "kept"),
    [
        (b'{"error": "Unexpected endpoint or method. (GET /metrics)"}', b""),
        (b"<html>\n<body>Sign in</body>\n</html>", b""),
        (b"Metrics are off\nOK", b""),
        (b"\x1f\x8b\x08\x00\xff", b""),
        (b"a 1\r\nb 2", b"a 1\nb 2\n"),
        (b'a{b="c} 1\na{b="\\q"} 1\na{b="1",b="2"} 1\na{b="1" c="2"} 1\na.b 1\na one\na 1', b"a 1\n"),
        (b"# TYPE a gauge\n# TYPE a counter\na 1\nb 2\n# TYPE b gauge", b"# TYPE a gauge\na 1\nb 2\n"),
        (b"# TYPE a info\n# UNIT a seconds\na_info 1 1700000000\n# EOF\n", b"a_info 1\n"),
        (b'a_total 1 1700000000.5 # {trace="x"} 1\nb 2 # {trace="y"} 2\n', b"a_total 1\nb 2\n"),
        (OURS + b'tokensieve_requests_total{a="b"} 1\ntokensieve_requests_created 1\na 1', b"a 1\n"),
    ],
)
def test_only_valid_lines_are_kept(theirs, kept):
    assert join_pages(theirs, OURS) == kept + OURS


def test_a_damaged_page_is_readable():
    random = Random(0)
    for _ in range(3000):
        start, damage = (
            random.randrange(len(VALID)),
            random.choices(b' \t\r\n\x00\xff\\"{},=#.e1', k=random.randrange(4)),
        )
        page = VALID[:start] + bytes(damage) + VALID[start + random.randrange(9) :] + b"\nlast 1"
        assert samples(join_pages(page, OURS).decode())["last"] == 1


@pytest.mark.parametrize("line", [b"a" + b" " * 60_000, b"a{" + b'b="c",' * 10_000, b"a " + b"1" * 60_000 + b"x"])
def test_no_line_takes_long(line):
    start = time.process_time()
    assert join_pages(line, OURS) == OURS
    assert time.process_time() - start < 0.5
