"""Keeps each API key's cached prompts apart. Otherwise `cached_tokens` would tell one caller what another had sent."""

from hashlib import sha256

from engine_adapter.contract import Headers
from engine_adapter.json_text import Json, dumps_for_server

SALT_HEADER = "x-cache-salt"
"""Requests share cached prompts only if they agree on this header, and on `cache_salt`."""


def salted(body: Json, headers: Headers) -> Json:
    """The body with `SALT_HEADER` merged into `cache_salt`, for a server that reads only that field.

    The two are hashed together, because servers limit the field's length and characters.
    """
    if SALT_HEADER not in headers:
        return body
    return body | {"cache_salt": sha256(dumps_for_server([headers[SALT_HEADER], body.get("cache_salt")])).hexdigest()}
