"""A compressed request body is decompressed, with no more work than the limit on its size allows."""

import gzip
import json
import time
import zlib

import pytest

from proxy.server.content_encoding import zstd
from tests.proxy.server.bodies import CHAT, MESSAGES, RESPONSES, body

HELLO = json.dumps(body(text="Hej, Malmö")).encode()
COMPRESSORS = {"zstd": zstd.compress, "gzip": gzip.compress, "deflate": zlib.compress}


async def post(client, encoding, data, path=CHAT):
    return await client.post(
        path, content=data, headers={"Content-Encoding": encoding, "Content-Type": "application/json"}
    )


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        *(pytest.param(name, compress(HELLO), id=name) for name, compress in COMPRESSORS.items()),
        pytest.param("ZSTD", zstd.compress(HELLO[:9]) + zstd.compress(HELLO[9:]), id="two frames"),
        pytest.param("deflate", zlib.compress(HELLO, wbits=-15), id="deflate without a header"),
        pytest.param("identity", HELLO, id="identity"),
        pytest.param("UTF-8", HELLO, id="a charset"),
    ],
)
async def test_an_encoded_body_is_read(proxy, fake, encoding, data):
    assert (await post(await proxy(), encoding, data)).status_code == 200
    assert "Hej, Malmö" in fake.generations[0].prompt


@pytest.mark.parametrize("encoding", COMPRESSORS)
async def test_the_limit_is_on_the_decoded_size(proxy, encoding):
    client, compress = await proxy(max_body_bytes=1000), COMPRESSORS[encoding]
    full, over = [await post(client, encoding, compress(HELLO.ljust(size))) for size in (1000, 1001)]
    assert (full.status_code, over.status_code) == (200, 413)


async def test_a_route_that_is_passed_on_gets_the_plain_body(proxy, fake):
    data = zstd.compress(json.dumps({"model": "fake-model", "prompt": "Once", "stream": True}).encode())
    assert (await post(await proxy(), "zstd", data, "/v1/completions")).status_code == 200
    assert fake.generations[0].prompt == "Once"


@pytest.mark.parametrize("encoding", COMPRESSORS)
async def test_a_damaged_body_is_a_json_error(proxy, encoding):
    client, whole = await proxy(), COMPRESSORS[encoding](HELLO)
    for data in (HELLO, whole[:-3], whole + b"more", COMPRESSORS[encoding](b"") * 65):
        refusal = await post(client, encoding, data)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "invalid_content_encoding")


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@pytest.mark.parametrize("encoding", ["br", "lz4", "gzip, zstd"])
async def test_another_encoding_is_refused_by_name(proxy, path, encoding):
    refusal = await post(await proxy(), encoding, b"\x1b\x00", path)
    assert refusal.status_code == 415 and repr(encoding) in refusal.json()["error"]["message"]


async def test_a_body_that_unpacks_to_gigabytes_costs_no_more_than_the_limit(proxy):
    client, data = await proxy(), zstd.compress(bytes(2**26)) * 1000
    await client.post(CHAT, json=body())
    before = time.process_time()
    assert (await post(client, "zstd", data)).json()["error"]["code"] == "request_too_large"
    assert (await client.post(CHAT, json=body())).status_code == 200
    assert time.process_time() - before < 1
