"""The paged runner: transformers' own ("stock") modules around our attention, recurrences and cache.

Start at `runner`. At start-up, `layer_discovery` finds the layers that need a cache, `fusion` swaps in faster modules,
and `self_test` checks the result. In each step, `batch` lays the tokens out and `forward` runs them, through `graphs`
on a GPU. A `compute_backend` does the arithmetic.
"""
