"""One adapter for each kind of inference server, and the code that only adapters use.

`generic` is the base of every adapter, and `kinds` tells the servers apart. `catalog`, `model_folder`, `salvage` and
`token_limit` are shared helpers. docs/upstreams.md says how to add a server.
"""
