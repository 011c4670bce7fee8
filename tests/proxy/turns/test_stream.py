"""What a turn makes of steps: tokens, stop tokens, stop strings, usage and endings."""

import pytest

from engine_adapter.contract import Sampling
from proxy.errors import ApiError, TurnFailure
from proxy.reply import Arguments, CallBegan, Content, Logprobs
from tests.fakes import ALL, FakeLlamaCpp, FakeMinimal, FakeSglang, FakeVllm, Script
from tests.proxy.rig import STRICT_WEATHER, call, rig

TURN = f"<think>\nCold 🦩?\n</think>\n\nOne moment.\n{call()}\n{call('clock', '{}')}"


@pytest.mark.parametrize("server", [FakeVllm, FakeSglang, FakeLlamaCpp, FakeMinimal])
async def test_the_result_does_not_depend_on_the_server_or_the_size_of_a_step(hermes_folder, server):
    async with rig(hermes_folder, server, tokenizer=str(hermes_folder)) as raw:
        for size in (1, 3, ALL):
            outcome = await raw.ask(Script(TURN, per_chunk=size))
            assert (outcome.reasoning, outcome.content, outcome.reason) == ("Cold 🦩?", "One moment.", "tool_calls")
            assert outcome.calls == [("weather", '{"city": "Oslo"}'), ("clock", "{}")]
            assert outcome.finished.usage.completion_tokens == len(raw.fake.vocabulary.encode(TURN)) + 1


class DeafVllm(FakeVllm):
    """Goes on past every stop token."""

    def _run_model(self, script, prompt_tokens, limit, stop_ids):
        output = super()._run_model(script, prompt_tokens, limit, stop_ids)
        ids = self.vocabulary.encode(script.output)
        output.tokens = list(zip(ids, self.vocabulary.pieces(ids), strict=True))
        return output


async def test_a_stop_token_in_mid_step_drops_the_rest_and_stops_the_engine(hermes_folder):
    async with rig(hermes_folder, DeafVllm) as raw:
        outcome = await raw.ask(Script("Hello<|im_end|>" + " more" * 500, per_chunk=4, pause=0.01))
        assert (outcome.content, outcome.reason) == ("Hello", "stop")
        assert outcome.finished.usage.completion_tokens == len(raw.fake.vocabulary.encode("Hello")) + 1
        await raw.fake.disconnect()


async def test_a_spelled_marker_inside_reasoning_is_data(raw):
    spelled = raw.fake.vocabulary.spell("</think>")
    outcome = await raw.ask(Script(["<think>\nIt ends at", *spelled, "they say.\n</think>\n\nYes"]))
    assert (outcome.reasoning, outcome.content) == ("It ends at</think>they say.", "Yes")


async def test_only_whole_characters_are_sent(hermes_folder):
    async with rig(hermes_folder, format="none") as raw:
        outcome = await raw.ask(" <think>é🦩", max_tokens=len(raw.fake.vocabulary.encode(" <think>é🦩")) - 1)
        assert (outcome.content, outcome.reason) == (" <think>é", "length")
        assert (await raw.ask("really \ufffd")).content == "really \ufffd"


async def test_a_foreign_control_token_is_not_text(raw):
    assert (await raw.ask("Hello<|im_start|> there")).content == "Hello there"


@pytest.mark.parametrize("size", [1, 3, ALL])
async def test_stop_strings_fire_only_in_the_answer(raw, size):
    output = f"<think>\nOslo it is\n</think>\n\n{call()}It is Osl, or Oslo now"
    outcome = await raw.ask(Script(output, per_chunk=size), stop=["never", "Oslo"])
    assert (outcome.reasoning, outcome.content, len(outcome.calls)) == ("Oslo it is", "It is Osl, or ", 1)
    assert (outcome.reason, outcome.finished.stop_string) == ("tool_calls", "Oslo")
    assert outcome.finished.usage.completion_tokens == len(raw.fake.vocabulary.encode(output.removesuffix(" now")))


async def test_the_beginning_of_a_stop_string_is_released_at_the_end(raw):
    assert (await raw.ask("It is Osl", stop=["Oslo"])).content == "It is Osl"


async def test_each_choice_has_its_own_session_and_seed(raw):
    scripts = {7: "<think>\nA\n</think>\n\nOne", 8: call(), 9: "Three"}
    outcomes = await raw.ask_all(lambda seen: scripts[seen.body["seed"]], n=3, sampling=Sampling(seed=7))
    assert [(o.reasoning, o.content, o.reason) for o in outcomes] == [
        ("A", "One", "stop"),
        (None, None, "tool_calls"),
        (None, "Three", "stop"),
    ]


async def test_a_cut_off_call_is_withheld_and_earlier_ones_stand(raw):
    outcome = await raw.ask(Script(call() + call()[:40], finish="length"))
    assert (len(outcome.calls), outcome.content, outcome.reason) == (1, None, "length")
    assert outcome.report.dropped == {"cut_off_call": 1}


@pytest.mark.parametrize("fault", ["end", "reset", "error"])
async def test_a_stream_with_no_finish_is_an_error(raw, fault):
    with pytest.raises(ApiError) as raised:
        await raw.ask(Script(call()[:-12], fault=fault))
    assert raised.value.status >= 500
    assert raw.sent == []


async def test_reasoning_tokens_and_logprobs_are_counted(raw):
    outcome = await raw.ask("<think>\nLet me think\n</think>\n\nHello", sampling=Sampling(logprobs=0))
    usage, encode = outcome.finished.usage, raw.fake.vocabulary.encode
    assert usage.reasoning_tokens == len(encode("<think>\nLet me think\n"))
    assert usage.prompt_tokens == len(raw.fake.generations[0].prompt_ids)
    assert sum(len(event.tokens) for event in outcome.events if isinstance(event, Logprobs)) == usage.completion_tokens


async def test_live_arguments_stream_unless_the_call_may_be_withheld(hermes_folder):
    async with rig(hermes_folder, stream_arguments=True) as raw:
        live = await raw.ask(call(), stream=True)
        assert "".join(event.text for event in live.events if isinstance(event, Arguments)) == '{"city": "Oslo"}'
        for held in (
            await raw.ask(call(), stream=False),
            await raw.ask(call(), stream=True, tools=[STRICT_WEATHER]),
            await raw.ask("<think>\nSo\n" + call(), stream=True),
        ):
            assert [event.arguments for event in held.events if isinstance(event, CallBegan)] == ['{"city": "Oslo"}']
        for broken in (Script(call()[:50], finish="length"), call(arguments='{"city": "Oslo" oops}')):
            with pytest.raises(TurnFailure, match="call"):
                await raw.ask(broken, stream=True)


@pytest.mark.parametrize("logprobs", [None, 1])
async def test_held_text_has_a_limit(hermes_folder, logprobs):
    endless = Script(call(arguments='{"city": "' + "x" * 300 + '"}'), pause=0.001)
    async with rig(hermes_folder, max_held_chars=200) as raw:
        assert len((await raw.ask("word " * 100)).content) == 500
        with pytest.raises(ApiError, match="200 characters"):
            await raw.ask(endless, sampling=Sampling(logprobs=logprobs))
        assert not any(isinstance(event, Content) for event in raw.sent)
