"""The bundled engine. It knows token ids and grammars, and nothing of formats or chat.

Start at `engine.py`, whose `step` is one pass of the model. `options`, `supervisor` and `serve` import no torch, so the
proxy can use them where torch is not installed.
"""
