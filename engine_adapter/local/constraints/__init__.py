"""Constrained decoding: a request's grammar becomes a mask of the tokens that are allowed at each position."""
