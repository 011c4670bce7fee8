"""Finding a format from what a chat template renders."""
