"""Turning a request's messages into ones that this template renders as the model saw them in training.

Models imitate their history, so nothing is dropped that can be shown, and no old turn can make a request fail.
Messages that the template takes as they are stay so. docs/prompts.md lists every step that changes one.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from string import digits

from engine_adapter import Json, loads_utf8
from parsers import Format, TemplateTraits, fill_holes, write_calls
from proxy.prompting.pairing import paired
from proxy.prompting.shield import Shield, shield_json
from proxy.prompting.thoughts import content_and_reasoning, thought_into_content
from proxy.prompting.tools_prompt import AFTER_RESULTS, tool_result, tools_prompt
from proxy.request import Message, ToolCall

Content = str | list[Json]

_DEEPEST_ARGUMENTS = 200
_FILLER = {"role": "user", "content": "..."}
SYSTEM_ROLES = ("system", "developer")


def chat_messages(
    messages: Sequence[Message],
    tools: Sequence[Json],
    format: Format,
    traits: TemplateTraits,
    shield: Shield,
    schema_prompt: str | None = None,
    prefill: bool = False,
) -> list[Json]:
    """`tools` and `schema_prompt` are shielded already. Steps that add our own markers come after the shield."""
    if prefill:
        # The model goes on from the content, which comes before any call.
        messages = [*messages[:-1], replace(messages[-1], calls=())]
    chat = list(_in_chat_shape(list(paired(messages)), format, traits, shield, prefill))
    if not (traits.user_after_user and traits.empty_answer):
        past = len(chat) - prefill
        chat = [message for message in chat[:past] if message != {"role": "assistant", "content": ""}] + chat[past:]
    if not traits.without_user and all(message["role"] != "user" for message in chat):
        chat.insert(leading_systems(chat), _FILLER)
    if not traits.shows_text_beside_thought:
        chat = list(map(_text_into_thought, chat))
    if not traits.shows_parallel_calls:
        chat = list(_one_call_a_message(chat))
    if format.calls:
        chat = [_calls_as_text(message, format) if _hides_calls(message, traits) else message for message in chat]
    if traits.thought_in_content:
        chat = [thought_into_content(message, format) for message in chat]
    if chat and chat[-1]["role"] == "tool" and not traits.system_before_a_result:
        traits = replace(traits, system=False)
    if not traits.shows_results:
        chat = list(_results_as_text(chat))
    if tools and traits.shows_tools and traits.tools_need_a_system and not leading_systems(chat):
        chat.insert(0, {"role": "system", "content": ""})
    prompt = tools_prompt(format, tools) if tools and format.calls and not traits.shows_tools else ""
    chat = list(_with_system(chat, [prompt, schema_prompt or ""], traits))
    return list(_gaps_filled(chat if traits.user_after_user else _runs_merged(chat), traits))


def _in_chat_shape(
    messages: Sequence[Message], format: Format, traits: TemplateTraits, shield: Shield, prefill: bool
) -> Iterator[Json]:
    unanswered: Iterator[Json] = iter(())
    count = 0
    for position, message in enumerate(messages, 1):
        chat: Json = {"role": message.role}
        gap = traits.between_parts_of_a_result if message.role == "tool" else traits.between_parts
        content = gap.join(message.parts) if message.parts else message.content
        if message.role == "assistant":
            is_open, calls = prefill and position == len(messages), bool(message.calls)
            chat |= content_and_reasoning(content, message.reasoning, traits, shield, is_open=is_open, calls=calls)
        else:
            chat["content"] = shield_json(content, shield)
        if message.name:
            chat["name"] = shield(message.name)
        if message.calls:
            chat["tool_calls"] = [_call(call, count + at, format, shield) for at, call in enumerate(message.calls)]
            unanswered, count = iter(chat["tool_calls"]), count + len(message.calls)
        if message.role != "tool":
            yield chat
        elif call := next(unanswered, None):
            yield chat | {"tool_call_id": call["id"], "name": chat.get("name", call["function"]["name"])}
        elif traits.stray_results:
            yield chat | {"tool_call_id": shield(message.call_id or "")}
        else:
            yield {"role": "user", "content": _framed(chat)}


def _call(call: ToolCall, index: int, format: Format, shield: Shield) -> Json:
    name = shield(call.name)
    id = shield(call.id) or f"call{index:05d}"
    if format.call_id and not _is_of_kind(call, format.call_id):
        id = fill_holes(format.call_id, name=name, index=str(index), id=f"call{index:05d}")
    arguments = json.dumps(shield_json(_arguments(call.arguments), shield), ensure_ascii=False)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _is_of_kind(call: ToolCall, kind: str) -> bool:
    """Whether the call's id is one that the model could have written."""
    number = call.id[len(call.id.rstrip(digits)) :]
    word = call.id if len(call.id) == 9 and call.id.isascii() and call.id.isalnum() else "call00000"
    return call.id == fill_holes(kind, name=call.name, index=number or "0", id=word)


def _arguments(text: str) -> Json:
    try:
        value = loads_utf8(text.strip() or "{}")
        if isinstance(value, dict) and not _deeper_than(value, _DEEPEST_ARGUMENTS):
            return value
    except (ValueError, RecursionError):
        pass
    return {"unreadable_arguments": text}


def _deeper_than(value: object, depth: int) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < 0 or any(_deeper_than(member, depth - 1) for member in members)


def _text_into_thought(message: Json) -> Json:
    if not (message.get("tool_calls") and message.get("reasoning_content") and message["content"]):
        return message
    return message | {"reasoning_content": _joined([message["reasoning_content"], message["content"]]), "content": ""}


def _one_call_a_message(chat: list[Json]) -> Iterator[Json]:
    """Each further call goes just before its own result."""
    waiting: Iterator[Json] = iter(())
    for message in chat:
        if calls := message.get("tool_calls"):
            waiting = iter([{}, *calls[1:]])
            message = message | {"tool_calls": calls[:1]}
        elif message["role"] == "tool" and (call := next(waiting, None)):
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
        yield message


def _hides_calls(message: Json, traits: TemplateTraits) -> bool:
    shown = traits.shows_calls and (traits.shows_calls_beside_text or not message["content"])
    return "tool_calls" in message and not shown


def _calls_as_text(message: Json, format: Format) -> Json:
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": _joined([message["content"], write_calls(format, calls)], "\n")}


def _results_as_text(chat: list[Json]) -> Iterator[Json]:
    for are_results, messages in groupby(chat, key=lambda message: message["role"] == "tool"):
        if are_results:
            yield {"role": "user", "content": _joined([*map(_framed, messages), AFTER_RESULTS])}
        else:
            yield from messages


def leading_systems(chat: Sequence[Json]) -> int:
    return next((at for at, message in enumerate(chat) if message["role"] not in SYSTEM_ROLES), len(chat))


def _with_system(chat: list[Json], additions: list[str], traits: TemplateTraits) -> Iterator[Json]:
    """A later system message stays where it is, so that the prefix before it stays cached."""
    leading = chat[: leading_systems(chat)]
    system = _joined([*(message["content"] for message in leading), *additions])
    takes_them = traits.system and (len(leading) < 2 or traits.two_systems)
    # vLLM too makes one message of them when it renames a developer's.
    if takes_them and not any(additions) and all(message["role"] == "system" for message in leading):
        yield from leading
    elif system or (leading and traits.system):
        yield {"role": "system" if traits.system else "user", "content": system}
    previous = ""
    for message in chat[len(leading) :]:
        if message["role"] in SYSTEM_ROLES:
            yield message | {"role": "system" if previous in traits.system_after else "user"}
        else:
            previous = message["role"]
            yield message


def _runs_merged(chat: Iterable[Json]) -> Iterator[Json]:
    """For templates that insist on user and assistant taking turns."""
    for speaker, run in groupby(chat, _speaker):
        messages = list(run)
        yield from [_merged(messages)] if speaker else messages


def _speaker(message: Json) -> str | None:
    return message["role"] if message["role"] in ("user", "assistant") and "tool_calls" not in message else None


def _merged(messages: list[Json]) -> Json:
    merged = messages[-1] | {"content": _joined([message["content"] for message in messages])}
    reasoning = _joined([message.get("reasoning_content", "") for message in messages])
    return merged | {"reasoning_content": reasoning} if reasoning else merged


def _gaps_filled(chat: Iterable[Json], traits: TemplateTraits) -> Iterator[Json]:
    """A message that says nothing goes where the template insists on one.

    Some templates count turns. To them calls and results are not there, and all else must alternate.
    """
    counts_turns = not (traits.user_after_user or traits.user_after_result)
    answers_first = traits.user_after_user and traits.answer_first
    previous, last_speaker = "system", None
    for message in chat:
        role, speaker = message["role"], _speaker(message)
        repeats = counts_turns and speaker is not None and speaker == last_speaker
        follows_result = (previous, role) == ("tool", "user") and not (traits.user_after_result or counts_turns)
        opens_the_chat = role in ("assistant", "tool") and (previous, last_speaker) == ("system", None)
        if repeats or follows_result or (opens_the_chat and not answers_first):
            last_speaker = "assistant" if role == "user" else "user"
            yield _FILLER | {"role": last_speaker}
        yield message
        previous, last_speaker = role, speaker or last_speaker


def _framed(result: Json) -> Content:
    content: Content = result["content"]
    return tool_result(result.get("name"), content) if isinstance(content, str) else content


def _joined(contents: Sequence[Content], gap: str = "\n\n") -> Content:
    contents = [content for content in contents if content]
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return gap.join(texts)
    as_parts = ([{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents)
    return [part for parts in as_parts for part in parts]
