"""`tokensieve doctor` sends the same requests to a server directly and through the proxy, and compares the replies.

`main` picks one of two runs: `run_checks` for the built-in `checks`, or `run_requests` for the operator's own, which
`request_file` reads. Both use `sending` on a `target`, and give a `comparison` of each request for the HTML `report`.
"""
