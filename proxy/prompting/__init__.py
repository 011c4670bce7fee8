"""Turning a request into the prompt that the model was trained to see. `prompt` ties the steps together.

First `shield` protects the request's strings. Then `history` and `tool_list` shape the messages and tools for the
template, and `efforts` picks its variables. One of the `renderers` writes the text, and a `codec` tokenises it.
`detokenizers` and `token_table` serve the way back, from ids to text.
"""
