"""Shadow mode: the client gets the server's own reply, untouched, and we count what was wrong with it."""
