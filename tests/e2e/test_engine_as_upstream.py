"""`tokensieve engine` on its own, with `serve --upstream` in front of it."""

from tests.outside import SMALL_MODEL
from tests.serving import CLIENT, child


def test_each_key_has_a_prompt_cache_of_its_own():
    def is_cached(key, route, **fields):
        body = {"model": SMALL_MODEL, "max_tokens": 1, **fields}
        reply = CLIENT.post(f"{proxy.url}/v1/{route}", json=body, headers={"x-api-key": key}, timeout=60)
        return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    with (
        child("engine", "--model", SMALL_MODEL) as engine,
        child("serve", "--upstream", engine.url, "--api-key", "one", "--api-key", "two", ready="/readyz") as proxy,
    ):
        messages = [{"role": "user", "content": "A secret. " * 20}]
        for route, fields in [("chat/completions", {"messages": messages}), ("completions", {"prompt": "Hush. " * 40})]:
            assert [is_cached(key, route, **fields) for key in ("one", "two", "one", "two")] == [
                False,
                False,
                True,
                True,
            ]
