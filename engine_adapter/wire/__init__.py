"""HTTP, event streams and errors, as all servers have them. Nothing here knows a server by name."""
