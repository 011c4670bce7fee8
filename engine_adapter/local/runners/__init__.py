"""Two ways to run a model: `paged` is fast, and `general` runs anything and is the reference."""
