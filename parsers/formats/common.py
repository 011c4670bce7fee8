"""Markers that several families share."""

from parsers.declaration import Between

THINK = Between("<think>", "</think>")
THINK_ON_OWN_LINES = Between("<think>\n", "\n</think>\n\n")
CHATML_END = "<|im_end|>"
DEEPSEEK_END = "<｜end▁of▁sentence｜>"
