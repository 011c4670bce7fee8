"""Checks request bodies against a server's own request models. It runs in the environment that setup.sh makes.

Reads [{"path", "body"}] from stdin, and prints, last, a JSON list of what the server would reject or ignore.
"""

import json
import sys


def vllm_models():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.serve.tokenize.protocol import DetokenizeRequest, TokenizeRequest

    return CompletionRequest, ChatCompletionRequest, TokenizeRequest, DetokenizeRequest


def sglang_models():
    from sglang.srt.entrypoints.openai import protocol

    return (
        protocol.CompletionRequest,
        protocol.ChatCompletionRequest,
        protocol.TokenizeRequest,
        protocol.DetokenizeRequest,
    )


def complaints(server, requests):
    from pydantic import TypeAdapter

    paths = ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize")
    models = dict(zip(paths, {"vllm": vllm_models, "sglang": sglang_models}[server](), strict=True))
    for request in requests:
        path, body = request["path"], request["body"]
        try:
            parsed = TypeAdapter(models[path]).validate_python(body)
        except Exception as error:  # Their validators raise errors of their own.
            yield f"{path} rejects {body}: {error}"
            continue
        if hasattr(parsed, "to_chat_completion_request") and server == "sglang" and parsed.messages:
            parsed = parsed.to_chat_completion_request()  # It renders whatever the chat route would.
        for field in sorted(body.keys() - type(parsed).model_fields.keys()):
            yield f"{path} ignores {field}"


if __name__ == "__main__":
    print(json.dumps(list(complaints(sys.argv[1], json.load(sys.stdin)))))
