"""OpenAI's two stream shapes, and a server that takes OpenAI's chat fields and no others."""

from itertools import zip_longest

from aiohttp import web

from tests.fakes.parser import parse
from tests.fakes.server import SEEN, FakeServer, Refused

CHAT_FIELDS = {
    *("model", "messages", "tools", "tool_choice", "stream", "stream_options", "max_tokens", "temperature", "top_p"),
    *("seed", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs", "top_logprobs", "response_format"),
    *("reasoning_effort", "user"),
}


class FakeOpenAi(FakeServer):
    """A server with only OpenAI's chat route. With `parser`, it takes Hermes calls and reasoning out of the text."""

    owner = "acme"
    reasoning_key = "reasoning_content"

    def __init__(self, folder, *, parser=False, **options):
        super().__init__(folder, **options)
        self.parser = parser

    def routes(self):
        return [web.get("/v1/models", self.models), web.post("/v1/chat/completions", self.chat)]

    def entries(self):
        return [{"id": self.model, "object": "model", "owned_by": self.owner}]

    async def models(self, _):
        return web.json_response({"object": "list", "data": self.entries()})

    def body(self, request):
        body = request[SEEN].body
        if body.get("model", self.model) not in [entry["id"] for entry in self.entries()]:
            raise Refused(404, f"The model `{body['model']}` does not exist.")
        return body

    def check_fit(self, prompt_ids, limit):
        if len(prompt_ids) + (limit or 1) > self.context_length:
            raise Refused(
                400,
                f"This model's maximum context length is {self.context_length} tokens. "
                f"However, you requested {len(prompt_ids) + (limit or 0)} tokens.",
            )

    async def chat(self, request):
        body = self.body(request)
        if unknown := body.keys() - CHAT_FIELDS:
            raise Refused(422, f"Unexpected fields in the request: {unknown}")
        return await self.generate_chat(request, self.vocabulary.render(body["messages"], body.get("tools")))

    async def generate_chat(self, request, prompt, *, keep_special=False, parses=None):
        body, prompt_ids = request[SEEN].body, self.vocabulary.encode(prompt) if isinstance(prompt, str) else prompt
        self.check_fit(prompt_ids, body.get("max_tokens"))
        parses = self.parser if parses is None else parses

        def events(output):
            texts = list(self.texts(output, keep_special or parses))
            if parses:
                choices = [{"delta": delta} for delta in parse("".join(text for _, text in texts), self.reasoning_key)]
            else:
                choices = [
                    {"delta": {"content": text}, "logprobs": chat_logprobs(body, chunk)} for chunk, text in texts
                ]
            if body.get("return_token_ids") and not output.script.deltas:
                ids = [{"token_ids": [id for id, _ in chunk]} for chunk, _ in texts]
                choices = [{"delta": {}} | a | b for a, b in zip_longest(choices, ids, fillvalue={})]
            choices = [{"delta": {"role": "assistant"}}, *choices, *({"delta": d} for d in output.script.deltas)]
            called = output.finish == "stop" and any("tool_calls" in choice["delta"] for choice in choices)
            last = {"delta": {}, "finish_reason": "tool_calls" if called else output.finish}
            return [*map(_chunk, choices)], [_chunk(last), *self.ending(body, output)]

        return await self.generate(request, prompt_ids, events, limit=body.get("max_tokens"))

    async def generate_completion(self, request, prompt_ids, limit, *, with_ids):
        body = request[SEEN].body

        def events(output):
            choices = []
            for chunk, text in self.texts(output, body.get("skip_special_tokens") is False):
                choices.append({"text": text, **({"token_ids": [id for id, _ in chunk]} if with_ids else {})})
                if body.get("logprobs") is not None:
                    pieces = [piece for _, piece in chunk]
                    choices[-1]["logprobs"] = {
                        "tokens": pieces,
                        "token_logprobs": [-0.5] * len(pieces),
                        "top_logprobs": [{piece: -0.5, "other": -2.0} for piece in pieces],
                    }
            if with_ids and choices:
                choices[0]["prompt_token_ids"] = prompt_ids
            last = choices.pop() if choices and not output.script.fault else {"text": ""}
            return [*map(_chunk, choices)], [
                _chunk(last | {"finish_reason": output.finish}),
                *self.ending(body, output),
            ]

        return await self.generate(request, prompt_ids, events, limit=limit, stop_ids=body.get("stop_token_ids") or ())

    def texts(self, output, keep_special):
        """Each chunk with its text, which never shows the token that stopped the turn."""
        chunks = output.chunks()
        for chunk in chunks:
            shown = chunk[:-1] if chunk is chunks[-1] and output.finish == "stop" and not output.script.fault else chunk
            yield chunk, "".join(text for _, text in shown if keep_special or text not in self.vocabulary.special)

    def ending(self, body, output):
        usage = {"prompt_tokens": output.prompt_tokens, "completion_tokens": len(output.tokens)}
        wanted = (body.get("stream_options") or {}).get("include_usage") or (
            "messages" in body and "stream" not in body
        )
        return [*([{"choices": [], "usage": usage}] if wanted else []), "[DONE]"]


def chat_logprobs(body, chunk):
    other = {"token": "other", "logprob": -2.0}
    entries = [{"token": piece, "logprob": -0.5} for _, piece in chunk]
    return (
        {"content": [entry | {"top_logprobs": [entry, other]} for entry in entries]} if body.get("logprobs") else None
    )


def _chunk(choice):
    return {"id": "cmpl-1", "created": 1, "choices": [{"index": 0, "finish_reason": None, **choice}]}
