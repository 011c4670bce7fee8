"""`encrypted_content` carries reasoning through a client that keeps no readable copy of it.

It is an encoding and hides nothing, so any replica can read it without a key. Clients keep these in saved sessions:
a version, once written, must stay readable.
"""

import base64

_FAMILY = "tokensieve."
_VERSION_1 = _FAMILY + "v1."  # then the UTF-8 text, in URL-safe Base64


def wrap(reasoning: str) -> str:
    return _VERSION_1 + base64.urlsafe_b64encode(reasoning.encode(errors="replace")).decode()


def unwrap(envelope: str) -> str | None:
    """None for another provider's. `ValueError` for one of ours that is damaged, or from a later release."""
    if not envelope.startswith(_FAMILY):
        return None
    if not envelope.startswith(_VERSION_1):
        raise ValueError("unknown version")
    return base64.b64decode(envelope.removeprefix(_VERSION_1), altchars="-_", validate=True).decode()
