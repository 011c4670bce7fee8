"""Which calls are repaired, and which are damaged. The examples are model-written."""

import pytest

from parsers.events import Note
from tests.parsers.reading.examples import (
    BARE_SAVE,
    BEGIN,
    CLOSE,
    END,
    HERMES,
    OPEN,
    PING,
    QWEN,
    SAME,
    SAVE,
    SEP,
    THINKING,
    TOOLS,
    case,
    hermes,
    qwen,
)
from tests.parsers.support import events_of, parse_every_way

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


@pytest.mark.parametrize("example", [*REPAIRS, *LEFTOVERS, *VALUES, *BARE, *DAMAGED])
def test_an_example_reads_as_stated(example):
    example.check()


@pytest.mark.parametrize("example", DAMAGED)
def test_a_damaged_call_is_reported_as_one(example):
    assert example.is_damaged()


@pytest.mark.parametrize("example", BARE)
def test_bare_json_is_not_damage(example):
    assert not example.is_damaged()


def test_valid_arguments_keep_the_models_own_characters():
    arguments = '{ "zone" :"\\u00e9\\/",\n"minutes":1.0E0 }'
    assert parse_every_way("hermes", hermes(arguments), TOOLS)["tool_calls"][0]["arguments"] == arguments


def test_repairs_and_losses_are_counted():
    text = hermes("{'minutes': '3'}", "Water") + "</think>" + HERMES[:30]
    notes = [event for event in events_of("hermes", [text], TOOLS, finish="length") if isinstance(event, Note)]
    kinds = ["garbled_name", "quoting", "value_type", "stray_marker", "cut_off_call"]
    assert notes == [Note(kind, dropped=kind == "cut_off_call") for kind in kinds]
