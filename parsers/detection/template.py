"""A Jinja chat template, rendered in transformers' sandbox."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jinja2 import Template

_PLAIN_DATA = frozenset({str, int, bool, list, dict})
_DICT_ATTRIBUTES = frozenset(dir(dict))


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
    context = {"bos_token": "", "eos_token": "</s>", "documents": None, **variables}
    context |= {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
    # The public wrapper takes variables as keyword arguments, among which a request's own could act as options.
    # This name is private, and its loss must not pass for a fault of the template's.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    compile = _compile_jinja_template.__wrapped__
    try:
        pieces = []
        for piece in _compiled(compile, source).generate(context):
            cancellation_point()
            pieces.append(piece)
        return "".join(pieces)
    except Exception as error:
        # A template is a program, and can fail in any way.
        raise TemplateRefusal(f"{type(error).__name__}: {error}") from error


@lru_cache(maxsize=32)
def _compiled(compile: Callable[[str], "Template"], source: str) -> "Template":
    from jinja2.runtime import LoopContext
    from jinja2.utils import Namespace

    template = compile(source)
    checked = template.environment.getattr

    def read(owner: Any, name: str) -> Any:
        """Some templates scan the history for each message, and the sandbox's checks are most of what that costs.

        It always allows a dict's member, and a loop's or a namespace's plain data, so those are read directly.
        """
        kind = type(owner)
        if kind is dict:
            if name in owner and name not in _DICT_ATTRIBUTES:
                return owner[name]
        elif issubclass(kind, (Namespace, LoopContext)) and name[:1] != "_":
            value = getattr(owner, name, None)
            if type(value) in _PLAIN_DATA:
                return value
        return checked(owner, name)

    template.environment.getattr = read  # type: ignore[method-assign, assignment]
    return template
