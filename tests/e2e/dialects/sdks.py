"""The official SDKs, each used as its documentation shows, behind one interface. They retry as they do by default."""

import anthropic
import openai

from tests.bodies import request_body
from tests.replies import CHAT, MESSAGES, RESPONSES, read_body


def openai_client(url, api_key="unused", **options):
    """These tests use no TLS, and loading the certificates for it would take longer than most of them."""
    http = openai.DefaultAsyncHttpxClient(verify=False)
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=api_key, http_client=http, **options)


def anthropic_client(url, api_key="unused", **options):
    http = anthropic.DefaultAsyncHttpxClient(verify=False)
    return anthropic.AsyncAnthropic(base_url=url, api_key=api_key, http_client=http, **options)


class Sdk:
    """A conversation through one SDK. `body` is the next request, and grows with each turn."""

    def __init__(self, url, stream, **fields):
        self.client, self.stream = self.connect(url), stream
        self.body = request_body(self.path, **fields)

    def connect(self, url):
        return openai_client(url, _strict_response_validation=True)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.client.close()

    async def turn(self):
        """Ask, and add the model's turn to the history just as the SDK returned it."""
        result = await self.create()
        self.remember(result)
        return read_body(self.path, result.model_dump(mode="json", exclude_unset=True, warnings=False))


class ChatSdk(Sdk):
    """OpenAI's SDK, on Chat Completions."""

    path = CHAT

    async def create(self):
        if not self.stream:
            return await self.client.chat.completions.create(**self.body)
        async with self.client.chat.completions.stream(**self.body, stream_options={"include_usage": True}) as events:
            return await events.get_final_completion()

    def remember(self, completion):
        self.body["messages"].append(completion.choices[0].message)

    def answer(self, results):
        self.body["messages"] += [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results]


class ResponsesSdk(Sdk):
    """OpenAI's SDK, on Responses."""

    path = RESPONSES

    async def create(self):
        if not self.stream:
            return await self.client.responses.create(**self.body, store=False)
        async with self.client.responses.stream(**self.body, store=False) as events:
            return await events.get_final_response()

    def remember(self, response):
        self.body["input"] += response.output

    def answer(self, results):
        self.body["input"] += [{"type": "function_call_output", "call_id": id, "output": text} for id, text in results]


class MessagesSdk(Sdk):
    """Anthropic's SDK."""

    path = MESSAGES

    def connect(self, url):
        return anthropic_client(url, _strict_response_validation=True)

    async def create(self):
        if not self.stream:
            return await self.client.messages.create(**self.body)
        async with self.client.messages.stream(**self.body) as events:
            return await events.get_final_message()

    def remember(self, message):
        self.body["messages"].append({"role": "assistant", "content": message.content})

    def answer(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results]
        self.body["messages"].append({"role": "user", "content": blocks})


def sdk_for(path, url, stream, **fields):
    return {CHAT: ChatSdk, RESPONSES: ResponsesSdk, MESSAGES: MessagesSdk}[path](url, stream, **fields)
