"""The four kinds of output item. Each says which events open it, add to it and close it."""

from abc import ABC, abstractmethod

from engine_adapter import Json
from proxy.dialects.flat_tools import ClientTool, custom_input
from proxy.dialects.responses import encrypted_content
from proxy.dialects.writer import new_id

ItemEvents = list[tuple[str, Json]]
"""The type and the fields of each stream event. The writer adds `item_id`, `output_index` and `sequence_number`."""


class OutputItem(ABC):
    """An entry of a response's `output`. The writer collects its text, and passes that in."""

    id_prefix: str
    delta: tuple[str, Json] | None
    """The type and the fixed fields of the event for each piece of text. None if the text is not streamed."""

    def __init__(self) -> None:
        self.id = new_id(self.id_prefix)

    @abstractmethod
    def as_json(self, text: str, status: str) -> Json:
        """The item itself. Its text must be empty while it is in progress, since some clients append the deltas."""

    def opening_events(self) -> ItemEvents:
        return []

    @abstractmethod
    def closing_events(self, text: str) -> ItemEvents: ...


class _TextItem(OutputItem):
    """An item whose text is in one content part."""

    @abstractmethod
    def part(self, text: str) -> Json: ...

    def opening_events(self) -> ItemEvents:
        return [("response.content_part.added", {"content_index": 0, "part": self.part("")})]

    def closing_events(self, text: str) -> ItemEvents:
        assert self.delta
        kind, fields = self.delta
        return [
            (kind.removesuffix("delta") + "done", fields | {"text": text}),
            ("response.content_part.done", {"content_index": 0, "part": self.part(text)}),
        ]


class MessageItem(_TextItem):
    """The text of the answer."""

    id_prefix = "msg_"
    delta = ("response.output_text.delta", {"content_index": 0, "logprobs": []})

    def __init__(self) -> None:
        super().__init__()
        self.logprobs: list[Json] = []

    def part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}

    def closing_events(self, text: str) -> ItemEvents:
        (kind, done), part_done = super().closing_events(text)
        return [(kind, done | {"logprobs": self.logprobs}), part_done]

    def as_json(self, text: str, status: str) -> Json:
        content = [self.part(text)] if text else []
        return {"id": self.id, "type": "message", "status": status, "role": "assistant", "content": content}


class ReasoningItem(_TextItem):
    """The model's reasoning."""

    id_prefix = "rs_"
    delta = ("response.reasoning_text.delta", {"content_index": 0})

    def part(self, text: str) -> Json:
        return {"type": "reasoning_text", "text": text}

    def as_json(self, text: str, status: str) -> Json:
        item: Json = {"id": self.id, "type": "reasoning", "status": status, "summary": [], "content": []}
        if text:
            # `encrypted_content` goes out unasked, since LangChain and the AI SDK send back nothing else.
            item |= {"content": [self.part(text)], "encrypted_content": encrypted_content.encode(text)}
        return item


class CallItem(OutputItem):
    """A call of either kind. Its text is its arguments, as JSON."""

    def __init__(self, call_id: str, tool: ClientTool) -> None:
        super().__init__()
        self._call: Json = {"id": self.id, "call_id": call_id, "name": tool.name}
        if tool.namespace:
            self._call["namespace"] = tool.namespace


class FunctionCallItem(CallItem):
    """A call to a function."""

    id_prefix = "fc_"
    delta = ("response.function_call_arguments.delta", {})

    def as_json(self, text: str, status: str) -> Json:
        return {"type": "function_call", **self._call, "status": status, "arguments": text}

    def closing_events(self, text: str) -> ItemEvents:
        return [("response.function_call_arguments.done", {"name": self._call["name"], "arguments": text})]


class CustomCallItem(CallItem):
    """A call to a custom tool. Its input is inside the JSON arguments, so it is sent only when they are complete."""

    id_prefix = "ctc_"
    delta = None

    def as_json(self, text: str, status: str) -> Json:
        given = custom_input(text) if text else ""
        return {"type": "custom_tool_call", **self._call, "status": status, "input": given}

    def closing_events(self, text: str) -> ItemEvents:
        given = custom_input(text)
        return [
            ("response.custom_tool_call_input.delta", {"delta": given}),
            ("response.custom_tool_call_input.done", {"input": given}),
        ]
