"""The bundled engine on a CPU, through HTTP: beside transformers, and with and without drafts, cache and constraint.

The sides of each comparison take turns, and each figure is the best of its rounds.
"""

import asyncio
import json
import secrets
import statistics
import time
from contextlib import asynccontextmanager

import aiohttp
import torch
import transformers

from engine_adapter.local.loading.checkpoint import locate
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.supervisor import Supervisor
from tests.bench.table import print_table

NEW_TOKENS = 64
TOPICS = ["the sea", "bread", "trains", "winter", "bees", "maps", "glass", "rivers"]
PASSAGE = (
    "The harbour at Skerrow was built twice. The first wall, of loose granite, lasted until a January storm rolled "
    "most of it up the beach and into the chapel yard. The second was laid by masons from the mainland, who cut each "
    "block to lock with its neighbours and refused to work on Fridays. It has stood for ninety years. Inside it, at "
    "low water, the boats lean on their keels in the mud while gulls pick over the ropes. The ferry calls on Mondays "
    "and Thursdays, weather allowing, and brings flour, diesel, letters and the occasional dentist. Nobody locks a "
    "door. The school has eleven pupils and one teacher, who also keeps the rain gauge and reports its readings by "
    "radio every morning at nine. In summer, visitors come to see the puffins on the northern cliffs, and ask what "
    "people do here all winter. The usual answer is that they mend things: nets, roofs, engines, and quarrels, in "
    "about that order."
)
SCHEMA = {
    "type": "object",
    "properties": {
        "notes": {
            "type": "array",
            "minItems": 20,
            "items": {
                "type": "object",
                "properties": {"title": {"type": "string"}, "text": {"type": "string"}, "year": {"type": "integer"}},
                "required": ["title", "text", "year"],
                "additionalProperties": False,
            },
        }
    },
    "required": ["notes"],
}
CONSTRAINT = {"grammar": f"start: %json {json.dumps(SCHEMA)}"}

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FOLDER = locate(MODEL)
TOKENIZER = transformers.AutoTokenizer.from_pretrained(FOLDER, padding_side="left")


def chat(*turns):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


PROSE = [chat(f"Write a long essay about {topic}.") for topic in TOPICS]


@asynccontextmanager
async def engine(**options):
    supervisor = Supervisor(EngineOptions(model=MODEL, device="cpu", **options))
    await supervisor.start()
    try:
        async with aiohttp.ClientSession(
            "http://engine", connector=aiohttp.UnixConnector(supervisor.socket)
        ) as session:
            await generate(session, PROSE[0], max_tokens=4, constraint=CONSTRAINT)
            yield session
    finally:
        await supervisor.stop()


async def generate(session, prompt, **fields):
    """The ids, and the time at which the headers and then each event arrived. No earlier request is reused."""
    body = {"prompt": prompt, "stream": True, "return_token_ids": True, "cache_salt": secrets.token_hex(), **fields}
    ids, start = [], time.perf_counter()
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        times = [time.perf_counter() - start]
        async for line in response.content:
            if line.startswith(b"data: {"):
                ids += json.loads(line[6:])["choices"][0]["token_ids"]
                times.append(time.perf_counter() - start)
    return ids, times


async def our_speed(session, prompts, **fields):
    start, fields = time.perf_counter(), {"max_tokens": NEW_TOKENS, "ignore_eos": True} | fields
    results = await asyncio.gather(*(generate(session, prompt, **fields) for prompt in prompts))
    return sum(len(ids) for ids, _ in results) / (time.perf_counter() - start)


def their_speed(model, prompts, count=NEW_TOKENS):
    batch, start = TOKENIZER.pad({"input_ids": prompts}, return_tensors="pt"), time.perf_counter()
    model.generate(**batch, max_new_tokens=count, min_new_tokens=count, do_sample=False)
    return len(prompts) * count / (time.perf_counter() - start)


async def against_transformers(default):
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = {dtype: load(FOLDER, dtype=dtype) for dtype in ("float32", "bfloat16")}
    for model in models.values():
        their_speed(model, PROSE[:1], 2)
    rows = []
    async with engine(dtype="float32") as exact:
        for prompts in (PROSE[:1], PROSE):
            theirs = {dtype: their_speed(model, prompts) for dtype, model in models.items()}
            ours, ours_exact = await our_speed(default, prompts), await our_speed(exact, prompts)
            best = max(theirs, key=theirs.get)
            fastest = theirs[best]
            for _ in range(5):
                fastest = max(fastest, their_speed(models[best], prompts))
                ours = max(ours, await our_speed(default, prompts))
            rows.append([len(prompts), "default", ours, best, fastest, ours / fastest])
            rows.append(
                [len(prompts), "float32", ours_exact, "float32", theirs["float32"], ours_exact / theirs["float32"]]
            )
    header = ["streams", "our dtype", "our tokens/s", "their dtype", "transformers tokens/s", "ratio"]
    print_table(f"{MODEL}, {NEW_TOKENS} new tokens of prose, prompt included", header, rows, "engine")


async def drafts(default, plain):
    copy = chat(f"Call save_note with this text, word for word:\n\n{PASSAGE}")
    copy += TOKENIZER.encode('<tool_call>\n{"name": "save_note", "arguments": {"text": "The harbour')
    count, rows = len(TOKENIZER.encode(PASSAGE)), []
    cases = [(f"a call that copies {count} tokens", [copy], count, 1), ("prose", PROSE[:1], NEW_TOKENS, 5)]
    for name, prompts, tokens, rounds in [*cases, ("prose", PROSE, NEW_TOKENS, 2)]:
        speeds = [[await our_speed(s, prompts, max_tokens=tokens) for s in (default, plain)] for _ in range(rounds)]
        on, off = map(max, zip(*speeds, strict=True))
        rows.append([name, len(prompts), on, off, on / off])
    print_table(
        "Multi-token steps, prompt included", ["output", "streams", "tokens/s", "with no drafts", "ratio"], rows
    )


async def second_turn(session):
    history = " ".join(f"Entry {number}. {PASSAGE}" for number in range(10)) + "\n\nWhat does the ferry bring?"
    salt, prompt = secrets.token_hex(), chat(history)
    reply, first = await generate(session, prompt, max_tokens=24, cache_salt=salt)
    follow_up = chat(history, TOKENIZER.decode(reply, skip_special_tokens=True), "And on which days?")
    _, second = await generate(session, follow_up, max_tokens=1, cache_salt=salt)
    header = ["history tokens", "first turn, ms", "second turn, ms", "ratio"]
    print_table(
        "Time to the first token", header, [[len(prompt), first[1] * 1e3, second[1] * 1e3, first[1] / second[1]]]
    )


async def constraint_cost(plain):
    """Drafts are off, so that forced tokens do not hide the cost of the masks."""
    prompts = [chat(f"Write notes on the history of {topic} as JSON.") for topic in TOPICS]
    sides = [{}, {"constraint": CONSTRAINT}]

    async def decode_speed(fields):
        results = await asyncio.gather(*(generate(plain, p, max_tokens=40, ignore_eos=True, **fields) for p in prompts))
        _, times = results[-1]
        return len(prompts) * 30 / (times[33] - times[3])  # Steps in which all eight are decoding.

    async def admission(fields):
        return (await generate(plain, [1], max_tokens=1, **fields))[1][0] * 1e3

    free, guided = map(max, zip(*[[await decode_speed(side) for side in sides] for _ in range(5)], strict=True))
    waits = [[await admission(side) for side in sides] for _ in range(20)]
    free_wait, guided_wait = map(statistics.median, zip(*waits, strict=True))
    rows = [
        ["decoding at 8 streams, tokens/s", free, guided, f"{1 - guided / free:.1%}"],
        ["accepting a request, median ms", free_wait, guided_wait, f"{guided_wait - free_wait:.2f} ms"],
    ]
    print_table("A JSON grammar, already compiled", ["", "without", "with", "cost"], rows)


async def main():
    transformers.logging.disable_progress_bar()
    print(f"\ntorch {torch.__version__}, {torch.get_num_threads()} threads, {torch.cpu.get_capabilities()['cpu_name']}")
    async with engine() as default:
        await against_transformers(default)
        async with engine(draft_tokens=0) as plain:
            await drafts(default, plain)
            await second_turn(default)
            await constraint_cost(plain)


if __name__ == "__main__":
    asyncio.run(main())
