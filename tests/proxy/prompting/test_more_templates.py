"""Awkward real templates, served whole. Each model's output is spelled out here, and not taken from its format."""

import json
import re
from dataclasses import dataclass

import pytest
from jinja2 import TemplateError

from proxy.prompting.server_codec import token_shapes
from proxy.request import Message, ToolCall
from tests.fakes import FakeVllm, build_tokenizer
from tests.fakes.server import Refused
from tests.outside import SHARED, shared_text
from tests.proxy.rig import REQUIRED, WEATHER, rig
from tests.scripted import going_on

ARGUMENTS = '{"city": "Oslo"}'
ENVELOPE = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'


@dataclass
class Family:
    eos: str
    call: str
    thought: str = ""
    answer: str = "Four."


def deepseek(call):
    return f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"


FAMILIES = {
    "more/Apriel-1.6-15b-Thinker-fixed": Family(
        "<|end|>",
        f"<tool_calls>[{ENVELOPE}]</tool_calls>\n[END FINAL RESPONSE]",
        "Hm.\n[BEGIN FINAL RESPONSE]\n",
        "Four.\n[END FINAL RESPONSE]",
    ),
    "more/IFM-K2-Horizon": Family(
        "<|ifm|im_end|>",
        "<ifm|tool_calls>\n<ifm|tool_call>weather\n<ifm|arg_key>city</ifm|arg_key>\n"
        "<ifm|arg_value>Oslo</ifm|arg_value>\n</ifm|tool_call>\n</ifm|tool_calls>",
        "Hm.</ifm|think>",
    ),
    "more/Kimi-K3": Family(
        "<|end_of_msg|>",
        "<|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>"
        '<|open|>call tool="weather" index="1"<|sep|>'
        '<|open|>argument key="city" type="string"<|sep|>Oslo<|close|>argument<|sep|><|close|>call<|sep|>'
        "<|close|>tools<|sep|>",
        "Hm.<|close|>think<|sep|>",
        "<|open|>response<|sep|>Four.<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    "more/MiniMax-M3": Family(
        "[e~[",
        '§<tool_call>\n§<invoke name="weather">§<city>Oslo§</city>§</invoke>\n§</tool_call>'.replace(
            "§", "]<]minimax[>["
        ),
        "<mm:think>Hm.</mm:think>",
    ),
    "more/fireworks-ai-llama-3-firefunction-v2": Family("<|eot_id|>", f" functools[{ENVELOPE}]"),
    "more/mistral-v13": Family("</s>", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"),
    "more/mistral-v15_think": Family("</s>", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}", "[THINK]Hm.[/THINK]"),
    "more/ollama-qwen38": Family(
        "<|im_end|>",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
        "Hm.\n</think>\n\n",
    ),
    "more/sglang-deepseekr1": Family(
        "<｜end▁of▁sentence｜>",
        deepseek(f"function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```"),
        "<think>\nHm.\n</think>\n\n",
    ),
    "more/tencent-Hy3": Family(
        "<｜hy_eos:opensource｜>",
        "<tool_calls§>\n<tool_call§>weather<tool_sep§>\n<arg_key§>city</arg_key§>\n<arg_value§>Oslo</arg_value§>\n"
        "</tool_call§>\n</tool_calls§>".replace("§", ":opensource"),
    ),
    "more/thinkingmachines-Inkling": Family(
        "<|content_model_end_sampling|>",
        'weather<|content_invoke_tool_json|>{"name":"weather","args":{"city":"Oslo"}}<|end_message|>',
        "<|content_thinking|>Hm.<|end_message|><|message_model|>",
        "<|content_text|>Four.<|end_message|>",
    ),
    "more/vllm-deepseekv31": Family("<｜end▁of▁sentence｜>", deepseek(f"weather<｜tool▁sep｜>{ARGUMENTS}")),
    "more/vllm-functiongemma": Family(
        "<end_of_turn>",
        "<start_function_call>call:weather{city:<escape>Oslo<escape>}<end_function_call><start_function_response>",
    ),
    "more/vllm-hunyuan_a13b": Family(
        "<|eos|>",
        f"<answer>\n<tool_calls>[{ENVELOPE}]</tool_calls>\n</answer>",
        "<think>\nHm.\n</think>\n",
        "<answer>\n助手：Four.\n</answer>",
    ),
    "more/vllm-llama4_json": Family("<|eot|>", f'{{"name": "weather", "parameters": {ARGUMENTS}}}'),
    "more/vllm-phi4_mini": Family("<|end|>", f"functools[{ENVELOPE}]"),
    "Apertus-8B-Instruct": Family(
        "<|assistant_end|>",
        f'<|tools_prefix|>[{{"weather": {ARGUMENTS}}}]<|tools_suffix|>',
        "<|inner_prefix|>Hm.<|inner_suffix|>",
    ),
    "LFM2-8B-A1B": Family("<|im_end|>", '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>'),
}
ONLY_LOCAL = ("more/fireworks-ai-llama-3-firefunction-v2", "more/sglang-deepseekr1")
"""vLLM itself cannot render these with tools."""
HISTORY = [
    Message("user", "Weather in Oslo?"),
    Message("assistant", "", calls=(ToolCall("abcdefghi", "weather", ARGUMENTS),)),
    Message("tool", "Sleet.", call_id="abcdefghi"),
    Message("assistant", "Wet."),
    Message("user", "How many days?"),
]


class Refusing(FakeVllm):
    def render(self, body, tools):
        try:
            return super().render(body, tools)
        except (TemplateError, TypeError) as error:
            raise Refused(400, str(error)) from None


def served(name, tmp_path, renderer):
    source, family = shared_text(f"templates/{name}.jinja"), FAMILIES[name]
    shapes = token_shapes(source + family.call + family.thought)
    tokens = sorted(shape for shape in shapes if re.fullmatch(r"<[|｜][\w|:▁]+[|｜]>|\[/?[A-Z_]+\]", shape))
    folder, options = build_tokenizer(tmp_path, tokens, template=source, eos=family.eos), {"context_length": 50_000}
    if renderer == "local":
        return rig(folder, Refusing, options, chat_template=SHARED / f"templates/{name}.jinja")
    return rig(folder, Refusing, options if name in ONLY_LOCAL else options | {"root": "elsewhere"})


def decoded(outcome):
    return [(name, json.loads(arguments)) for name, arguments in outcome.calls]


@pytest.mark.parametrize("renderer", ["local", "server"])
@pytest.mark.parametrize("name", FAMILIES)
async def test_an_answer_a_call_a_forced_call_and_a_second_turn(name, renderer, tmp_path):
    family, called = FAMILIES[name], [("weather", {"city": "Oslo"})]
    reasoning, answer = "Hm." if family.thought else None, family.thought + family.answer
    async with served(name, tmp_path, renderer) as model:
        said = await model.ask(answer)
        assert (said.content, said.reasoning, said.calls, said.report.leak) == ("Four.", reasoning, [], None)
        assert "The weather." in model.fake.generations[0].prompt

        call = await model.ask(family.thought + family.call)
        assert (call.content, call.reasoning, decoded(call)) == (None, reasoning, called)
        assert not call.report.repairs and not call.report.recoveries

        rest = re.sub(r"^(<answer>\n| ?functools\[)", "", family.call)
        if name.endswith("phi4_mini"):
            rest = ENVELOPE
        forced = await model.ask(answer, going_on(rest), tools=[WEATHER], tool_choice=REQUIRED)
        assert decoded(forced) == called
        assert "<|message_model|>" * 2 not in model.fake.generations[-1].prompt

        assert (await model.ask(answer, messages=HISTORY)).content == "Four."
        assert re.search("Oslo.*weather.*Oslo.*Sleet.*Wet.*How many", model.fake.generations[0].prompt, re.DOTALL)


@pytest.mark.parametrize("renderer", ["local", "server"])
async def test_an_effort_may_have_markers_of_its_own(renderer, tmp_path):
    async with served("more/IFM-K2-Horizon", tmp_path, renderer) as model:
        said = await model.ask("Hm.</ifm|think_faster>Four.", reasoning_effort="low")
        assert (said.reasoning, said.content) == ("Hm.", "Four.")
