"""Finds a model's files on this machine from the name that its server gives. Nothing is downloaded."""

import os
from pathlib import Path


def readable_folder(name: object) -> str | None:
    """The folder with the model's tokenizer, if it is readable here. This blocks on the disk.

    `name` is a path on the server's machine, or a Hugging Face id that a shared cache may hold.
    """
    from huggingface_hub import try_to_load_from_cache  # Slow to import, and most servers never need it.

    if not isinstance(name, str):
        return None
    folder = Path(name)
    if not folder.is_absolute():
        try:
            cached = try_to_load_from_cache(name, "tokenizer_config.json")
        except ValueError:  # Not a hub id.
            cached = None
        folder = Path(cached).parent if isinstance(cached, str) else folder
    return str(folder) if os.access(folder / "tokenizer_config.json", os.R_OK) else None
