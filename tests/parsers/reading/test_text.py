"""Which text is reasoning, the answer, a draft call or a stray marker. The examples are model-written."""

import pytest

from tests.parsers.reading.examples import (
    ATEM,
    BEGIN,
    CLOSE,
    END,
    FENCED,
    HERMES,
    K3,
    KIMI,
    OPEN,
    PING,
    QUOTES_A_TURN,
    QWEN,
    SAME,
    SAVE,
    SEP,
    SPACED,
    START,
    THINKING,
    TILDES,
    TOOLS,
    case,
    hermes,
)
from tests.parsers.support import decoded, parse

REASONING_AND_ANSWER = [
    case("hermes", "  indented\n\nand trailing\n", content=SAME),
    case("hermes", "Hm\n</think>\n\n    code", content="    code", reasoning="Hm", prompt=THINKING),
    case("hermes", "<think>\nHm</think>Yes", content="Yes", reasoning="Hm", prompt=THINKING),
    case("hermes", "\n\nYes", content="Yes", prompt="<think></think>"),
    case("hermes", "Yes", content="Yes", prompt="user: what is <think>\nassistant:"),
    case("hermes", f"Before.\n{HERMES}\n{HERMES}\nAfter.", SAVE, SAVE, content="Before.\n\nAfter."),
    case("none", f" <think>{HERMES}\n", content=SAME),
    case(
        "harmony",
        "Hm<|end|>" + START + "<|channel|>final<|message|>Yes<|return|>",
        content="Yes",
        reasoning="Hm",
        prompt=START + "<|channel|>analysis<|message|>",
    ),
    case("harmony", "<|channel|>analysis<|message|>Hm<|channel|>final<|message|>Yes", content="Yes", reasoning="Hm"),
    case("harmony", f"<|channel|>analysis<|message|>A<|end|>{START}<|channel|>analysis<|message|>B", reasoning="A\nB"),
    case("harmony", '<|channel|>final <|constrain|>json<|message|>{"a": 1}', content='{"a": 1}'),
    case("harmony", "Plain words to=nobody.", content=SAME, prompt=START),
    case("harmony", '<|channel|>analysis to=browser.search<|message|>{"q": 1}<|call|>'),
    case("harmony", "<|channel|>commentary to=ping<|message|>{}", PING),
    case("harmony", "<|channel|>commentary to=functions.other<|message|>{}", ("other", {})),
    case("harmony", "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>", PING),
    case("harmony", f"<|channel|>analysis<|message|>Hm<|end|>{START}<|chan", reasoning="Hm", finish="length"),
    case("onyx", " to=self<|message|>Hm to=user<|message|>Yes<|eot|>", content="Yes", reasoning="Hm", prompt=START),
    case("onyx", f" to=user<|message|>Wait.<|eom|>{START} to=ping<|message|>{ATEM}<|eot|>", PING, content="Wait."),
    case("onyx", f"to=ping.ping<|message|>{ATEM.replace('ping', 'ping.ping')}", PING),
    case("onyx", " to=sel", finish="length", prompt=START),
    case("gemma4", "thought\nHm<channel|>Yes", content="Yes", reasoning="Hm", prompt="<|turn>model\n<|channel>"),
    case(
        "harmony", "<|channel|>analysisSo it is.<|end|><|channel|>finalI'm in", content="I'm in", reasoning="So it is."
    ),
    case(
        "harmony", "analysis<|message|>Hm<|end|>assistant<|channel|>final<|message|>Yes", content="Yes", reasoning="Hm"
    ),
    case("harmony", "analysis<|message|>```<|end|>final<|message|>Yes", content="Yes", reasoning="```"),
    case("harmony", "<|channel|>final to=all<|message|>Yes", content="Yes"),
    case(
        "harmony",
        f'<|channel|>commentary<|message|>> So.<|end|>{START} to=functions.save<|message|>{{"pa',
        content="> So.",
        finish="length",
    ),
    case("harmony", "analysis of soil comes first.", content=SAME, prompt=START),
    case("harmony", "commentary to=functions.ping<|message|>{}", PING, prompt=START),
    case("harmony", "<|channel|>commentary to=tool.Ping<|message|>{}", PING),
    case("kimi-k3", "Hm<|open|>response<|sep|>Yes", content="Yes", reasoning="Hm", prompt="<|open|>think<|sep|>"),
]

DRAFTS = [
    case("hermes", f"Hm\n{HERMES}\n{HERMES}\n<|im_end|>", SAVE, SAVE, reasoning="Hm", prompt=THINKING),
    case("hermes", f"Hm\n{HERMES}", reasoning=SAME, prompt=THINKING, finish="length"),
    case("hermes", f"Hm\n{HERMES[:40]}", reasoning=SAME, prompt=THINKING, finish="length"),
    case("hermes", f"Hm\n{HERMES}\n</think>", reasoning=f"Hm\n{HERMES}", prompt=THINKING),
    case("hermes", f"{HERMES} no.\n{hermes('{}', 'ping')}", PING, reasoning=f"{HERMES} no.", prompt=THINKING),
    case(
        "hermes",
        "Hm " + hermes('{"zone": "</think>"}'),
        ("water", {"zone": "</think>"}),
        reasoning="Hm",
        prompt=THINKING,
    ),
    case(
        "qwen-xml", f"Try {QWEN[:45]} no.\n</think>\n\n{QWEN}", SAVE, reasoning=f"Try {QWEN[:45]} no.", prompt=THINKING
    ),
    case(
        "qwen-xml",
        f"Try {QWEN[:45]} no.\n</think>\n\nYes",
        content="Yes",
        reasoning=f"Try {QWEN[:45]} no.",
        prompt=THINKING,
    ),
    case(
        "deepseek-v31", f"Use {BEGIN} here.</think>Yes", content="Yes", reasoning=f"Use {BEGIN} here.", prompt="<think>"
    ),
    case(
        "kimi-k3", f"Hm{K3}<|close|>message<|sep|><|end_of_msg|>", PING, reasoning="Hm", prompt="<|open|>think<|sep|>"
    ),
    case("kimi-k3", f"```\nls<|close|>response<|sep|>{K3}", PING, content="```\nls", finish="length"),
    case("mistral", "[THINK]Hm[TOOL_CALLS]ping[ARGS]{}", PING, reasoning="Hm"),
    case("gemma4", "<|channel>thought\nHm<|tool_call>call:ping{}<tool_call|>", PING, reasoning="Hm"),
    case("onyx", f" to=self<|message|>Hm\n{ATEM}", PING, reasoning="Hm"),
    case(
        "onyx",
        f" to=self<|message|>Hm\n{ATEM}\nNo.<|eom|>{START}<|message|>Yes",
        content="Yes",
        reasoning=f"Hm\n{ATEM}\nNo.",
    ),
    case(
        "onyx",
        f" to=self<|message|>Hm to=ping<|message|>{ATEM}<|eom|>{START} to=ping<|message|>{ATEM}",
        PING,
        PING,
        reasoning="Hm",
    ),
    case(
        "harmony",
        f"<|channel|>analysis<|message|>Hm{START} to=functions.ping<|channel|>commentary<|message|>{{}}",
        PING,
        reasoning="Hm",
    ),
]

QUOTED = [
    case(
        "hermes",
        "Cut <think></think> out.</think>Ok",
        content="Ok",
        reasoning="Cut <think></think> out.",
        prompt=THINKING,
    ),
    case(
        "hermes",
        "Use a ``` block.\n</think>\n\n```\nls\n```\nOr `</think>`.",
        content="```\nls\n```\nOr `</think>`.",
        reasoning="Use a ``` block.",
        prompt=THINKING,
    ),
    case(
        "hermes",
        "```\nls\n</think>\n\n```\nls\n```\nOr `</think>`.",
        content="```\nls\n```\nOr `</think>`.",
        reasoning="```\nls",
        prompt=THINKING,
    ),
    case(
        "hermes",
        f"Cut <think>...</think> out, {HERMES} no.\n</think>\n\nOk",
        content="Ok",
        reasoning=f"Cut <think>...</think> out, {HERMES} no.",
        prompt=THINKING,
    ),
    case(
        "hermes",
        "See **</think>** here.\n</think>\n\nOk",
        content="Ok",
        reasoning="See **</think>** here.",
        prompt=THINKING,
    ),
    case(
        "hermes",
        'sub(r"<think>.*?</think>", x)\n</think>\n\nOk',
        content="Ok",
        reasoning='sub(r"<think>.*?</think>", x)',
        prompt=THINKING,
    ),
    case("hermes", "模型用<think>标签开始思考", content=SAME),
    case("hermes", f"Use ```json fences.\n{HERMES}\nSo:\n{HERMES}", SAVE, SAVE, content="Use ```json fences.\n\nSo:"),
    case("hermes", f"Like this: ```xml\n{HERMES}\n``` See?", content=SAME),
    case("hermes", "Wrap it in <tool_call> and </tool_call>, like so.", content=SAME),
    case("hermes", "The tag is <tool_call>", content=SAME),
    case("hermes", f'It says "run {hermes(SPACED)} and {HERMES} now".', content=SAME),
    case("hermes", f"    {HERMES}\n\nNot run.", content=SAME),
    case("hermes", f"      {HERMES}\n{HERMES[:30]}", SAVE, finish="length"),
    case("hermes", f"```\n{hermes(QUOTES_A_TURN)}", ("water", {"zone": "</think><tool_call>"})),
    case("hermes", f"It says ('{HERMES}') there.", content=SAME),
    case("hermes", f"Il dit:« {HERMES} » ici.", content=SAME),
    case("hermes", f"“a “b” {HERMES}” there.", content=SAME),
    case("hermes", f"So:\n```\nhi<|im_end|>\n{HERMES}\n```\nok", content=SAME),
    case("kimi-k3", f"So:\n```\nhi<|close|>response<|sep|>{K3}\n```\nok", content=SAME),
    case("hermes", f"1. So:\n   ```xml\n{HERMES}\n   ```\nok", content=SAME),
    case("hermes", f"Use <tool_call> tags. {HERMES}", SAVE, content="Use <tool_call> tags."),
    case("hermes", "Wrap it in <tool_call>{...}</tool_call>", content=SAME),
    case("hermes", "The opener is <tool_call>\nsave is a tool.", content=SAME),
    case("mistral", "[TOOL_CALLS] save is how it starts.", content=SAME),
    case("hermes", "模型用<think>\n标签", content=SAME),
    case("hermes", f"{HERMES} > {HERMES} ok", SAVE, SAVE, content="> ok".replace(" ", "  ", 1)),
    case("glm", "So.<tool_call>other</tool_call>", ("other", {}), content="So."),
    case("llama-json", "It ends in </function>\nok", content=SAME),
    case("llama-json", 'Sure,\n{"name": "ping"}\nDone.', PING, content="Sure,\n\nDone."),
    case("llama-json", 'Sure: {"name": "save", "parameters": {"pa', content="Sure:", finish="length"),
    case("llama-json", 'It holds {"name": "save", "parameters": {"path": "a"}}', content=SAME, finish="length"),
    case("hermes", '[{"name": "ping"}, {"name": "ping"}]', content=SAME),
    case("hermes", '{"name": "water", "parameters": {"type": "object", "properties": {}}}', content=SAME),
    case("hermes", "- <tool_call>\n- </tool_call>", content=SAME),
    case("hermes", 'Write <tool_call>{"name": NAME, "arguments": {...}}</tool_call> to call.', content=SAME),
    case("glm", "模型用<tool_call>标签来", content=SAME, finish="length"),
    case("hermes", f"> So it says.\n{HERMES}\nNot run.", content=SAME),
    case("hermes", f"> So it says.\n{HERMES}", SAVE, content="> So it says."),
    case("mistral", "| a | b |[TOOL_CALLS]ping[ARGS]{}", PING, content="| a | b |"),
    case("qwen-xml", 'It says "<tool_call>\n<function=save>\n<parameter=path>..." there.', content=SAME),
    case("onyx", f" to=user<|message|>So:\n{ATEM}", PING, content="So:"),
    case("hermes", "<tool_call> is the opening tag.", content=SAME),
    case("hermes", "Use `<think>` and `</think>`.", content=SAME),
    case("hermes", "Models write <think>thoughts</think> first.", content=SAME),
    case(
        "hermes",
        "End with `</think>` then.\n</think>Yes",
        content="Yes",
        reasoning="End with `</think>` then.",
        prompt=THINKING,
    ),
    case("hermes", "Run `ls`</think>`ls` lists.", content="`ls` lists.", reasoning="Run `ls`", prompt=THINKING),
    case("hermes", f"{FENCED}</think>Yes", content="Yes", reasoning=FENCED, prompt=THINKING),
    case("hermes", "```\nls\n</think>```sh\nls\n```", content="```sh\nls\n```", reasoning="```\nls", prompt=THINKING),
    case("hermes", "```\nls\n</think>So:\n```\nls", content="So:\n```\nls", reasoning="```\nls", prompt=THINKING),
    case("hermes", "A </think> ends it.</think>Yes", content="Yes", reasoning="A </think> ends it.", prompt=THINKING),
    case("hermes", "It is </think> yes, so.", content="yes, so.", reasoning="It is", prompt=THINKING),
    case("hermes", f"Like this:\n```xml\n{HERMES}\n```\nSee?", content=SAME),
    case("hermes", f"```\nls\n```\n{HERMES} Done.", SAVE, content="```\nls\n```\n Done."),
    case("hermes", f"Use ``a ` b`` so: {HERMES} Done.", SAVE, content="Use ``a ` b`` so:  Done."),
    case("hermes", f'Write "{HERMES}" to save.', content=SAME),
    case("hermes", f"A stray ` tick {HERMES}", SAVE, content="A stray ` tick"),
    case("hermes", f"Saving `a.txt\n{HERMES}\nDone.", SAVE, content="Saving `a.txt\n\nDone."),
    case("hermes", f"Saving `a.txt{HERMES} Done.", SAVE, content="Saving `a.txt Done."),
    case("qwen-xml", f"A ` tick {QWEN}\n\nSee `a`.", SAVE, content="A ` tick \n\nSee `a`."),
    case("hermes", f"Run `echo {HERMES} twice` now.", content=SAME),
    case("hermes", f"Run `echo {HERMES} twice", content=SAME, finish="length"),
    case("hermes", f"Write `{HERMES} to save.", SAVE, content="Write ` to save."),
    case("hermes", f"A ` tick {HERMES} maybe.", reasoning=SAME, prompt=THINKING),
    case("hermes", f"Like this:\n~~~xml\n{HERMES}\n~~~\nSee?", content=SAME),
    case("hermes", f"~~~\n```\n{HERMES}\n```\n~~~\nSee?", content=SAME),
    case("hermes", f"```\n~~~\n{HERMES}\n```\nSee?", content=SAME),
    case("hermes", f"~~~\nls\n~~~\n{HERMES} Done.", SAVE, content="~~~\nls\n~~~\n Done."),
    case("hermes", f"Plan\n~~~~\n{HERMES}", SAVE, content="Plan\n~~~~"),
    case("hermes", f"{TILDES}</think>Yes", content="Yes", reasoning=TILDES, prompt=THINKING),
    case("hermes", f"The <tool_call> tag starts one.\n{HERMES}", SAVE, content="The <tool_call> tag starts one."),
    case("hermes", '{"tag": "a</think>b"}', content=SAME),
    case("hermes", HERMES, content=SAME, tools=[]),
    case("glm", "Calls go between <tool_call> and </tool_call> tags.", content=SAME),
    case("qwen-xml", "Write <function=name> and then <parameter=key> lines.", content=SAME),
    case("mistral", "The [TOOL_CALLS] token comes first.", content=SAME),
    case("kimi-k2", "It opens with <|tool_calls_section_begin|> always.", content=SAME),
    case(
        "harmony",
        "<|channel|>final<|message|>It uses <|channel|> and <|message|> tokens.",
        content="It uses <|channel|> and <|message|> tokens.",
    ),
]

STRAYS = [
    case("deepseek-dsml", '<｜DSML｜Calls\n<｜DSML｜invoke name="ping"/>\n</｜DSML｜call-s>So.', PING, content="So."),
    case(
        "minimax", 'So.\n<minimax:toolcall>\n<invoke name="ping">\n</invoke>\n</minimax:toolcall>', PING, content="So."
    ),
    case("minimax", "A\n<minimax:other> tag.", content=SAME),
    case("deepseek-v31", f"Done.{BEGIN}{END}", content="Done."),
    case("gemma4", "thought\nHm\n<channel|>Yes", content="Yes", reasoning="Hm"),
    case("gemma4", "thoughts\nvary", content=SAME),
    case("deepseek-v31", f"{BEGIN}{OPEN}ping{SEP}{{}}{CLOSE}{END}{OPEN}ping{SEP}{{}}{CLOSE}", PING, content="ping{}"),
    case("hermes", "Yes.</think>", content="Yes."),
    case("hermes", HERMES.replace("</", "<"), SAVE),
    case("kimi-k2", f"<|tool_call_section_begin|>{KIMI}<|tool_call_section_end|>", PING),
    case("hermes", f"{HERMES}\n</tool_call>", SAVE),
    case("hermes", f"{HERMES}\n<tool_c", SAVE, finish="length"),
    case("hermes", "Almost <tool_c", content=SAME, finish="length"),
    case("hermes", "Wait.\n<tool_call>", content="Wait.", finish="length"),
    case("hermes", "<tool_call>\n" + HERMES, SAVE),
    case("qwen-xml", f"{QWEN}\n</function>\n</tool_call>", SAVE),
    case("minimax", "Yes.\n</minimax:tool_call>", content="Yes."),
    case("deepseek-v31", f"{BEGIN}{OPEN}ping{SEP}{{}}{CLOSE} and {OPEN}ping{SEP}{{}}{CLOSE}{END}", PING, PING),
    case("deepseek-v31", f"{BEGIN}{OPEN}ping{SEP}{{}}{CLOSE}That is all.", PING, content="That is all."),
    case("deepseek-v31", f"Yes.{END}", content="Yes."),
    case("deepseek-v31", f"Wait.{BEGIN}", content="Wait.", finish="length"),
    case("qwen-xml", QWEN.removesuffix("</tool_call>") + "Next:\n" + QWEN, SAVE, SAVE, content="Next:"),
]


@pytest.mark.parametrize("example", [*REASONING_AND_ANSWER, *DRAFTS, *QUOTED, *STRAYS])
def test_an_example_reads_as_stated(example):
    example.check()


@pytest.mark.parametrize("example", QUOTED)
def test_quoted_markup_is_not_damage(example):
    assert not example.is_damaged()


def test_unfinished_drafts_do_not_hide_the_real_call():
    thought = f"Try {QWEN[:45]} no.\n" * 5 + "blah " * 2000
    result = decoded(parse("qwen-xml", [f"{thought}\n</think>\n\n{QWEN}"], TOOLS, THINKING))
    assert (result["reasoning_content"], len(result["tool_calls"])) == (thought.strip(), 1)
