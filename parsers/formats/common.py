"""Markers that several families share."""

from parsers.declaration import Between, CallSyntax, EnvelopeBody, JsonBody, PythonBody, Section

THINK = Between("<think>", "</think>")
THINK_ON_OWN_LINES = Between("<think>\n", "\n</think>\n\n")
CHATML_END = "<|im_end|>"
DEEPSEEK_END = "<｜end▁of▁sentence｜>"

LLAMA_JSON_CALL = CallSyntax("", EnvelopeBody('{"name": "{name}", "parameters": '))
PYTHON_CALLS = CallSyntax("", PythonBody())
LLAMA_FUNCTION_TAG = Section(CallSyntax("<function={name}>", JsonBody(), "</function>"), borrowed=True)
"""A Llama may write any of these three spellings, whichever one its template shows."""
