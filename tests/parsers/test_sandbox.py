"""Our shortcut for reading attributes gives what transformers' sandbox gives, and allows nothing more."""

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from parsers.detection.template import TemplateRefusal, render_template

MESSAGES = [{"role": "user", "items": "a key", "_private": 1, "calls": [1], "pop": "a key"}, {"role": None}]
OWNERS = ["message", "loop", "state", "message.role", "messages"]
NAMES = ["role", "items", "_private", "calls", "pop", "append", "index0", "last", "previtem", "__class__", "_iterator"]


def outcome(render):
    try:
        return render()
    except Exception as error:
        return type(error.__cause__ if isinstance(error, TemplateRefusal) else error).__name__


@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize("use", ["{} is defined", "{} is callable", "{} if {} is not callable", "({}).append(1)"])
def test_an_attribute_reads_as_in_the_sandbox(owner, use):
    for name in NAMES:
        source = (
            "{% set state = namespace(role='x', calls=[2], items=none) %}"
            "{% for message in messages %}{{ " + use.replace("{}", f"{owner}.{name}") + " }};{% endfor %}"
        )
        ours = outcome(lambda source=source: render_template(source, MESSAGES, None, {}))
        assert ours == outcome(lambda source=source: _compile_jinja_template(source).render(messages=MESSAGES)), source
