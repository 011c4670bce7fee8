"""The bundled engine. It knows token ids and grammars, and nothing of formats or chat.

`options`, `supervisor` and `server` import no torch, so the proxy can use them where torch is not installed.
"""
