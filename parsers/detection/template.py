"""A Jinja chat template, rendered in transformers' sandbox."""

from collections.abc import Mapping, Sequence
from typing import Any


class TemplateRefusal(Exception):
    """The template does not compile, or will not render this conversation."""


def render_template(
    source: str, messages: Sequence[Mapping[str, Any]], tools: Sequence[Any] | None, variables: Mapping[str, Any]
) -> str:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    # The public wrapper takes variables as keyword arguments, among which a request's own could act as options.
    context = {"bos_token": "", "eos_token": "</s>", **variables}
    context |= {"messages": messages, "tools": tools, "add_generation_prompt": True}
    try:
        return str(_compile_jinja_template(source).render(context))
    except Exception as error:
        # A template is a program, and can fail in any way.
        raise TemplateRefusal(f"{type(error).__name__}: {error}") from error
