"""The rules that a request sets for calls and for its answer. One policy serves every dialect and every engine."""

import re
import sys
from collections import Counter
from contextlib import suppress

from engine_adapter import Json, without_none
from parsers import Format
from proxy.errors import ApiError
from proxy.prompting.tool_list import with_empty_defaults
from proxy.request import Request, Tool
from proxy.settings import Settings
from proxy.validation.request_schemas import check_schema
from proxy.validation.validator import SchemaValidator, compile_schema

DEFAULT_REASONING_BUDGET = 8192
MAX_PREAMBLE_TOKENS, SHORT_PREAMBLE_TOKENS = 32, 5
_QUOTED_CALL = re.compile(r"""name\\?["']\s*:\s*\\?["']([^"'\\]{1,256})\\?["']\s*,(?:\s|\\n)*\\?["'](?:arg|param)""")
"""The start of a call's JSON, even inside a JSON string. The group is the tool's name."""


class Policy:
    """A request's tools, `tool_choice` and output format, checked and ready to judge what a model writes."""

    def __init__(self, request: Request, settings: Settings) -> None:
        _check_limits(request, settings)
        choice = request.tool_choice
        self._listed = [tool.written or _as_chat_tool(tool) for tool in request.tools]
        """The tools as the client wrote them, for the prompt."""
        self.tools = [{"type": "function", "function": with_empty_defaults(tool["function"])} for tool in self._listed]
        """The same tools for a session, each with a description and parameters."""
        self.schemas: dict[str, Json] = {tool.name: tool.enforced or _parameters(tool) for tool in request.tools}
        if unknown := sorted((choice.names or set()) - self.schemas.keys()):
            raise ApiError(400, f"tool_choice names {unknown[0]!r}, which is not among the tools.", param="tool_choice")
        named = self.schemas.keys() if choice.names is None else choice.names
        self.permitted = [name for name in self.schemas if name in named and choice.mode != "none"]
        """The names of the tools that `tool_choice` allows."""
        self.required, self.parallel = choice.mode == "required", choice.parallel
        if self.required and not self.permitted:
            raise ApiError(400, "tool_choice requires a call, but the request offers no tool.", param="tool_choice")
        self._any_name = choice.mode == "auto" and choice.names is None
        self.strict = {
            tool.name: compile_schema(self.schemas[tool.name], f"the tool {tool.name!r}", "tools", every_format=True)
            for tool in request.tools
            if tool.strict or tool.enforced
        }
        """The validator of each tool whose calls must fit its schema."""
        self._validators: dict[str, SchemaValidator | None] = {**self.strict}
        self.strict_tools = settings.strict_tools
        self.answer_schema = None if self.required else request.output_schema
        if self.answer_schema is not None and request.prefill:
            raise ApiError(400, "An output format cannot be combined with a prefilled answer.", param="response_format")
        self.answer_validator: SchemaValidator | None = None
        if self.answer_schema is not None:
            self.answer_validator = compile_schema(self.answer_schema, "the output format", "response_format")
        self.preamble_tokens = _preamble_tokens(request) if self.permitted and self.answer_validator else 0
        """With both tools and an output schema: how long prose may go on in the hope that a call follows."""
        may_be_other_json = self.answer_schema is not None or request.prefill or self._may_echo_a_call(request)
        self.reads_bare_json = bool(self.permitted) and not may_be_other_json
        """An answer that is only a call's JSON is taken for that call."""
        self._asked_budget = request.reasoning_budget

    @property
    def shown_tools(self) -> list[Json]:
        """The prompt shows every tool, and so stays cached when `tool_choice` changes. Under `none` it shows none."""
        return self._listed if self.permitted else []

    @property
    def answers_only_in_json(self) -> bool:
        """There is an output schema, and no call could stand in for the answer."""
        return self.answer_schema is not None and not self.permitted

    @property
    def accepts_any_text(self) -> bool:
        """No rule depends on what the model says, or on whether it says anything."""
        forbids_calls = self.tools and not self.permitted
        return not (self.required or self.answer_validator or forbids_calls)

    def _may_echo_a_call(self, request: Request) -> bool:
        """Whether a user or a tool has quoted a call. The model may be asked to repeat it, and that must not run it."""
        texts = (each.content for each in request.messages if each.role in ("user", "tool"))
        quoted = (found[1] for text in texts if isinstance(text, str) for found in _QUOTED_CALL.finditer(text))
        return not self.required and any(name in self.schemas for name in quoted)

    def check_format(self, format: Format) -> None:
        if self.required and not format.calls:
            raise ApiError(400, f"The format {format.name} has no calls, so none can be required.", param="tool_choice")

    def permits(self, name: str) -> bool:
        """Plain `auto` permits even an unknown tool, so that the agent can correct the model."""
        return self._any_name or name in self.permitted

    def validator_of(self, name: str) -> SchemaValidator | None:
        """None for an unknown tool, and for a tool that is not strict and whose schema does not compile."""
        if name in self.schemas and name not in self._validators:
            self._validators[name] = None
            with suppress(ApiError):
                self._validators[name] = compile_schema(self.schemas[name], "a tool", "tools")
        return self._validators.get(name)

    def reasoning_budget(self, limit: int | None, room: int | None) -> int | None:
        """The most tokens of reasoning, given `max_tokens` as `limit` and the `room` that the context has left.

        Before a required call, the client's own budget wins if it leaves any tokens for the call. Otherwise reasoning
        gets three quarters of them.
        """
        if not self.required:
            return self._asked_budget
        bounds = [tokens * 3 // 4 for tokens in (limit, room) if tokens is not None]
        if self._asked_budget is not None and all(self._asked_budget * 3 // 4 < bound for bound in bounds):
            return self._asked_budget
        return min(bounds if limit is not None else [*bounds, DEFAULT_REASONING_BUDGET])


def _check_limits(request: Request, settings: Settings) -> None:
    if request.n > settings.max_choices:
        raise ApiError(400, f"n is above the limit of {settings.max_choices}.", param="n")
    if len(request.tools) > settings.max_tools:
        raise ApiError(400, f"There are more tools than the limit of {settings.max_tools}.", param="tools")
    for tool in request.tools:
        check_schema(tool.parameters or {}, settings.max_schema_bytes, f"the tool {tool.name!r}", "tools")
    check_schema(request.output_schema or {}, settings.max_schema_bytes, "the output format", "response_format")
    for name, count in Counter(tool.name for tool in request.tools).most_common(1):
        if count > 1:
            raise ApiError(400, f"Two tools are both named {name!r}.", param="tools")


def _preamble_tokens(request: Request) -> int:
    """Some models say a few words before a call. That is unlikely if the earlier calls came without any."""
    callers = [message for message in request.messages if message.calls]
    most = SHORT_PREAMBLE_TOKENS if callers and not any(message.content for message in callers) else MAX_PREAMBLE_TOKENS
    return min(most, (request.sampling.max_tokens or sys.maxsize) // 10)


def _parameters(tool: Tool) -> Json:
    return tool.parameters or {"type": "object", "properties": {}}


def _as_chat_tool(tool: Tool) -> Json:
    function = without_none(name=tool.name, description=tool.description, parameters=tool.parameters)
    return {"type": "function", "function": function | {"strict": True} if tool.strict else function}
