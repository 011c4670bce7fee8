"""`encrypted_content` carries reasoning through a client that keeps no readable copy of it.

It is an encoding and hides nothing, so any replica can read it without a key. Clients keep it in saved sessions, so
every version that we have written must stay readable.
"""

import base64

_OUR_PREFIX = "tokensieve."
_VERSION_1_PREFIX = _OUR_PREFIX + "v1."  # then the UTF-8 text, in URL-safe Base64


def encode(reasoning: str) -> str:
    return _VERSION_1_PREFIX + base64.urlsafe_b64encode(reasoning.encode(errors="replace")).decode()


def decode(encoded: str) -> str | None:
    """None if another provider wrote it. Raises `ValueError` if it is ours, but corrupt or from a later release."""
    if not encoded.startswith(_OUR_PREFIX):
        return None
    if not encoded.startswith(_VERSION_1_PREFIX):
        raise ValueError("unknown version")
    return base64.b64decode(encoded.removeprefix(_VERSION_1_PREFIX), altchars="-_", validate=True).decode()
