"""Writing in a format, from the same declaration that is read.

- `layout` writes calls as text, and `continuation` moves a prompt on to a later part of the turn.
- `call_prefix` forces a call on an existing server, with a JSON Schema or a GBNF grammar for the rest of the call.
- `grammar` builds the bundled engine's Lark grammar for a whole turn, and `outline` its hint for drafting.
- Both kinds of grammar are built by `argument_rules`, on `rules`, whose back ends are `gbnf` and `lark`.
"""
