"""One example of each rule, read whole and at every cut. The examples are model-written."""

import json

import pytest

import parsers
from parsers.events import Damaged, Note
from tests.parsers.support import decoded, events_of, parse, parse_every_way, tool

TOOLS = [
    tool("save", ["path"], path="string", body="string"),
    tool("water", ["zone"], zone="string", minutes="integer", pulse="boolean", beds="array", note=["string", "null"]),
    tool("ping"),
]
PING, SAVE = ("ping", {}), ("save", {"path": "a"})
HERMES = '<tool_call>\n{"name": "save", "arguments": {"path": "a"}}\n</tool_call>'
BARE_SAVE = '{"name": "save", "arguments": {"path": "a"}}'
SPACED, QUOTES_A_TURN = '{"zone": "a" }', '{"zone": "</think><tool_call>"}'
QWEN = "<tool_call>\n<function=save>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>"
ATEM = '<atem:function_calls>\n<atem:invoke name="ping">\n</atem:invoke>\n</atem:function_calls>'
K3 = '<|open|>tools<|sep|><|open|>call tool="ping" index="1"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'
KIMI = "<|tool_call_begin|>functions.ping:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
FENCED = "Like:\n```\n<think>a</think>\n```\nSo."
TILDES = FENCED.replace("`", "~")
THINKING, START = "<think>\n", "<|start|>assistant"
BEGIN, END, OPEN, SEP, CLOSE = (
    f"<｜tool▁{word}｜>" for word in ("calls▁begin", "calls▁end", "call▁begin", "sep", "call▁end")
)
SAME = object()


def case(format, text, *calls, content=None, reasoning=None, prompt="", finish="stop", tools=TOOLS):
    expected = {
        "content": text if content is SAME else content,
        "reasoning_content": text if reasoning is SAME else reasoning,
        "tool_calls": [{"name": name, "arguments": arguments} for name, arguments in calls],
    }
    return pytest.param(format, text, tools, prompt, finish, expected, id=f"{format}:{text[:70]!a}")


def qwen(body, name="save"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def hermes(arguments, name="water"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


ROUTING = [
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

REPAIRS = [
    case("harmony", "<|channel|>final_answer json<|message|>{}", content="{}"),
    case("qwen-xml", qwen("<parameter=path>\na\n</parameter\n"), SAVE),
    case(
        "qwen-xml",
        qwen("<parameter=path>\na\n<parameter>\n<parameter=body>\nb\n</parameter>\n"),
        ("save", {"path": "a", "body": "b"}),
    ),
    case(
        "hermes",
        "<tool_call>{'name': 'water', 'arguments': {'zone': 'it\\'s', 'pulse': True}}</tool_call>",
        ("water", {"zone": "it's", "pulse": True}),
    ),
    case("hermes", hermes('{zone: "a\nb"}'), ("water", {"zone": "a\nb"})),
    case("hermes", hermes('"{\\"zone\\": \\"a\\"}"'), ("water", {"zone": "a"})),
    case(
        "hermes",
        hermes('{"zone": 3.10, "minutes": "3", "pulse": "True", "beds": "[1]", "note": "null"}'),
        ("water", {"zone": "3.10", "minutes": 3, "pulse": True, "beds": [1], "note": "null"}),
    ),
    case(
        "hermes",
        hermes('{"zone": "a", "minutes": "03", "beds": "[1"}'),
        ("water", {"zone": "a", "minutes": "03", "beds": "[1"}),
    ),
    case(
        "hermes", '<tool_call>{"arguments": {"minutes": "3"}, "name": "water"}</tool_call>', ("water", {"minutes": 3})
    ),
    case("hermes", '<tool_call>{"name": "ping"}</tool_call>', PING),
    case("hermes", hermes("null", "ping"), PING),
    case("hermes", hermes("{}", "functions.Ping"), PING),
    case("hermes", hermes("{}", "unheard_of"), ("unheard_of", {})),
    case("hermes", '<tool_call>[{"name": "ping", "arguments": {}}, {"name": "ping"}]</tool_call>', PING, PING),
    case("hermes", '<tool_call>\n{"name": "ping"}\n{"name": "ping"}\n</tool_call>', PING, PING),
    case("hermes", HERMES.removesuffix("</tool_call>") + HERMES, SAVE, SAVE),
    case("hermes", HERMES.removesuffix("</tool_call>"), finish="length"),
    case("hermes", '<tool_call>[{"name": "ping"}, {"name": "sa', PING, finish="length"),
    case("qwen-xml", HERMES, SAVE),
    case("qwen-xml", "<tool_call>\n<function=save>\n<parameter=path>\na\n</parameter>", SAVE),
    case(
        "qwen-xml",
        qwen("<parameter=path>\na</parameter>\n<parameter=body>\nb</parameter>\n"),
        ("save", {"path": "a", "body": "b"}),
    ),
    case("qwen-xml", qwen("<parameter=path>\na\n") + "\n" + QWEN, SAVE, SAVE),
    case("qwen-xml", qwen('<parameter="path">\na\n</parameter>\n', '"save"'), SAVE),
    case(
        "qwen-xml",
        qwen("<parameter=path>\n</parameter>\n<parameter=body>\n\n</parameter>\n"),
        ("save", {"path": "", "body": ""}),
    ),
    case(
        "qwen-xml",
        qwen(
            "<parameter=zone>\nNone\n</parameter>\n"
            "<parameter=note>\nNone\n</parameter>\n"
            "<parameter=beds>\n['a', None]\n</parameter>\n"
            "<parameter=minutes>\nsoon\n</parameter>\n",
            "water",
        ),
        ("water", {"zone": "None", "note": None, "beds": ["a", None], "minutes": "soon"}),
    ),
    case("glm", "<tool_call>save<arg_key>path<arg_value>a</arg_value></tool_call>", SAVE),
    case("glm", "<tool_call>save\npath</arg_key>\n<arg_value>a</arg_value>\n</tool_call>", SAVE),
    case("glm", "<tool_call>save<arg_key><arg_key>path</arg_key><arg_value>a</arg_value></tool_call>", SAVE),
    case(
        "glm",
        "<tool_call>save\n<arg_key>path</arg_key>\n<arg_value>a\n<arg_key>body</arg_key>\n<arg_value>b</arg_value>\n</tool_call>",
        ("save", {"path": "a", "body": "b"}),
    ),
    case("glm", "<tool_call>savepath</arg_key><arg_value>a</arg_value></tool_call>", SAVE),
    case(
        "gemma4", "<|tool_call>call:water{zone:none,note:none}<tool_call|>", ("water", {"zone": "none", "note": None})
    ),
    case("mistral", "[TOOL_CALLS]ping[ARGS][ARGS]{}", PING),
    case("harmony", "<|channel|>commentary to=functions.ping<|message|><|message|>{}", PING),
    case("gemma4", '<|tool_call>call:save{path:<|"|><|"|>}<tool_call|>', ("save", {"path": ""})),
    case("qwen-xml", qwen("<parameter=path>\na</parameter>\n") + "\n" + QWEN[:25], SAVE, finish="length"),
    case("glm", '<tool_call>save{"path": "a"}</tool_call>', SAVE),
    case("minimax", "<invoke name='save'><parameter name=path>a</parameter></invoke>", SAVE),
    case(
        "deepseek-dsml",
        '<｜DSML｜invoke name="water"><｜DSML｜parameter name="zone" string="false">12</｜DSML｜parameter>'
        '<｜DSML｜parameter name="minutes" string="true">5</｜DSML｜parameter>'
        '<｜DSML｜parameter name="note" string="true">null</｜DSML｜parameter></｜DSML｜invoke>',
        ("water", {"zone": "12", "minutes": 5, "note": "null"}),
    ),
    case("deepseek-v3", f'{BEGIN}{OPEN}function{SEP}save\n{{"path": "a"}}{CLOSE}{END}', SAVE),
    case("kimi-k2", "<|tool_call_begin|>functions.ping:0<|tool_call_argument_begin|><|tool_call_end|>", PING),
    case("mistral", '[TOOL_CALLS]save{"path": "a"} Saved.', SAVE, content="Saved."),
    case("harmony", "<|channel|>commentary to=functions.pingcommentary<|message|>{}", PING),
    case(
        "gemma4",
        "<|tool_call>call:water{zone:north bed,minutes:<|\"|>3<|\"|>,note:'a'}<tool_call|>",
        ("water", {"zone": "north bed", "minutes": 3, "note": "a"}),
    ),
]

LEFTOVERS = [
    case("qwen-xml", QWEN.replace("</function>", "</function></function>"), SAVE),
    case("qwen-xml", QWEN.replace("<function=save>", "<function=save>\n<function=save>"), SAVE),
    case("qwen-xml", f"{QWEN},\n{QWEN}\n<tool_c", SAVE, SAVE, finish="length"),
    case("qwen-xml", QWEN.replace("\n", "\r\n"), SAVE),
    case("hermes", f"Hm.\n{HERMES}\n</tool_call>", SAVE, reasoning="Hm.", prompt=THINKING),
    case("hermes", " more</think>Yes", content="Yes", reasoning="more", prompt="<|im_start|>assistant\n<think>\nSo"),
    case("hermes", "Yes. </think> is a tag.", content=SAME),
    case(
        "hermes", "Not `a</think>b` yet.</think>Yes", content="Yes", reasoning="Not `a</think>b` yet.", prompt=THINKING
    ),
    case("hermes", f'[1] a 5" nail.\n{HERMES}\nDone', SAVE, content='[1] a 5" nail.\n\nDone'),
    case("kimi-k3", "Yes<|close|>resp", content="Yes", finish="length"),
    case("kimi-k2", '<|tool_call_begin|>save_0<|tool_call_argument_begin|>{"path": "a"}<|tool_call_end|>', SAVE),
    case("harmony", "<|channel|>commentary to=functions/ping<|message|>{}", PING),
    case("harmony", "<|channel|>final<|message|>The <|end|> tag.", content="The <|end|> tag."),
    case("glm", "<tool_call>save<arg_key>path</arg_key><arg_value>a</tool_call>\nDone.", SAVE, content="Done."),
    case("gemma4", '<|tool_call>call:save{path:a<|"|>}<tool_call|>', SAVE),
    case("mistral", "[TOOL_CALLS]ping[ARGS]", PING),
    case("pythonic", "Hm.\n[ping()]", PING, reasoning="Hm.", prompt=THINKING),
    case("pythonic", r"[save(path='\101\012')]", ("save", {"path": "A\n"})),
    case("pythonic", "Use [save(path) to store] things.", content=SAME, finish="length"),
    case("llama-json", '[{"name": "Ada"}, {"name": "ping"}]', content=SAME),
    case("llama-json", 'So {"result": {"name": "ping", "parameters": {}}}', content=SAME),
]

VALUES = [
    case(
        "qwen-xml",
        qwen("<parameter=body>\nx\n<parameter=path>\ny\n</parameter>\n<parameter=path>\na\n</parameter>\n"),
        ("save", {"body": "x\n<parameter=path>\ny", "path": "a"}),
    ),
    case(
        "qwen-xml",
        qwen("<parameter=path>\nx\n</function>\n</tool_call>\ny\n</parameter>\n"),
        ("save", {"path": "x\n</function>\n</tool_call>\ny"}),
    ),
    case(
        "qwen-xml",
        qwen("<parameter=path>\nx\n<parameter=other>\ny\n</parameter>\n"),
        ("save", {"path": "x\n<parameter=other>\ny"}),
    ),
    case(
        "minimax",
        '<invoke name="save"><parameter name="path"></invoke></think>\n</parameter></invoke>',
        ("save", {"path": "</invoke></think>\n"}),
    ),
    case(
        "pythonic",
        "[water(zone='''a\n'b''', minutes=1_000, beds=(1, .5, +2,), pulse=true, note=None,)]",
        ("water", {"zone": "a\n'b", "minutes": 1000, "beds": [1, 0.5, 2], "pulse": True, "note": None}),
    ),
    case(
        "pythonic",
        r"[save(path='\x41\u00e9\d', from='it's', max-size={1: 2})]",
        ("save", {"path": "Aé\\d", "from": "it's", "max-size": {"1": 2}}),
    ),
    case("pythonic", '''[save (path="a" 'b', body=u"x" r"""\\n"y""")]''', ("save", {"path": "ab", "body": 'x\\n"y'})),
    case("pythonic", r"[save(path='\N{BULLET} \N{no such} \New')]", ("save", {"path": r"• \N{no such} \New"})),
    case("pythonic", "[water(minutes=(3), beds=(3))]", ("water", {"minutes": 3, "beds": [3]})),
    case("qwen-xml", qwen("<parameter=path>a\n\n</parameter>\n"), ("save", {"path": "a\n"})),
    case(
        "qwen-xml",
        qwen("<parameter=path>\nuse </parameter> so\n</parameter>\n"),
        ("save", {"path": "use </parameter> so"}),
    ),
    case("glm", "<tool_call>save<arg_key>path</arg_key><arg_value>\na\n</arg_value>", ("save", {"path": "\na\n"})),
    case("pythonic", "[save(path=r'C:\\new')]", ("save", {"path": "C:\\new"})),
    case(
        "hermes",
        hermes('{"minutes": 123456789012345678901234567890, "zone": "\\ud83d"}'),
        ("water", {"minutes": 123456789012345678901234567890, "zone": "\ud83d"}),
    ),
]

BARE = [
    *(
        case(format, text, SAVE)
        for format in ("llama-json", "pythonic")
        for call in (
            '{"name": "save", "parameters": {"path": "a"}}',
            '<function=save>{"path": "a"}</function>',
            "[save(path='a')]",
        )
        for text in (call, f"<|python_tag|>{call}")
    ),
    case("pythonic", "Sure: [ping()]", PING, content="Sure:"),
    case("pythonic", "Sure:\n[ping()] and [1, 2]", PING, content="Sure:\n and [1, 2]"),
    case("pythonic", "The page holds [ping()] which I ignore.", content=SAME),
    case("pythonic", "<|python_start|>[ping()]<|python_end|>[ping()]<|python_end|>", PING),
    case("pythonic", "<|python_start|>[ping(), ping()]<|python_end|>[save(path='a')]", PING, PING, SAVE),
    case("llama-json", '{"name": "ping"};\n<|eom_id|>', PING),
    case("llama-json", '[\n{"name": "Ada"},\n{"name": "ping"}\n]', content=SAME),
    case("llama-json", '```json\n{"name": "ping"}\n```', PING),
    case("hermes", BARE_SAVE, SAVE),
    case(
        "hermes",
        f"Hm.\n</think>\n\n{BARE_SAVE}\n{BARE_SAVE}\n</tool_call>",
        SAVE,
        SAVE,
        reasoning="Hm.",
        prompt=THINKING,
    ),
    case("hermes", f"<tools>\n{BARE_SAVE}\n</tools>", SAVE),
    case("hermes", f"~~~\n[{BARE_SAVE}]\n~~~\n", SAVE),
    case("hermes", f"<tools>{BARE_SAVE}</other>", content=SAME),
    case("hermes", f"So:\n{BARE_SAVE}", content=SAME),
    case("hermes", f"{BARE_SAVE}\nis how.", content=SAME),
    case("hermes", BARE_SAVE, content=SAME, finish="length"),
    case("hermes", BARE_SAVE, content=SAME, tools=None),
    case("hermes", BARE_SAVE.replace("save", "other"), content=SAME),
    case("hermes", BARE_SAVE[:-1], content=SAME),
    case("mistral", f" [{BARE_SAVE}]", SAVE),
    case("qwen-xml", BARE_SAVE, content=SAME),
    case("pythonic", "[print(x=1)]", content=SAME),
    case("pythonic", "[ping(), save(path='a')", finish="length"),
    case("pythonic", "[see](link) and [pi", content=SAME, finish="length"),
    case("pythonic", "<|python_start|>[other()]<|python_end|>", ("other", {})),
    case("llama-json", '{"name": "Ada", "parameters": {}}', content=SAME),
    case("llama-json", '{"name": "save", "description": "Saves."}', content=SAME),
    case("llama-json", '[{"name": "ping", "parameters": {}}]\n{"name": "ping"}; done', PING, PING, content="; done"),
    case("llama-json", 'So:\n```json\n{"name": "ping", "parameters": {}}\n```', content=SAME),
    case("llama-json", '{"name": "save", "parameters": {"path": "a', finish="length"),
    case("llama-json", '{"name": "ping", "parameters": {}}', content=SAME, tools=None),
    case("llama-json", '<|python_tag|>{"name": "ping", "parameters": {}}', PING, tools=None),
]

DAMAGED = [
    case("mistral", 'So.[TOOL_CALLS]other[ARGS]{"a": }', content=SAME),
    case("glm", "So.<tool_call>save<arg_key>path</arg_key>", content=SAME),
    case("qwen-xml", "So.<tool_call>\n<parameter=path>\na\n</parameter>\n</tool_call>", content=SAME),
    case("hermes", 'So. <tool_call>{"arguments": {"path": a}, "name": "save"', content=SAME),
    case("deepseek-v31", f"So.{BEGIN}{OPEN}save{SEP}path=a{CLOSE}{END}", content=SAME),
    case("llama-json", "<|python_tag|>print(1)", content=SAME),
    case(
        "qwen-xml",
        qwen('<parameter=path>\nA = "<parameter="\n</parameter>\n')
        + "\n"
        + qwen('<parameter=path>\nB = "</parameter>"\n</parameter>\n'),
        ("save", {"path": 'B = "</parameter>"'}),
        content=qwen('<parameter=path>\nA = "<parameter="\n</parameter>\n'),
    ),
    case("hermes", 'So.<tool_call>{"name": "save", "arguments": {"path": }', content=SAME),
    case("hermes", 'So.<tool_call>{"name": save}</tool_call>', content=SAME),
    case("hermes", "So.<tool_call>\nsave(path='a')", content=SAME),
    case("hermes", "<tool_call>no JSON</tool_call>", content=SAME),
    case("deepseek-v31", f"So.{BEGIN}ping{SEP}{{}}{CLOSE}{END}", content=SAME),
    case("hermes", '<tool_call>{"arguments": {"path": "a"}, "body": "b", "name": "save"}</tool_call>', content=SAME),
    case("qwen-xml", "Wait.\n" + qwen("junk\n<parameter"), content=SAME),
    case("mistral", '[TOOL_CALLS]save[ARGS]{"path": "a"}, "body": "b"}', content=SAME),
    case(
        "mistral",
        '[TOOL_CALLS][{"name": "save", "arguments": {"path":}}, {"name": "ping", "arguments": {}}]',
        PING,
        content='[TOOL_CALLS][{"name": "save", "arguments": {"path":}}, ',
    ),
    case("hermes", hermes('{"zone": "a"'), content=SAME),
    case("hermes", hermes('{"zone": "a"}}'), content=SAME),
    case("hermes", '<tool_call>{"name": "save", "path": "a"}</tool_call>', content=SAME),
    case("hermes", '<tool_call>{"name": "other", "arguments": {}}', content=SAME),
    case("hermes", hermes('{"zone": "a}') + "\n" + HERMES, SAVE, content=hermes('{"zone": "a}')),
    case("hermes", hermes("[" * 500), content=SAME),
    case("qwen-xml", "<tool_call>\n<function=save>\n<parameter=path>\nhalf", content=SAME),
    case("qwen-xml", "<tool_call>\n<function=save>\n", content=SAME),
    case(
        "glm",
        "<tool_call>save<arg_key>path</arg_key><arg_value>a</arg_value><arg_key>path</arg_key><arg_value>b</arg_value></tool_call>",
        content=SAME,
    ),
    case("glm", "<tool_call>sa ve<arg_key>path</arg_key><arg_value>In <tool_call> and </tool_call>.", content=SAME),
    case("pythonic", "[save('a')]", content=SAME),
    case("pythonic", "[save({'path': 'a'})]", content=SAME),
    case("glm", "<tool_call>save<arg_key>path</arg_key><arg_key>body</arg_key>a</arg_value></tool_call>", content=SAME),
    case(
        "mistral",
        '[TOOL_CALLS]save[ARGS]{"path": "a"[TOOL_CALLS]ping[ARGS]{}',
        PING,
        content='[TOOL_CALLS]save[ARGS]{"path": "a"',
    ),
    case("deepseek-v31", f"{BEGIN}ping{SEP}{{}}{CLOSE}{END}", content=SAME),
]


@pytest.mark.parametrize(
    ("format", "text", "tools", "prompt", "finish", "expected"),
    [*ROUTING, *DRAFTS, *QUOTED, *STRAYS, *REPAIRS, *LEFTOVERS, *VALUES, *BARE, *DAMAGED],
)
def test_rule(format, text, tools, prompt, finish, expected):
    result = decoded(parse_every_way(format, text, tools, prompt, finish))
    assert json.dumps(result, sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize(("format", "text", "tools", "prompt", "finish", "expected"), [*QUOTED, *BARE, *DAMAGED])
def test_only_a_damaged_call_is_reported_as_one(format, text, tools, prompt, finish, expected):
    reported = any(isinstance(event, Damaged) for event in events_of(format, [text], tools, prompt, finish))
    assert reported == any(text == each.values[1] for each in DAMAGED)


def test_valid_arguments_keep_the_models_own_characters():
    arguments = '{ "zone" :"\\u00e9\\/",\n"minutes":1.0E0 }'
    assert parse_every_way("hermes", hermes(arguments), TOOLS)["tool_calls"][0]["arguments"] == arguments


def test_repairs_and_losses_are_counted():
    text = hermes("{'minutes': '3'}", "Water") + "</think>" + HERMES[:30]
    notes = [event for event in events_of("hermes", [text], TOOLS, finish="length") if isinstance(event, Note)]
    kinds = ["garbled_name", "quoting", "value_type", "stray_marker", "cut_off_call"]
    assert notes == [Note(kind, dropped=kind == "cut_off_call") for kind in kinds]


def test_tokens_after_the_stop_token_are_not_recorded():
    session = parsers.open_session("hermes", TOOLS, vocabulary=parsers.Vocabulary(stop_ids={2}))
    verdicts = [session.feed_token(id, text) for id, text in [(5, "Hi <"), (2, "<|im_end|>"), (6, "more")]]
    assert [(each.is_stop, each.record_token) for each in verdicts] == [(False, True), (True, True), (True, False)]
    events = [event for each in verdicts for event in each.events] + session.finalize("stop")
    assert parsers.collect(events)["content"] == "Hi <"


def test_a_quote_spelled_in_ordinary_tokens_does_not_end_a_string():
    marks = {1: "<|tool_call>", 2: '<|"|>', 3: "<tool_call|>"}
    session = parsers.open_session("gemma4", TOOLS, vocabulary=parsers.Vocabulary(marks))
    tokens = [1, "call:save{path:", 2, "a<|", '"|>b', 2, "}", 3]
    verdicts = [session.feed_token(*((each, marks[each]) if each in marks else (0, each))) for each in tokens]
    events = [event for verdict in verdicts for event in verdict.events] + session.finalize("stop")
    calls = decoded(parsers.collect(events))["tool_calls"]
    assert calls == [{"name": "save", "arguments": {"path": 'a<|"|>b'}}]


def test_a_marker_token_may_hold_the_text_of_another():
    session = parsers.open_session(
        "hermes", TOOLS, THINKING, vocabulary=parsers.Vocabulary({1: "</think>", 2: "think>"})
    )
    events = [
        event for token in [(0, "Hm"), (1, "</think>"), (0, "Yes")] for event in session.feed_token(*token).events
    ]
    assert parsers.collect(events)["content"] == "Yes"


def test_names_are_checked():
    assert parsers.find_format("muse-spark").name == "onyx"
    with pytest.raises(ValueError, match="choose from hermes"):
        parsers.open_session("hermez")


def test_unfinished_drafts_do_not_hide_the_real_call():
    thought = f"Try {QWEN[:45]} no.\n" * 5 + "blah " * 2000
    result = decoded(parse("qwen-xml", [f"{thought}\n</think>\n\n{QWEN}"], TOOLS, THINKING))
    assert (result["reasoning_content"], len(result["tool_calls"])) == (thought.strip(), 1)
