"""A template that several tests use, and the gateway in front of a server that has a given one."""

from tests.fakes import FakeMinimal
from tests.proxy.core.support import rig, tokenizer_for

ONLY_CONTENT = (
    "{% set off = enable_thinking is false %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think></think>' if off and m.role == 'assistant' }}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think></think>' if off }}{% endif %}"
)
"""For a model that reasons. It has no field for that, and knows nothing of tools."""


def rig_for(folder, template, server=FakeMinimal, **settings):
    folder = tokenizer_for(folder, template=template)
    return rig(folder, server, {"context_length": 10**5}, tokenizer=str(folder), **settings)
