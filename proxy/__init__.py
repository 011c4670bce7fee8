"""The HTTP front: dialects, prompt building and the tool policy."""
