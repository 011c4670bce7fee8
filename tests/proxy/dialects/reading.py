"""Reading a body as the proxy does, with no HTTP."""

from proxy.dialects import chat, messages, responses
from proxy.store import MemoryStore
from tests.replies import CHAT, RESPONSES


def stored_responses(store=None, headers=None, max_bytes=2**20):
    return responses.StoredResponses(store or MemoryStore(2**20, 60), headers or {}, max_bytes)


async def translate(path, body, stored=None):
    if path == RESPONSES:
        return await responses.read(body, 0, stored or stored_responses())
    return chat.read(body) if path == CHAT else messages.read(body)
