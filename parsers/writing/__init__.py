"""Writing in a format: calls for the history, forced openings, and grammars."""
