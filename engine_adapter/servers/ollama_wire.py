"""Between OpenAI's shapes and Ollama's own. What Ollama has no place for is refused by name."""

from collections.abc import Sequence

from engine_adapter.contract import CallPiece, Conversation, End, ReplyInfo, Step, thinking_variables
from engine_adapter.errors import EngineError
from engine_adapter.fields import present
from engine_adapter.json_text import Json, as_utf8, loads, loads_exactly
from engine_adapter.wire import faults
from engine_adapter.wire.readers import Reader, call_pieces, text_of

_THINKING_SWITCHES = tuple(thinking_variables(True))
_LEVELS: dict[str, bool | str] = {"none": False, "minimal": "low", "low": "low", "medium": "medium"}


def native_messages(messages: Sequence[Json]) -> list[Json]:
    names = {call.get("id"): call["function"]["name"] for m in messages for call in m.get("tool_calls") or ()}
    return [_native(message, names) for message in messages]


def _native(message: Json, call_names: dict[str, str]) -> Json:
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    call_id = message.get("tool_call_id")
    return present(
        role="system" if message["role"] == "developer" else message["role"],
        content="\n".join(part["text"] for part in parts if part.get("type") == "text"),
        images=[_media(part) for part in parts if part.get("type") != "text"] or None,
        thinking=message.get("reasoning_content") or message.get("reasoning"),
        tool_calls=[_call(call) for call in message.get("tool_calls") or ()] or None,
        tool_call_id=call_id,
        tool_name=call_names.get(call_id) if call_id else None,
    )


def _media(part: Json) -> str:
    """Audio goes among the images, and Ollama tells them apart by their bytes."""
    if isinstance(audio := part.get("input_audio"), dict) and isinstance(data := audio.get("data"), str):
        return data
    if part.get("type") != "image_url":
        raise EngineError(400, f"Ollama cannot take this part of type {part.get('type')!r}.", param="messages")
    image = part.get("image_url")
    header, found, data = str(image.get("url") if isinstance(image, dict) else image).partition(";base64,")
    if not (found and header.startswith("data:")):
        raise EngineError(400, "Ollama takes an image only as a base64 `data:` URL.", param="messages")
    return data


def _call(call: Json) -> Json:
    """Ollama takes only an object, and a broken call in the history must not block the conversation."""
    arguments = written = call["function"].get("arguments") or {}
    if isinstance(written, str):
        try:
            arguments = loads_exactly(as_utf8(written))
        except ValueError:
            arguments = None
    arguments = arguments if isinstance(arguments, dict) else {"arguments": written}
    return present(id=call.get("id"), function={"name": call["function"]["name"], "arguments": arguments})


def think_field(conversation: Conversation) -> bool | str | None:
    """Its templates take no variables but this one."""
    variables = conversation.template_kwargs
    for name in variables.keys() - {*_THINKING_SWITCHES, "reasoning_effort"}:
        raise faults.unsupported(f"chat_template_kwargs.{name}", "Ollama")
    switch = next((bool(variables[name]) for name in _THINKING_SWITCHES if name in variables), None)
    effort = conversation.reasoning_effort or variables.get("reasoning_effort")
    return _LEVELS.get(str(effort), "high") if effort and switch is not False else switch


class OllamaReader(Reader):
    """For both `/api/chat` and `/api/generate`."""

    __slots__ = ("_calls",)

    def __init__(self, top: int | None, reply_info: ReplyInfo) -> None:
        super().__init__(top, reply_info)
        self._calls = 0

    def read(self, payload: bytes) -> Step | None:
        event = loads(payload)
        if "error" in event:
            raise faults.error_from_json(event)
        message = event.get("message") or event
        step = Step(text_of(message.get("content") or event.get("response")))
        step.reasoning = text_of(message.get("thinking"))
        step.parsed = "message" in event or bool(step.reasoning)
        if message.get("tool_calls"):
            step.calls = [
                *map(
                    self._numbered,
                    call_pieces(loads_exactly(payload.decode(errors="replace"))["message"]["tool_calls"]),
                )
            ]
        if logprobs := event.get("logprobs"):
            step.logprobs = self.logprobs(logprobs)
        if event.get("done"):
            self.finish(event.get("done_reason"))
            self.usage, self.done = (event.get("prompt_eval_count"), event.get("eval_count"), None), True
        return step if step.text or step.reasoning or step.calls or step.logprobs else None

    def _numbered(self, call: CallPiece) -> CallPiece:
        """Every call comes whole, so each is a new one, whatever its own index says."""
        call.index, call.whole = self._calls, True
        self._calls += 1
        return call

    def end(self) -> End:
        if self.reason is None:
            raise faults.broken("Ollama ended the stream unfinished, as it does when a token repeats about 30 times.")
        return super().end()
