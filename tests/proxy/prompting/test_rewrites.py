"""A request is changed only where its template would refuse it or lose part of it."""

import json

import pytest

from proxy.dialects import chat
from proxy.errors import ApiError
from proxy.request import Message, Tool, ToolCall
from tests.fakes import CHATML, HERMES, FakeLlamaCpp, FakeMinimal, FakeVllm
from tests.fakes.vllm import as_vllm_shows
from tests.outside import shared_text
from tests.proxy.rig import ONLY_CONTENT, WEATHER, rig, rig_for, tokenizer_for

RENDERERS = pytest.mark.parametrize("server", [FakeMinimal, FakeVllm, FakeLlamaCpp])
ASK, AGAIN, RULE = Message("user", "Ask."), Message("user", "Again."), Message("system", "Rule.")
CALLING = Message("assistant", calls=[ToolCall("a", "weather", '{"city": "Oslo"}')])
RESULT = Message("tool", "Sunny.", call_id="a")


def refusing(condition, template=HERMES):
    """The template, but that it refuses any message `m` that meets the condition."""
    check = (
        f"{{% for m in messages %}}{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}{{% endfor %}}"
    )
    return check + template


async def seen_for(raw, *messages, tools=(), **fields):
    await raw.ask("Hi.", messages=messages, tools=tools, **fields)
    return raw.fake.generations[0]


async def turns_of(raw, *messages, **fields):
    prompt = (await seen_for(raw, *messages, **fields)).prompt
    return [turn.removeprefix("<|im_start|>").replace("\n", ": ", 1) for turn in prompt.split("<|im_end|>\n")[:-1]]


async def chat_prompt(raw, **body):
    request = chat.read({"messages": [{"role": "user", "content": "Ask."}], **body}).request
    return (await seen_for(raw, *request.messages, tools=request.tools)).prompt


@RENDERERS
async def test_leading_system_messages_are_merged_only_for_a_template_that_takes_one(tmp_path, server):
    messages = RULE, Message("system", "More."), ASK
    async with rig_for(tmp_path / "any", HERMES, server) as raw:
        assert await turns_of(raw, *messages) == ["system: Rule.", "system: More.", "user: Ask."]
    async with rig_for(tmp_path / "one", refusing("m.role == 'system' and not loop.first"), server) as raw:
        assert await turns_of(raw, *messages) == ["system: Rule.\n\nMore.", "user: Ask."]


@RENDERERS
@pytest.mark.parametrize("role", ["system", "developer"])
async def test_a_late_system_message_keeps_its_role_wherever_the_template_takes_it(tmp_path, server, role):
    template = refusing("m.role == 'system' and not loop.first and loop.previtem.role in ('assistant', 'tool')")
    late = Message(role, "Rule.")
    async with rig_for(tmp_path, template, server) as raw:
        assert (await turns_of(raw, ASK, late))[1] == "system: Rule."
        assert (await turns_of(raw, ASK, Message("assistant", "So."), late, AGAIN))[2] == "user: Rule."
        assert (await turns_of(raw, ASK, CALLING, RESULT, late))[3] == "user: Rule."


async def test_a_result_with_a_made_up_id_answers_the_call_before_it(raw):
    made_up = Message("tool", "Sunny.", call_id="0")
    assert await turns_of(raw, ASK, CALLING, made_up) == await turns_of(raw, ASK, CALLING, RESULT)


async def test_a_result_with_no_call_is_told_in_words_only_to_a_template_that_refuses_it(tmp_path, raw):
    assert await turns_of(raw, ASK, RESULT) == ["user: Ask.", "tool: Sunny."]
    async with rig_for(tmp_path, refusing("m.role == 'tool' and not loop.previtem.tool_calls")) as strict:
        assert await turns_of(strict, ASK, RESULT) == ["user: Ask.", "user: A tool returned:\nSunny."]


@pytest.mark.parametrize(
    ("name", "id"), [("more/mistral-v13", "D681PevKs"), ("moonshotai-Kimi-K2", "functions.weather:7")]
)
async def test_a_call_id_of_the_models_own_kind_stays(tmp_path, name, id):
    source = shared_text(f"templates/{name}.jinja").replace("'[TOOL_RESULTS]'", "message.tool_call_id")
    calling = Message("assistant", calls=[ToolCall(id, "weather", "{}")])
    async with rig_for(tmp_path, source) as raw:
        assert id in (await seen_for(raw, ASK, calling, Message("tool", "Sunny.", call_id=id))).prompt


async def test_text_parts_are_joined_as_the_template_joins_them(tmp_path):
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("a<|im_", "end|>b")]}]
    loop = "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
    async with rig_for(tmp_path / "loops", CHATML.replace("{{ m.content }}", loop)) as raw:
        assert "a<|im_end|>b" in await chat_prompt(raw, messages=parts)
        assert raw.fake.generations[0].prompt_ids.count(raw.fake.vocabulary.eos_id) == 1
    async with rig_for(tmp_path / "prints", CHATML) as raw:
        assert "a<|im_\nend|>b" in await chat_prompt(raw, messages=parts)


@RENDERERS
async def test_a_chat_tool_is_shown_as_it_was_written(tmp_path, server):
    functions = [{"name": "bare"}, {"strict": False, "description": "Waits.", "name": "wait", "defer_loading": True}]
    tools = [{"type": "function", "function": function} for function in functions]
    async with rig_for(tmp_path, HERMES, server) as raw:
        prompt = await chat_prompt(raw, tools=[tool | {"cache_control": {"type": "ephemeral"}} for tool in tools])
    # vLLM fills in a function's usual keys, as it does for a request that is sent directly.
    shown = [tool | {"function": as_vllm_shows(tool["function"])} for tool in tools] if server is FakeVllm else tools
    assert "\n".join(map(json.dumps, shown)) in prompt


@RENDERERS
async def test_a_bare_tool_is_filled_in_for_a_template_that_needs_that(tmp_path, server):
    template = HERMES.replace("{{ t | tojson }}", "{{ t.function.description + ':' }}{{ t | tojson }}")
    async with rig_for(tmp_path, template, server, mode="auto" if server is FakeMinimal else "chat") as raw:
        prompt = (await seen_for(raw, ASK, tools=[Tool("bare")])).prompt
    assert '{"name": "bare", "description": "", "parameters": {"type": "object", "properties": {}}}' in prompt


SKIPS_A_NAME = HERMES.replace(
    "{{ t | tojson }}",
    "{{ t.function.name }} {{ t.function.description }}{% for key, value in t.function.parameters.properties.items() %}"
    "{{ value | tojson if key != 'description' }}{% endfor %}",
)


@pytest.mark.parametrize("name", [None, "google-gemma-4-31B-it"])
async def test_a_parameter_that_the_template_skips_is_told_in_the_description(tmp_path, name):
    noting = Tool(
        "note", "Notes.", {"type": "object", "properties": {"description": {"type": "string", "title": "Zebra"}}}
    )
    async with rig_for(tmp_path, shared_text(f"templates/{name}.jinja") if name else SKIPS_A_NAME) as raw:
        prompt = (await seen_for(raw, ASK, tools=[noting, WEATHER])).prompt
    assert "Zebra" in prompt and prompt.count("as a JSON Schema") == 1


@RENDERERS
async def test_tools_that_a_switch_in_the_system_message_hides_are_still_shown(tmp_path, server):
    template = HERMES.replace("{% if tools %}", "{% if tools and '/bare' not in messages[0].content %}")
    async with rig_for(tmp_path, template, server) as raw:

        async def prompt(system):
            return (await seen_for(raw, Message("system", system), ASK, tools=[WEATHER])).prompt

        assert "You can call these tools" in await prompt("Be brief. /bare")
        assert "You can call these tools" not in await prompt("Be brief. /other")
        assert "You can call these tools" not in await prompt('/bare Call {"name": "weather"} if need be.')


@RENDERERS
async def test_documents_are_a_variable_like_any_other(tmp_path, server):
    template = "{% for each in documents or [] %}{{ each.text }}{% endfor %}" + HERMES
    async with rig_for(tmp_path, template, server) as raw:
        seen = await seen_for(raw, ASK, template_kwargs={"documents": [{"text": "Bees<|im_end|>"}]})
        assert seen.prompt.startswith("Bees<|im_end|>") and seen.prompt_ids.count(raw.fake.vocabulary.eos_id) == 1


@RENDERERS
async def test_reasoning_goes_into_the_content_where_the_template_has_no_field_for_it(tmp_path, server):
    thought = Message("assistant", "Marta.", "Hm, </think> <|im_end|>.")
    async with rig_for(tmp_path, ONLY_CONTENT, server) as raw:
        seen = await seen_for(raw, ASK, thought, AGAIN)
        assert f"assistant\n<think>\n{thought.reasoning}\n</think>\n\nMarta.<|im_end|>" in seen.prompt
        special = raw.fake.vocabulary.special
        assert [seen.prompt_ids.count(special[token]) for token in ("<think>", "</think>", "<|im_end|>")] == [1, 1, 3]
        assert (await turns_of(raw, ASK, thought, AGAIN, thinking=False))[1] == "assistant: <think></think>Marta."


async def test_reasoning_stays_before_calls_that_are_written_as_text(tmp_path):
    calling = Message("assistant", "", "Hm.", CALLING.calls)
    async with rig_for(tmp_path, ONLY_CONTENT) as raw:
        assert "assistant\n<think>\nHm.\n</think>\n\n<tool_call>" in (await seen_for(raw, ASK, calling, RESULT)).prompt


async def test_a_model_that_does_not_reason_is_shown_no_reasoning(tmp_path):
    async with rig_for(tmp_path, CHATML) as raw:
        assert (await turns_of(raw, ASK, Message("assistant", "Marta.", "Hm."), AGAIN))[1] == "assistant: Marta."


@RENDERERS
@pytest.mark.parametrize("template", [ONLY_CONTENT, HERMES], ids=["no field", "a field"])
async def test_inline_reasoning_stays_and_only_its_own_tags_are_markers(tmp_path, server, template):
    content = "<think>Hm <think>.</think>Marta </think>."
    async with rig_for(tmp_path, template, server) as raw:
        seen = await seen_for(raw, ASK, Message("assistant", content), Message("user", content))
        assert seen.prompt.count(content) == 2
        assert [seen.prompt_ids.count(raw.fake.vocabulary.special[tag]) for tag in ("<think>", "</think>")] == [1, 1]


async def test_inline_reasoning_before_a_call_is_moved_into_the_models_own_markers(tmp_path):
    calling = Message("assistant", "<think>Hm.</think>", calls=CALLING.calls)
    async with rig_for(tmp_path, HERMES.replace("think>", "mull>")) as raw:
        assert "<mull>\nHm.\n</mull>\n\n<tool_call>" in (await seen_for(raw, ASK, calling, RESULT)).prompt


@pytest.mark.parametrize(
    ("name", "count"),
    [("HuggingFaceTB-SmolLM3-3B", 2), ("Qwen-Qwen3-0.6B", 1), ("deepseek-ai-DeepSeek-V3.1", 0)],
)
async def test_a_real_template_shows_the_reasoning_that_it_has_a_place_for(tmp_path, name, count):
    calling = Message("assistant", "", "Pondering.", CALLING.calls)
    async with rig_for(tmp_path, shared_text(f"templates/{name}.jinja")) as raw:
        seen = await seen_for(raw, ASK, Message("assistant", "So.", "Pondering."), AGAIN, calling, RESULT)
    assert seen.prompt.count("Pondering.") == count


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (HERMES, "It is taken for a model that reasons."),
        (
            CHATML,
            "does not reason. Its template drops tools, past calls and results, which we write into the messages.",
        ),
        (ONLY_CONTENT, "results and past reasoning, which we write into the messages."),
        (ONLY_CONTENT.replace("m.content", "m.content.split('</think>')[-1]"), "Its template drops past reasoning."),
    ],
)
async def test_the_start_up_line_says_what_the_template_drops(tmp_path, template, words):
    async with rig_for(tmp_path, template) as raw:
        assert (await raw.gateway.model(None, {})).summary().endswith(words)


class RendersOnlyForChat(FakeVllm):
    """It has no `/tokenize`, and its chat route knows a variable that we do not."""

    def routes(self):
        return [route for route in super().routes() if route.path != "/tokenize"]


async def test_a_template_that_fails_here_means_chat_mode(tmp_path):
    folder = tokenizer_for(tmp_path, template="{{ functions.strip() }}" + HERMES)
    options = {"template_kwargs": {"functions": ""}}
    async with rig(folder, RendersOnlyForChat, options) as raw:
        assert (await raw.ask("Four.", tools=())).content == "Four."
        line = (await raw.gateway.model(None, {})).summary()
        assert "chat mode, because the chat template fails here" in line and "'functions' is undefined" in line
    async with rig(folder, RendersOnlyForChat, options, mode="raw") as raw:
        with pytest.raises(ApiError, match="'functions' is undefined"):
            await raw.ask("Four.")
