"""A small byte-level tokenizer, built with no network, in which the markers that a test chooses are single tokens."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from tokenizers.decoders import DecodeStream
from transformers.utils.chat_template_utils import render_jinja_template

CHATML = (
    "{{ bos_token or '' }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""Knows nothing of tools."""

HERMES = (
    "{{ bos_token or '' }}{% if tools %}<|im_start|>system\nTools:\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}"
    'Call one with <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call><|im_end|>\n{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
"""Renders tools, Hermes calls and reasoning, and reads `enable_thinking`."""

_CORPUS = [
    "Hello! How can I help you today? Let me think: the weather in Paris is sunny, and that is the answer.\n\n",
    'system user assistant tool call function parameter {"name": "get_weather", "arguments": {"city": "Paris"}}',
]


def build_tokenizer(
    folder, markers=(), *, plain_markers=(), template=CHATML, eos="<|im_end|>", bos=None, generation_config=None
):
    """Write a tokenizer that transformers loads into `folder`, and return the folder.

    `markers` become special tokens, and `plain_markers` added tokens that are not special. A `bos` is put before
    any text that is encoded with special tokens. Characters past ASCII take one token a byte.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    special = dict.fromkeys(filter(None, ["<|im_start|>", "<|im_end|>", eos, bos, *markers]))
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain_markers])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, "bos_token": bos}
    (folder / "tokenizer_config.json").write_text(json.dumps({**config, "chat_template": template}))
    generation = {"eos_token_id": tokenizer.token_to_id(eos), **(generation_config or {})}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


class Vocabulary:
    """A tokenizer folder, as a server uses it. A real model's folder works too."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        config = json.loads((self.folder / "tokenizer_config.json").read_text())
        self.template, self.eos, self.bos = config.get("chat_template"), config["eos_token"], config.get("bos_token")
        self.eos_id = self.tokenizer.token_to_id(self.eos)
        added = self.tokenizer.get_added_tokens_decoder()
        self.special = {token.content: id for id, token in added.items() if token.special}

    def encode(self, text, add_special=False):
        return self.tokenizer.encode(text, add_special_tokens=add_special).ids

    def spell(self, text):
        """The ids of `text` in ordinary tokens, even where it is a marker."""
        return [id for character in text for id in self.encode(character)]

    def decode(self, ids, skip_special=False):
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special)

    def pieces(self, ids):
        """The text that each id adds. It is empty for an id that ends inside a character."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self.tokenizer, id) or "" for id in ids]

    def render(self, messages, tools=None, *, continue_final=False, **variables):
        rendered, _ = render_jinja_template(
            [[_for_template(message) for message in messages]],
            tools=tools or None,
            chat_template=self.template,
            add_generation_prompt=not continue_final,
            continue_final_message=continue_final,
            **{"bos_token": self.bos or "", "eos_token": self.eos, **variables},
        )
        return rendered[0]


def _for_template(message):
    """Servers hand a template text for content, and objects for arguments."""
    message = json.loads(json.dumps(message))
    content = message.get("content") or ""
    message["content"] = content if isinstance(content, str) else "".join(p.get("text", "[media]") for p in content)
    for call in message.get("tool_calls") or []:
        if isinstance(call["function"]["arguments"], str):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return message
