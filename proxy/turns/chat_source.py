"""Chat mode: the server renders the prompt, and may parse the output first. We check and repair what it passes on.

A further generation continues the assistant's message where the server can, and otherwise asks again.
"""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from engine_adapter import Conversation, End, Generation, Headers, Json, Sampling, Stream, thinking_variables
from parsers import (
    Position,
    answer_opener,
    closed_reasoning,
    empty_answer,
    position_after,
    prompt_after_reasoning,
    prompt_in_answer,
    prompt_in_reasoning,
    reasoning_span,
)
from proxy.errors import ApiError
from proxy.extensions import Extensions
from proxy.model import Model
from proxy.prompting.prompt import build_conversation, prompt_ending
from proxy.prompting.shield import unshielded
from proxy.request import Request
from proxy.settings import Settings
from proxy.turns.output import Output, Start
from proxy.turns.policy import Policy
from proxy.turns.retry import Retry
from proxy.turns.source import Source


class ChatSource(Source):
    def __init__(
        self,
        model: Model,
        request: Request,
        policy: Policy,
        extensions: Extensions,
        settings: Settings,
        headers: Headers,
        verbatim: bool,
    ) -> None:
        """`verbatim` is as in `Generation`. We then cannot be sure of the prompt, so nothing continues it."""
        super().__init__(model, request, policy, extensions, settings, headers)
        self._verbatim = verbatim
        self._beams: asyncio.Task[list[Stream]] | None = None

    async def prepare(self) -> None:
        model, request, abilities = self.model, self.request, self.model.engine.abilities
        conversation, _ = await build_conversation(model, request, self.policy.shown_tools, self.settings, self.headers)
        # A client that uses the server's own field for this knows better than we do whether the server has it.
        if request.prefill and not (abilities.continues_chat or "continue_final_message" in request.extra):
            raise ApiError(400, f"{model.engine.name} cannot continue an assistant's message.", param="messages")
        self._conversation = conversation
        is_prefill = request.prefill or request.extra.get("continue_final_message")
        self.ending = self._after_prefill() if is_prefill else await prompt_ending(model, conversation, self.headers)
        self._continues = (
            abilities.continues_chat
            and model.format_is_known
            and not (model.format.messages or request.prefill or self._verbatim)
        )
        self._appends = abilities.appends and model.renderer is not None and not conversation.has_media

    @property
    def resumes_under_schema(self) -> bool:
        return self._continues and (self._appends or not self.model.reasons or self._template_takes_reasoning)

    @property
    def may_reason(self) -> bool:
        return self.model.may_reason_after(self.ending)

    def generation(self, index: int, max_tokens: int | None, retries: Sequence[Retry]) -> Generation:
        generation = super().generation(index, max_tokens, retries)
        if not self._verbatim:
            return generation
        return replace(
            generation, verbatim=True, streams=self.request.stream, stop=self.request.stop, stop_is_final=True
        )

    async def first(self, generation: Generation) -> tuple[Stream, Start]:
        conversation, start = self._conversation, Start(self.ending)
        # Where reasoning could not be carried into a second generation, the server's own handling is the best there is.
        if self.policy.takes_only_json and not (self.may_reason and self.resumes_under_schema):
            generation, start = await self.under_answer_schema(generation), Start("", is_json=True)
        elif self._verbatim and self.policy.required and conversation.tools:
            conversation = self._requiring(Retry("call", "missing_call"))
        if self.extensions.use_beam_search:
            return await self._beam(conversation, generation), start
        return self._chat(conversation, start, generation)

    async def again(self, after: Output, retry: Retry, generation: Generation) -> tuple[Stream, Start]:
        conversation, reasoning, forcing = self._conversation, after.reasoning(), None
        if retry.goal == "json":
            conversation = replace(conversation, tool_choice="none")
            generation = await self.under_answer_schema(generation)
        if retry.forces_a_call:
            # A second try is made the server's way, in case ours is what failed.
            if not self._continues or (retry.is_second_try and conversation.tools):
                return await self._ask_again(self._requiring(retry), reasoning, retry, generation)
            forcing, generation = await self.forced(retry, unshielded, generation)
        elif not (self.resumes_under_schema and (reasoning or self._appends)):
            return await self._ask_again(conversation, reasoning, retry, generation)
        go_on = self._appended if self._appends else self._as_final_message
        conversation, ending = go_on(conversation, retry, reasoning, forcing.lead if forcing else "")
        start = Start(ending, reasoning=reasoning, forcing=forcing, is_json=retry.goal == "json")
        return self._chat(conversation, start, generation)

    async def late_count(self) -> int:
        with suppress(ApiError):
            return await self.count(self.model, self._conversation, self.headers)
        return 0

    @staticmethod
    async def count(model: Model, conversation: Conversation, headers: Headers) -> int:
        """Where nothing renders ids, only a generation makes a chat route say how long its prompt is."""
        abilities = model.engine.abilities
        if abilities.renders and abilities.takes_ids and not conversation.has_media:
            return len(await model.engine.render(model.card, conversation, headers))
        generation = Generation(model.card, Sampling(max_tokens=1), headers=headers)
        async with aclosing(model.engine.chat(conversation, generation)) as stream:
            async for steps in stream:
                if isinstance(steps[-1], End) and steps[-1].prompt_tokens is not None:
                    return steps[-1].prompt_tokens
        raise ApiError(501, f"{model.engine.name} does not say how many tokens a prompt has.")

    @property
    def _template_takes_reasoning(self) -> bool:
        """A server that can append does not give the final message to the template."""
        traits, span = self.model.traits, reasoning_span(self.model.format)
        is_inline = traits.keeps_inline_thought and span is not None and span.opener.strip() == "<think>"
        return (traits.shows_last_thought or is_inline) and not self.model.engine.abilities.appends

    def _after_prefill(self) -> str:
        format, text = self.model.format, self.request.messages[-1].content
        is_reasoning = isinstance(text, str) and position_after(format, text) is Position.REASONING
        return (prompt_in_reasoning if is_reasoning else prompt_in_answer)(format)

    def _requiring(self, retry: Retry) -> Conversation:
        names = list(self.candidates(retry))
        choice: str | Json = {"type": "function", "function": {"name": names[0]}} if len(names) == 1 else "required"
        return replace(self._conversation, tool_choice=choice)

    def _appended(
        self, conversation: Conversation, retry: Retry, reasoning: str, call: str
    ) -> tuple[Conversation, str]:
        """The conversation with the turn so far after its prompt, and the end of that prompt before the `call`."""
        format, begun = self.model.format, self._closed(retry, self.ending, reasoning)
        begun += (empty_answer if retry.forces_a_call else answer_opener)(format, self.ending + begun)
        return replace(conversation, begun=begun + call), self.ending + begun

    def _as_final_message(
        self, conversation: Conversation, retry: Retry, reasoning: str, call: str
    ) -> tuple[Conversation, str]:
        """The same, by way of the server's template."""
        message: Json = {"role": "assistant", "content": call}
        if not (reasoning and self._template_takes_reasoning):
            conversation = self._without_thinking(conversation, reasoning)
        elif self.model.traits.shows_last_thought:
            message["reasoning_content"] = reasoning
        else:
            message["content"] = self._closed(retry, "", reasoning) + call
        continued = replace(conversation, messages=[*conversation.messages, message], continue_final=True)
        return continued, "" if retry.forces_a_call else prompt_after_reasoning(self.model.format)

    def _closed(self, retry: Retry, prompt: str, reasoning: str) -> str:
        return retry.closer(closed_reasoning(self.model.format, prompt, reasoning))

    async def _ask_again(
        self, conversation: Conversation, reasoning: str, retry: Retry, generation: Generation
    ) -> tuple[Stream, Start]:
        conversation, is_json = self._without_thinking(conversation, reasoning), retry.goal == "json"
        ending = "" if is_json else await prompt_ending(self.model, conversation, self.headers)
        return self._chat(conversation, Start(ending, is_json=is_json), generation)

    def _without_thinking(self, conversation: Conversation, reasoning: str) -> Conversation:
        """The client has had the reasoning already."""
        if not (self.model.engine.abilities.renders and (reasoning or self.model.reasons)):
            return conversation
        variables = {**conversation.template_kwargs, **thinking_variables(False)}
        return replace(conversation, template_kwargs=variables, reasoning_effort=None)

    async def _beam(self, conversation: Conversation, generation: Generation) -> Stream:
        """The choices are the best beams of one search."""
        if self._beams is None:
            generations = [replace(generation, reply_info=reply_info) for reply_info in self.reply_infos]
            self._beams = asyncio.create_task(self.model.engine.chat_together(conversation, generations))
        index = next(at for at, reply_info in enumerate(self.reply_infos) if reply_info is generation.reply_info)
        return (await self._beams)[index]

    def _chat(self, conversation: Conversation, start: Start, generation: Generation) -> tuple[Stream, Start]:
        stream = self.model.codec.unparsed(self.model.engine.chat(conversation, generation), self.headers)
        return stream, replace(start, is_constrained=generation.has_our_constraint)
