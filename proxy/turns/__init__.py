"""The way out: an engine's steps become one choice's events, under the tool policy."""
