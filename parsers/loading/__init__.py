"""Declarations that come from outside the code: an operator's file, or a capture."""
