"""Turning a request's messages into ones that this template renders as the model saw them in training.

Models imitate their history, so nothing that can be shown is dropped. No old turn may make a request fail. Messages
that the template takes as they are stay unchanged. docs/prompts.md lists every rewrite.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from string import digits

from engine_adapter import Json, loads_utf8
from parsers import Format, TemplateTraits, fill_holes, write_calls
from proxy.prompting.pairing import pair_results
from proxy.prompting.past_reasoning import content_and_reasoning, reasoning_into_content
from proxy.prompting.shield import Shield, shield_json
from proxy.request import Message, ToolCall

ChatContent = str | list[Json]

_MAX_ARGUMENTS_DEPTH = 200
"""Arguments that are nested deeper could overflow the stack in a template or a server."""
_FILLER = {"role": "user", "content": "..."}
"""A message that says nothing, for where a template insists on one."""
SYSTEM_ROLES = ("system", "developer")
_AFTER_RESULTS = "Tell me the answer if you now have it."
"""Without this, small models take a result in a user's message as a cue to make the same call again."""


def chat_messages(
    messages: Sequence[Message],
    tools: Sequence[Json],
    format: Format,
    traits: TemplateTraits,
    shield: Shield,
    schema_prompt: str | None = None,
    prefill: bool = False,
) -> list[Json]:
    """The messages in the shape of OpenAI Chat, shielded, and rewritten where `traits` shows a need.

    `tools` and `schema_prompt` are shielded already. The rewrites that add our own markers run after the shield, so
    that those markers do become control tokens.
    """
    if prefill:
        # The model continues the last message's content. Calls would be rendered after that, so they are dropped.
        messages = [*messages[:-1], replace(messages[-1], calls=())]
    chat = list(_in_chat_shape(list(pair_results(messages)), format, traits, shield, prefill))
    if not (traits.user_after_user and traits.empty_answer):
        past = len(chat) - 1 if prefill else len(chat)  # An empty prefill must stay.
        chat = [message for message in chat[:past] if message != {"role": "assistant", "content": ""}] + chat[past:]
    if not traits.without_user and all(message["role"] != "user" for message in chat):
        chat.insert(leading_systems(chat), _FILLER)
    if not traits.shows_text_beside_thought:
        chat = list(map(_text_into_reasoning, chat))
    if not traits.shows_parallel_calls:
        chat = list(_one_call_per_message(chat))
    if format.calls:
        chat = [_calls_as_text(message, format) if _hides_calls(message, traits) else message for message in chat]
    if traits.thought_in_content:
        chat = [reasoning_into_content(message, format) for message in chat]
    if chat and chat[-1]["role"] == "tool" and not traits.system_before_a_result:
        traits = replace(traits, system=False)
    if not traits.shows_results:
        chat = list(_results_as_user_messages(chat))
    if tools and traits.shows_tools and traits.tools_need_a_system and not leading_systems(chat):
        chat.insert(0, {"role": "system", "content": ""})
    prompt = _tools_prompt(format, tools) if tools and format.calls and not traits.shows_tools else ""
    chat = list(_with_system(chat, [prompt, schema_prompt or ""], traits))
    return list(_fill_missing_turns(chat if traits.user_after_user else _merge_runs(chat), traits))


def _in_chat_shape(
    messages: Sequence[Message], format: Format, traits: TemplateTraits, shield: Shield, prefill: bool
) -> Iterator[Json]:
    """Convert and shield each message. Each result gets the id and the name of the call that it follows."""
    unanswered: Iterator[Json] = iter(())
    count = 0
    for position, message in enumerate(messages, 1):
        chat: Json = {"role": message.role}
        gap = traits.between_parts_of_a_result if message.role == "tool" else traits.between_parts
        content = gap.join(message.parts) if message.parts else message.content
        if message.role == "assistant":
            is_open = prefill and position == len(messages)
            chat |= content_and_reasoning(
                content, message.reasoning, traits, shield, is_open=is_open, has_calls=bool(message.calls)
            )
        else:
            chat["content"] = shield_json(content, shield)
        if message.name:
            chat["name"] = shield(message.name)
        if message.calls:
            chat["tool_calls"] = [_call(call, count + at, format, shield) for at, call in enumerate(message.calls)]
            unanswered = iter(chat["tool_calls"])
            count += len(message.calls)
        if message.role != "tool":
            yield chat
        elif call := next(unanswered, None):
            yield chat | {"tool_call_id": call["id"], "name": chat.get("name", call["function"]["name"])}
        elif traits.stray_results:
            yield chat | {"tool_call_id": shield(message.call_id or "")}
        else:
            yield {"role": "user", "content": _result_as_text(chat)}


def _call(call: ToolCall, index: int, format: Format, shield: Shield) -> Json:
    """A past call in the shape of OpenAI Chat. `index` counts the calls in the whole history."""
    name = shield(call.name)
    id = shield(call.id) or f"call{index:05d}"
    if format.call_id and not _has_native_id(call, format.call_id):
        id = fill_holes(format.call_id, name=name, index=str(index), id=f"call{index:05d}")
    arguments = json.dumps(shield_json(_arguments(call.arguments), shield), ensure_ascii=False)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _has_native_id(call: ToolCall, pattern: str) -> bool:
    """Whether the call's id fits the format's pattern for ids, and so is one that the model could have written."""
    number = call.id[len(call.id.rstrip(digits)) :]
    # Mistral's ids are nine letters or digits.
    word = call.id if len(call.id) == 9 and call.id.isascii() and call.id.isalnum() else "call00000"
    return call.id == fill_holes(pattern, name=call.name, index=number or "0", id=word)


def _arguments(text: str) -> Json:
    """A past call's arguments as an object. Anything else is wrapped in one, so that it cannot fail the request."""
    try:
        value = loads_utf8(text.strip() or "{}")
        if isinstance(value, dict) and not _deeper_than(value, _MAX_ARGUMENTS_DEPTH):
            return value
    except (ValueError, RecursionError):
        pass
    return {"unreadable_arguments": text}


def _deeper_than(value: object, depth: int) -> bool:
    if depth < 0:
        return True
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return any(_deeper_than(member, depth - 1) for member in members)


def _text_into_reasoning(message: Json) -> Json:
    """For a template that takes either reasoning or text beside a call, but not both."""
    if not (message.get("tool_calls") and message.get("reasoning_content") and message["content"]):
        return message
    return message | {"reasoning_content": _joined([message["reasoning_content"], message["content"]]), "content": ""}


def _one_call_per_message(chat: list[Json]) -> Iterator[Json]:
    """Give each call after a message's first a message of its own, just before its result."""
    waiting: Iterator[Json] = iter(())
    for message in chat:
        if calls := message.get("tool_calls"):
            waiting = iter([{}, *calls[1:]])  # The first result needs no new message before it.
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


def _tools_prompt(format: Format, tools: Sequence[Json]) -> str:
    """What we add to the system message when the template shows no tools."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_calls(format, [("tool_name", {"argument_name": "value"})]).strip()
    return (
        f"You can call these tools. Each has a JSON Schema for its arguments.\n<tools>\n{listing}\n</tools>\n\n"
        f"If one of these tools does what the user asks, call it instead of guessing, in this format:\n{example}\n\n"
        "If none of them is about the question, or once you have a result, answer directly in plain words."
    )


def _results_as_user_messages(chat: list[Json]) -> Iterator[Json]:
    """For a template that shows no results: each run of them becomes one user message."""
    for are_results, messages in groupby(chat, key=lambda message: message["role"] == "tool"):
        if are_results:
            yield {"role": "user", "content": _joined([*map(_result_as_text, messages), _AFTER_RESULTS])}
        else:
            yield from messages


def leading_systems(chat: Sequence[Json]) -> int:
    """How many system or developer messages the chat starts with."""
    return next((at for at, message in enumerate(chat) if message["role"] not in SYSTEM_ROLES), len(chat))


def _with_system(chat: list[Json], additions: list[str], traits: TemplateTraits) -> Iterator[Json]:
    """Append `additions` to the leading system message, and give each system message a role that can be shown.

    A later system message stays where it is, so that the server's cache of the prompt before it stays valid.
    """
    leading = chat[: leading_systems(chat)]
    system = _joined([*(message["content"] for message in leading), *additions])
    can_stay_apart = traits.system and (len(leading) < 2 or traits.two_systems)
    # A developer message is merged with its neighbours, as vLLM does when it renames that role.
    if can_stay_apart and not any(additions) and all(message["role"] == "system" for message in leading):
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


def _merge_runs(chat: Iterable[Json]) -> Iterator[Json]:
    """Merge neighbouring messages of one role, for a template that insists that user and assistant take turns."""
    for speaker, run in groupby(chat, _speaker):
        messages = list(run)
        yield from [_merged(messages)] if speaker else messages


def _speaker(message: Json) -> str | None:
    """The role, if this message counts as a turn to a template that checks that roles alternate."""
    return message["role"] if message["role"] in ("user", "assistant") and "tool_calls" not in message else None


def _merged(messages: list[Json]) -> Json:
    merged = messages[-1] | {"content": _joined([message["content"] for message in messages])}
    reasoning = _joined([message.get("reasoning_content", "") for message in messages])
    return merged | {"reasoning_content": reasoning} if reasoning else merged


def _fill_missing_turns(chat: Iterable[Json], traits: TemplateTraits) -> Iterator[Json]:
    """Insert a filler message wherever the template insists on a turn that is missing.

    Some templates count turns. They skip calls and results, and all other messages must alternate.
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


def _result_as_text(result: Json) -> ChatContent:
    """A result for a user message. It is introduced in plain words, since a model copies any tags that it is shown."""
    content: ChatContent = result["content"]
    if not isinstance(content, str):
        return content
    name = result.get("name")
    return f"The tool {name} returned:\n{content}" if name else f"A tool returned:\n{content}"


def _joined(contents: Sequence[ChatContent], gap: str = "\n\n") -> ChatContent:
    """Join contents into one. It is text if they all are, and otherwise a list of parts."""
    contents = [content for content in contents if content]
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return gap.join(texts)
    as_parts = ([{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents)
    return [part for parts in as_parts for part in parts]
