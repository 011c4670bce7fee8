"""Checking a request's JSON Schemas, and validating a model's JSON against them."""
