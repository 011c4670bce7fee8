"""Chat templates of formats that nobody has declared, and detection that is done once for each template."""

from functools import cache

import parsers


@cache
def detected(source):
    return parsers.detect_format(source)


@cache
def probed(source):
    return parsers.probe_template(source, {})


def invented(call, opening="", closing="", between="", thought=""):
    return (
        "{% if tools %}<|system|>{{ tools | tojson }}<|done|>{% endif %}{% for m in messages %}<|{{ m.role }}|>"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{opening}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{closing}{{% endif %}}<|done|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


ARGS = "{{ f.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
KEYWORDS = "{% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %}"
ENVELOPE = f'{{"name": "{{{{ f.name }}}}", "arguments": {ARGS}}}'
NESTING = (
    "{% macro nest(v) %}{% if v is mapping %}{% for k in v %}<{{ k }}>{{ nest(v[k]) }}</{{ k }}>{% endfor %}"
    "{% elif v is sequence and v is not string %}{% for each in v %}<item>{{ nest(each) }}</item>{% endfor %}"
    f"{{% else %}}{VALUE}{{% endif %}}{{% endmacro %}}"
)


def parameters(text):
    return f"{{% for k, v in f.arguments.items() %}}{text}{{% endfor %}}"


INVENTED = {
    "other keys": invented(f'<act>{{"do": "{{{{ f.name }}}}", "with": {ARGS}}}</act>', between="\n"),
    "known tags, other keys": invented(f'<tool_call>{{"tool": "{{{{ f.name }}}}", "input": {ARGS}}}</tool_call>'),
    "name last": invented(f'[ACT]{{"input": {ARGS}, "id": "{{{{ c.id }}}}", "tool": "{{{{ f.name }}}}"}}[/ACT]'),
    "nested": invented(
        f'{{"type": "function", "function": {{"name": "{{{{ f.name }}}}", "arguments": {ARGS}}}}}',
        "<do>[",
        "]</do>",
        ", ",
    ),
    "name as key": invented(f'<a>{{"{{{{ f.name }}}}": {ARGS}}}</a>', "<all>\n", "\n</all>", "\n"),
    "array with no closer": invented(f'{{"name": "{{{{ f.name }}}}", "arguments": {ARGS}}}', "functools[", "]", ", "),
    "fenced": invented(f'```tool\n{{"name": "{{{{ f.name }}}}", "arguments": {ARGS}}}\n```', between="\n"),
    "name, then JSON": invented(f"<|do|>{{{{ f.name }}}}<|with|>{ARGS}<|did|>", "<|begin|>", "<|finish|>"),
    "name in an attribute": invented(f'<use tool="{{{{ f.name }}}}" n="{{{{ loop.index }}}}">{ARGS}</use>'),
    "name after an equals sign": invented(f"<function={{{{ f.name }}}}>{ARGS}</function>"),
    "name in words": invented(f"Action: {{{{ f.name }}}}\nAction Input: {ARGS}", between="\n"),
    "tags": invented(
        "<seed:call>\n<fn={{ f.name }}>\n" + parameters(f"<arg={{{{ k }}}}>{VALUE}</arg>\n") + "</fn>\n</seed:call>",
        between="\n",
    ),
    "tags on their own lines": invented(
        "<run>{{ f.name }}\n" + parameters(f'<in key="{{{{ k }}}}">\n{VALUE}\n</in>\n') + "</run>", "<runs>", "</runs>"
    ),
    "key and value tags": invented(
        "<call><name>{{ f.name }}</name>" + parameters(f"<k>{{{{ k }}}}</k><v>{VALUE}</v>") + "</call>"
    ),
    "typed tags": invented(
        '<x n="{{ f.name }}">'
        + parameters(f"""<y k="{{{{ k }}}}" t="{{{{ 'raw' if v is string else 'json' }}}}">{VALUE}</y>""")
        + "</x>"
    ),
    "key as the tag": invented(
        '<use name="{{ f.name }}">\n' + parameters(f"<{{{{ k }}}}>{VALUE}</{{{{ k }}}}>\n") + "</use>"
    ),
    "JSON in tags": invented(
        "«use:{{ f.name }}»" + parameters("«arg:{{ k }}»{{ v | tojson }}«/arg»") + "«/use»", between="\n"
    ),
    "an answer in tags": invented(f'<act>{{"do": "{{{{ f.name }}}}", "with": {ARGS}}}</act>').replace(
        "{{ m.content }}",
        "{% if m.role == 'assistant' and m.content %}<say>{{ m.content }}</say>{% else %}{{ m.content }}{% endif %}",
    ),
    "arguments in a string": invented('<act>{"do": "{{ f.name }}", "with": {{ f.arguments | tojson | tojson }}}</act>'),
    "a line for each key": invented("<do>{{ f.name }}\n" + parameters("{{ k }}: {{ v | tojson }}\n") + "</do>"),
    "nested tags": NESTING + invented('<use name="{{ f.name }}">{{ nest(f.arguments) }}</use>'),
    "markers in square brackets": invented(ENVELOPE, "[unused1][", "][unused2]", ", ").replace("<|done|>", "[|done|]"),
    "python list": invented(f"{{{{ f.name }}}}({KEYWORDS})", "<py>[", "]</py>", ", "),
    "python lines": invented(f"{{{{ f.name }}}}({KEYWORDS})", "<function_calls>", "</function_calls>", "\n"),
    "python, one to a tag": invented(f"<py>{{{{ f.name }}}}({KEYWORDS})</py>"),
}
