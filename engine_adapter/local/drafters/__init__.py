"""Speculative decoding: drafters guess the next tokens. A wrong guess costs time, and never changes the output."""
