"""The compute backend for a GPU, in Triton.

No launch depends on a value that is on the device, so a CUDA graph can capture every launch.
"""
