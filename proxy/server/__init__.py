"""The HTTP server: start-up and shutdown, the middleware and routes, logs, metrics and captures.

`app.py` puts the parts together, and shows the order in which a request passes through them.
"""
