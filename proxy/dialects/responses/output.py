"""The four kinds of output item. Each says which events open it, add to it and close it."""

from abc import ABC, abstractmethod

from engine_adapter import Json
from proxy.dialects.flat_tools import Origin, custom_input
from proxy.dialects.responses import envelope
from proxy.dialects.writer import new_id

Events = list[tuple[str, Json]]
"""Each event's type, and its fields besides those that place it."""


class Item(ABC):
    id_prefix: str
    delta: tuple[str, Json] | None
    """The event that carries each piece of text, if pieces are sent as they come."""

    def __init__(self) -> None:
        self.id = new_id(self.id_prefix)

    @abstractmethod
    def wire(self, text: str, status: str) -> Json:
        """With no text while it is in progress: some clients would join the deltas onto it."""

    def opening(self) -> Events:
        return []

    @abstractmethod
    def closing(self, text: str) -> Events: ...


class _TextItem(Item):
    @abstractmethod
    def part(self, text: str) -> Json: ...

    def opening(self) -> Events:
        return [("response.content_part.added", {"content_index": 0, "part": self.part("")})]

    def closing(self, text: str) -> Events:
        assert self.delta
        kind, fields = self.delta
        return [
            (kind.removesuffix("delta") + "done", fields | {"text": text}),
            ("response.content_part.done", {"content_index": 0, "part": self.part(text)}),
        ]


class MessageItem(_TextItem):
    id_prefix = "msg_"
    delta = ("response.output_text.delta", {"content_index": 0, "logprobs": []})

    def __init__(self) -> None:
        super().__init__()
        self.logprobs: list[Json] = []

    def part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}

    def closing(self, text: str) -> Events:
        (kind, done), part_done = super().closing(text)
        return [(kind, done | {"logprobs": self.logprobs}), part_done]

    def wire(self, text: str, status: str) -> Json:
        content = [self.part(text)] if text else []
        return {"id": self.id, "type": "message", "status": status, "role": "assistant", "content": content}


class ReasoningItem(_TextItem):
    id_prefix = "rs_"
    delta = ("response.reasoning_text.delta", {"content_index": 0})

    def part(self, text: str) -> Json:
        return {"type": "reasoning_text", "text": text}

    def wire(self, text: str, status: str) -> Json:
        item: Json = {"id": self.id, "type": "reasoning", "status": status, "summary": [], "content": []}
        # The envelope goes out unasked: LangChain and the AI SDK send back nothing else.
        return item | {"content": [self.part(text)], "encrypted_content": envelope.wrap(text)} if text else item


class CallItem(Item):
    def __init__(self, call_id: str, origin: Origin) -> None:
        super().__init__()
        self._call: Json = {"id": self.id, "call_id": call_id, "name": origin.name}
        if origin.namespace:
            self._call["namespace"] = origin.namespace


class FunctionCallItem(CallItem):
    id_prefix = "fc_"
    delta = ("response.function_call_arguments.delta", {})

    def wire(self, text: str, status: str) -> Json:
        return {"type": "function_call", **self._call, "status": status, "arguments": text}

    def closing(self, text: str) -> Events:
        return [("response.function_call_arguments.done", {"name": self._call["name"], "arguments": text})]


class CustomCallItem(CallItem):
    """Its pieces are JSON, so its input can be sent only once they are all there."""

    id_prefix = "ctc_"
    delta = None

    def wire(self, text: str, status: str) -> Json:
        return {"type": "custom_tool_call", **self._call, "status": status, "input": text and custom_input(text)}

    def closing(self, text: str) -> Events:
        given = custom_input(text)
        return [
            ("response.custom_tool_call_input.delta", {"delta": given}),
            ("response.custom_tool_call_input.done", {"input": given}),
        ]
