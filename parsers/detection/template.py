"""Rendering a Jinja chat template in transformers' sandbox."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


class TemplateRefusal(Exception):
    """The template does not compile, or will not render this conversation."""


def render_template(
    source: str,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Any] | None,
    variables: Mapping[str, Any],
    add_generation_prompt: bool = True,
    cancellation_point: Callable[[], None] = lambda: None,
) -> str:
    """`cancellation_point` is called after each piece of the prompt, and may stop a long rendering by raising."""
    # This name is private. The public `render_jinja_template` cannot be stopped midway, and it takes variables as
    # keyword arguments, so a request's own could act as its options. The import stands outside the `try`, so that
    # losing the name raises ImportError and is not blamed on the template.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    context = {"bos_token": "", "eos_token": "</s>", "documents": None, **variables}
    context |= {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
    try:
        pieces = []
        for piece in _compile_jinja_template(source).generate(context):
            cancellation_point()
            pieces.append(piece)
        return "".join(pieces)
    except Exception as error:
        # A template is a program, and can fail in any way.
        raise TemplateRefusal(f"{type(error).__name__}: {error}") from error
