"""A tiny Qwen 3.5 trained to reason and then call a tool, with an MTP head distilled from it.

It is taught to go on from three words of a text as its reasoning, and to pass the words after that to a tool.
"""

import json
import random

import openai
import torch
import torch.nn.functional as F

from engine_adapter.local.runners.paged.self_test import TEXT
from tests.engine_adapter.local import heads, tiny

KIND = "qwen3_5_text"
TEMPLATE = (
    "{# It reasons between <think> and </think>. #}"
    "{% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }} {% endfor %}" + tiny.TEMPLATE
)
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOL = {"type": "function", "function": {"name": "book", "description": "wrote", "parameters": PARAMETERS}}
MODEL_STEPS, HEAD_STEPS = 150, 200
WORDS = TEXT.split()
HELD_OUT = range(0, len(WORDS), 5)
"""The head is never shown the requests that start at these words."""


def words(start, count):
    return " ".join((WORDS * 2)[start : start + count])


def request(start):
    return [{"role": "user", "content": words(start, 3)}]


async def ask(url, start):
    """Require a call through the proxy, and return the reasoning and the call's name and arguments."""
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        fields = {"tools": [TOOL], "tool_choice": "required", "max_tokens": 200}
        reply = await client.chat.completions.create(model="m", messages=request(start), **fields)
    message = reply.choices[0].message
    (call,) = message.tool_calls
    return message.reasoning, call.function.name, json.loads(call.function.arguments)


def save(folder, head_steps=HEAD_STEPS):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = TEMPLATE
    texts = _texts(tokenizer)
    model = tiny.model(KIND, initializer_range=0.05).requires_grad_(True)
    _train(model, lambda rows: model(texts[rows], labels=texts[rows]).loss, range(len(texts)), MODEL_STEPS)
    model.requires_grad_(False)
    head, hidden = heads.new_head(model), model.model(texts).last_hidden_state

    def distance(rows):
        """The loss covers the model's hidden states as well as its choices, since the head drafts on from its own."""
        guessed, wanted = heads.run(head, hidden[rows], texts[rows]).flatten(0, 1), hidden[rows, 1:].flatten(0, 1)
        return F.cross_entropy(model.lm_head(guessed), model.lm_head(wanted).softmax(-1)) + F.mse_loss(guessed, wanted)

    _train(head.layers, distance, [start for start in range(len(texts)) if start not in HELD_OUT], head_steps)
    heads.save(KIND, folder, model, head)
    tokenizer.save_pretrained(folder)
    return folder


def _texts(tokenizer):
    texts = []
    for start in range(len(WORDS)):
        prompt = tokenizer.apply_chat_template(request(start), tools=[TOOL], add_generation_prompt=True, tokenize=False)
        call = json.dumps({"name": "book", "arguments": {"text": words(start + 15, 6)}})
        texts.append(
            tokenizer.encode(f"{prompt}<think>{words(start + 3, 12)}</think><tool_call>\n{call}\n</tool_call>")
        )
    length = max(map(len, texts)) + 1
    return torch.tensor([text + [tiny.EOS] * (length - len(text)) for text in texts])


def _train(module, loss, rows, steps):
    optimiser, chance = torch.optim.Adam(module.parameters(), 1e-2), random.Random(0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.1, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(chance.sample(rows, 4)).backward()
        optimiser.step()
        schedule.step()
