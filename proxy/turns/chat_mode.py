"""Chat mode: the server renders the prompt, and may parse the output first. We check and repair what it passes on.

A retry continues the assistant's message where the server can do that, and otherwise sends the request again.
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
from proxy.model import Model
from proxy.prompting.prompt import build_conversation, prompt_ending
from proxy.prompting.shield import unshielded
from proxy.turns.mode import Mode, RequestContext, StartedGeneration
from proxy.turns.output import GenerationOutput, GenerationStart
from proxy.turns.retry import Retry


class ChatMode(Mode):
    """Starts generations on the server's chat route."""

    def __init__(self, context: RequestContext, needs_chat_route: bool) -> None:
        """`needs_chat_route` says that the request has a field or a grammar that only this route can honour.

        The server then gets the client's own parameters. They may change the prompt, so no retry continues it.
        """
        super().__init__(context)
        self._needs_chat_route = needs_chat_route
        self._beams: asyncio.Task[list[Stream]] | None = None

    async def prepare(self) -> None:
        model, request, abilities = self.model, self.request, self.model.engine.abilities
        settings, headers = self.context.settings, self.context.headers
        conversation, _ = await build_conversation(model, request, self.policy.shown_tools, settings, headers)
        # A client that uses the server's own field for this knows better than we do whether the server has it.
        if request.prefill and not (abilities.continues_chat or "continue_final_message" in request.extra):
            raise ApiError(400, f"{model.engine.name} cannot continue an assistant's message.", param="messages")
        self._conversation = conversation
        if request.prefill or request.extra.get("continue_final_message"):
            self.prompt_ending = self._ending_after_prefill()
        else:
            self.prompt_ending = await prompt_ending(model, conversation, headers)
        self._can_continue_message = (
            abilities.continues_chat
            and model.format_is_known
            and not (model.format.messages or request.prefill or self._needs_chat_route)
        )
        self._can_append_raw_text = (
            abilities.takes_output_so_far and model.renderer is not None and not conversation.has_media
        )

    @property
    def resumes_under_schema(self) -> bool:
        keeps_reasoning = self._can_append_raw_text or not self.model.can_reason or self._template_takes_reasoning
        return self._can_continue_message and keeps_reasoning

    @property
    def may_reason(self) -> bool:
        return self.model.may_reason_after(self.prompt_ending)

    def generation(self, index: int, max_tokens: int | None, retries: Sequence[Retry]) -> Generation:
        generation = super().generation(index, max_tokens, retries)
        if not self._needs_chat_route:
            return generation
        return replace(
            generation, needs_chat_route=True, streams=self.request.stream, stop=self.request.stop, stop_is_final=True
        )

    async def start_first(self, generation: Generation) -> StartedGeneration:
        conversation, start = self._conversation, GenerationStart(self.prompt_ending)
        # If a retry could not keep the reasoning, the server gets the schema at once, as it would directly.
        if self.policy.answers_only_in_json and not (self.may_reason and self.resumes_under_schema):
            generation, start = await self.with_answer_schema(generation), GenerationStart("", is_json=True)
        elif self._needs_chat_route and self.policy.required and conversation.tools:
            conversation = self._with_required_call(Retry("call", "missing_call"))
        if self.context.extensions.use_beam_search:
            return await self._beam(conversation, generation), start
        return self._chat(conversation, start, generation)

    async def start_retry(self, after: GenerationOutput, retry: Retry, generation: Generation) -> StartedGeneration:
        conversation, reasoning, prefix = self._conversation, after.reasoning(), None
        if retry.goal == "json":
            conversation = replace(conversation, tool_choice="none")
            generation = await self.with_answer_schema(generation)
        if retry.forces_a_call:
            # The second time, the server's own `tool_choice` forces the call, in case our way is what failed.
            if not self._can_continue_message or (retry.follows_a_failed_force and conversation.tools):
                return await self._ask_again(self._with_required_call(retry), reasoning, retry, generation)
            prefix, generation = await self.with_call_prefix(retry, unshielded, generation)
        elif not (self.resumes_under_schema and (reasoning or self._can_append_raw_text)):
            return await self._ask_again(conversation, reasoning, retry, generation)
        extend = self._append_to_prompt if self._can_append_raw_text else self._append_as_message
        conversation, ending = extend(conversation, retry, reasoning, prefix.lead if prefix else "")
        start = GenerationStart(ending, reasoning=reasoning, call_prefix=prefix, is_json=retry.goal == "json")
        return self._chat(conversation, start, generation)

    async def count_prompt_tokens(self) -> int:
        with suppress(ApiError):
            return await count_chat_tokens(self.model, self._conversation, self.context.headers)
        return 0

    @property
    def _template_takes_reasoning(self) -> bool:
        """Whether reasoning in a final message reaches the prompt. A server that appends skips the template."""
        traits, span = self.model.traits, reasoning_span(self.model.format)
        is_inline = traits.keeps_inline_thought and span is not None and span.opener.strip() == "<think>"
        return (traits.shows_last_thought or is_inline) and not self.model.engine.abilities.takes_output_so_far

    def _ending_after_prefill(self) -> str:
        format, text = self.model.format, self.request.messages[-1].content
        if isinstance(text, str) and position_after(format, text) is Position.REASONING:
            return prompt_in_reasoning(format)
        return prompt_in_answer(format)

    def _with_required_call(self, retry: Retry) -> Conversation:
        names = list(self.offered_tools(retry))
        choice: str | Json = {"type": "function", "function": {"name": names[0]}} if len(names) == 1 else "required"
        return replace(self._conversation, tool_choice=choice)

    def _append_to_prompt(
        self, conversation: Conversation, retry: Retry, reasoning: str, call_prefix: str
    ) -> tuple[Conversation, str]:
        """Have the server put the turn so far after its prompt. Also returns the prompt's end, less the call prefix."""
        format, ending = self.model.format, self.prompt_ending
        text = retry.trim_closer(closed_reasoning(format, ending, reasoning))
        text += empty_answer(format, ending + text) if retry.forces_a_call else answer_opener(format, ending + text)
        return replace(conversation, output_so_far=text + call_prefix), ending + text

    def _append_as_message(
        self, conversation: Conversation, retry: Retry, reasoning: str, call_prefix: str
    ) -> tuple[Conversation, str]:
        """As `_append_to_prompt`, but with a final assistant message that the server's template renders."""
        format = self.model.format
        message: Json = {"role": "assistant", "content": call_prefix}
        if not (reasoning and self._template_takes_reasoning):
            conversation = self._without_thinking(conversation, reasoning)
        elif self.model.traits.shows_last_thought:
            message["reasoning_content"] = reasoning
        else:
            message["content"] = retry.trim_closer(closed_reasoning(format, "", reasoning)) + call_prefix
        continued = replace(conversation, messages=[*conversation.messages, message], continue_final=True)
        return continued, "" if retry.forces_a_call else prompt_after_reasoning(format)

    async def _ask_again(
        self, conversation: Conversation, reasoning: str, retry: Retry, generation: Generation
    ) -> StartedGeneration:
        conversation, is_json = self._without_thinking(conversation, reasoning), retry.goal == "json"
        ending = "" if is_json else await prompt_ending(self.model, conversation, self.context.headers)
        return self._chat(conversation, GenerationStart(ending, is_json=is_json), generation)

    def _without_thinking(self, conversation: Conversation, reasoning: str) -> Conversation:
        """A retry need not reason again, since the client gets only the first generation's reasoning."""
        if not (self.model.engine.abilities.renders and (reasoning or self.model.can_reason)):
            return conversation
        variables = {**conversation.template_kwargs, **thinking_variables(False)}
        return replace(conversation, template_kwargs=variables, reasoning_effort=None)

    async def _beam(self, conversation: Conversation, generation: Generation) -> Stream:
        """One choice's stream. All choices come from one beam search, which the first of them starts."""
        if self._beams is None:
            generations = [replace(generation, reply_info=reply_info) for reply_info in self.reply_infos]
            self._beams = asyncio.create_task(self.model.engine.chat_together(conversation, generations))
        index = next(at for at, reply_info in enumerate(self.reply_infos) if reply_info is generation.reply_info)
        return (await self._beams)[index]

    def _chat(self, conversation: Conversation, start: GenerationStart, generation: Generation) -> StartedGeneration:
        stream = self.model.codec.with_raw_text(self.model.engine.chat(conversation, generation), self.context.headers)
        return stream, replace(start, is_constrained=generation.has_our_constraint)


async def count_chat_tokens(model: Model, conversation: Conversation, headers: Headers) -> int:
    """The length of the chat route's prompt. If the server cannot render ids, it is asked to generate one token."""
    abilities = model.engine.abilities
    if abilities.renders and abilities.takes_ids and not conversation.has_media:
        return len(await model.engine.render(model.card, conversation, headers))
    generation = Generation(model.card, Sampling(max_tokens=1), headers=headers)
    async with aclosing(model.engine.chat(conversation, generation)) as stream:
        async for steps in stream:
            if isinstance(steps[-1], End) and steps[-1].prompt_tokens is not None:
                return steps[-1].prompt_tokens
    raise ApiError(501, f"{model.engine.name} does not say how many tokens a prompt has.")
