"""Finding a model's format from what its chat template renders. Start at `detect.py`."""
