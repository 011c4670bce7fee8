"""Keeps each API key's cached prompts apart. Otherwise `cached_tokens` would tell one caller what another had sent."""

from hashlib import sha256

from engine_adapter.contract import Headers
from engine_adapter.json_text import Json, dumps_for_server

SALT_HEADER = "x-cache-salt"
"""Requests share cached prompts only if they agree on this header, and on `cache_salt`."""


def salted(body: Json, headers: Headers) -> Json:
    """For a server that reads only `cache_salt`. It limits its length and characters, so the two are hashed."""
    if SALT_HEADER not in headers:
        return body
    return body | {"cache_salt": sha256(dumps_for_server([headers[SALT_HEADER], body.get("cache_salt")])).hexdigest()}
