"""Turns: how an engine's steps become one choice's events, under the request's tool policy.

Start at `turn.py`. A `Mode` starts each generation, a `GenerationOutput` parses it, a `PolicyFilter` decides what the
client gets, and `next_retry` says whether another generation is needed.
"""
