"""The HTTP, event streams and errors that all adapters share. `transport` ties the other modules together."""
